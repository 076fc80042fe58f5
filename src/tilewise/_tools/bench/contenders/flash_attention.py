"""FlashAttention-3 and -4, where they are installed. Both take (batch, seq, heads, dim)."""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

from torch import Tensor

from tilewise._tools.bench.contenders.call import PACKED, TOKENS_FIRST, Call, Layout, refuse_if, refuse_pattern
from tilewise._tools.bench.inputs import Inputs

_FORWARD_ONLY_BUILD = "fa3_fwd_interface"


def import_fa3() -> ModuleType:
    """The makers' build, or else the `fa3-fwd` package."""
    try:
        return importlib.import_module("flash_attn_interface")
    except ImportError:
        return importlib.import_module(_FORWARD_ONLY_BUILD)


def import_fa4() -> ModuleType:
    """It keeps its kernels on disk only if asked before the import."""
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    return importlib.import_module("flash_attn.cute")


def fa3(inputs: Inputs) -> Call:
    workload, module = inputs.workload, import_fa3()
    _refuse_options(inputs)
    refuse_if(workload.step != "forward" and module.__name__ == _FORWARD_ONLY_BUILD, "this build is forward only")
    options: dict[str, Any] = {} if workload.window is None else {"window_size": (workload.window, 0)}
    if workload.call == "packed":
        return _packed(inputs, module, options)
    tensors = (inputs.q, inputs.k, inputs.v)
    if workload.call == "cached":
        options |= {"cache_seqlens": inputs.lengths, "num_splits": 0}
        return _call(inputs, module.flash_attn_with_kvcache, tensors, TOKENS_FIRST, options)
    if workload.dtype == "fp8":
        refuse_if(workload.group > 1, "it takes one scale for all the query heads of a group")
        (q, q_scale), (k, k_scale), (v, v_scale) = inputs.fp8
        tensors = (q, k, v)
        options |= {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
    return _call(inputs, module.flash_attn_func, tensors, TOKENS_FIRST, options)


def fa4(inputs: Inputs) -> Call:
    workload, module = inputs.workload, import_fa4()
    _refuse_options(inputs)
    refuse_if(workload.dtype == "fp8", "it has no FP8 on Hopper")
    options = {} if workload.window is None else {"window_size": (workload.window, 0)}
    if workload.call == "packed":
        return _packed(inputs, module, options)
    refuse_if(workload.lengths, "its dense call takes no length for each sequence")
    return _call(inputs, module.flash_attn_func, (inputs.q, inputs.k, inputs.v), TOKENS_FIRST, options)


def _refuse_options(inputs: Inputs) -> None:
    refuse_pattern(inputs)
    refuse_if(inputs.workload.option, f"it has no {inputs.workload.option} argument")
    refuse_if(inputs.workload.dtype == "fp32", "it has no fp32")


def _packed(inputs: Inputs, module: ModuleType, options: dict[str, Any]) -> Call:
    offsets, longest = inputs.offsets, inputs.workload.keys
    options |= {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return _call(inputs, module.flash_attn_varlen_func, (inputs.q, inputs.k, inputs.v), PACKED, options)


def _call(inputs: Inputs, function: Any, tensors: tuple[Tensor, ...], layout: Layout, options: dict[str, Any]) -> Call:
    bound = functools.partial(function, causal=inputs.workload.hides_future, **options)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # FlashAttention-4 and early builds of -3 return the log-sum-exp too.
        result = bound(q, k, v)
        return result[0] if isinstance(result, tuple) else result

    return Call(attend, tuple(map(layout.to_own, tensors)), layout, fp8=inputs.workload.dtype == "fp8")
