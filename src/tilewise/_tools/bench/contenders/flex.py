"""Compiled FlexAttention, on its Triton kernels or on FlashAttention-4."""

import importlib
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewise._tools.bench.contenders.call import Call, Unsupported, refuse_if, refuse_uneven_and_fp8
from tilewise._tools.bench.contenders.flash_attention import import_fa4
from tilewise._tools.bench.inputs import Inputs


def on_triton(inputs: Inputs) -> Call:
    return _flex(inputs, None)


def on_fa4(inputs: Inputs) -> Call:
    """torch raises where it cannot use this backend. On Hopper its backward pass needs the default blocks of 128."""
    import_fa4()
    return _flex(inputs, {"BACKEND": "FLASH"})


def compiled_alone(function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    """Dynamo counts compilations for each code object, and gives up after eight. So each gets a copy of the code."""
    own = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
    return torch.compile(own, dynamic=False, fullgraph=True, **options)


def _flex(inputs: Inputs, kernel_options: Any) -> Call:
    from torch.nn.attention.flex_attention import flex_attention

    workload = inputs.workload
    refuse_uneven_and_fp8(inputs)
    refuse_if(workload.option, f"the benchmark does not give it a {workload.option}")
    score_mod, blocks = (inputs.pattern.score_mod, inputs.block_mask) if workload.pattern else (None, _band(inputs))
    grouped = workload.group > 1

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            raise Unsupported("torch.compile is switched off, and it would run unfused")
        return flex_attention(q, k, v, score_mod, blocks, enable_gqa=grouped, kernel_options=kernel_options)

    # Timing a backward pass repeats it, which a donated buffer forbids.
    settings: Any = importlib.import_module("torch._functorch.config")
    settings.donated_buffer = False
    return Call(compiled_alone(attend), (inputs.q, inputs.k, inputs.v))


def _band(inputs: Inputs) -> Any:
    """The block mask of causal attention or a window."""
    from torch.nn.attention.flex_attention import create_block_mask

    workload = inputs.workload
    diagonal, window = workload.keys - workload.queries, workload.window
    if not workload.hides_future and window is None:
        return None

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        behind = query + diagonal - key
        return behind >= 0 if window is None else (behind >= 0) & (behind <= window)

    return create_block_mask(sees, None, None, workload.queries, workload.keys, device=inputs.device)
