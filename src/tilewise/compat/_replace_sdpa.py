"""Puts our attention behind torch's own SDPA operator for a while.

The operator is replaced in torch's dispatcher. Patching `torch.nn.functional` would miss a name that was imported
earlier, and a TorchFunctionMode would slow every other operator and miss the call inside nn.MultiheadAttention.
"""

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint

_lock = threading.Lock()
_open_blocks = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def replace_sdpa() -> Iterator[None]:
    """Inside this block, every call of torch's scaled_dot_product_attention runs on tilewise, in every thread.

    A call that tilewise cannot take stays on torch, with one warning for each cause.

    It nests, and works as a decorator. What `torch.utils.checkpoint` runs inside it is recomputed on tilewise too,
    wherever the backward pass is called. A compiled function keeps the attention that it was compiled with.
    """
    global _open_blocks, _undo
    with _lock:
        if _open_blocks == 0:
            _undo = _replace()
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                _undo.close()


def _replace() -> contextlib.ExitStack:
    # These would slow `import tilewise`.
    from torch.nested._internal import ops as nested_ops

    from tilewise.compat import _sdpa_kernels as kernels

    with contextlib.ExitStack() as undo:
        # Tracing resolves the operator in Python, and remembers which kernel it found.
        forget_kernels = torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear
        undo.callback(forget_kernels)
        for key, kernel in kernels.BY_DISPATCH_KEY.items():
            library = torch.library.Library("aten", "IMPL")
            undo.callback(library._destroy)
            library.impl("scaled_dot_product_attention", kernel, key)
        forget_kernels()

        # Jagged tensors and causal biases take the call over before it reaches the dispatcher.
        jagged = "jagged_scaled_dot_product_attention"
        _set(undo, nested_ops, jagged, functools.partial(kernels.jagged, getattr(nested_ops, jagged)))
        if biases := sys.modules.get("torch.nn.attention.bias"):
            _set(
                undo, biases.CausalBias, "_dispatch", staticmethod(kernels.for_causal_bias(biases.CausalBias._dispatch))
            )

        # At inference, torch's transformer layers have a fused path that never calls the operator.
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)

        # The compiler's disk cache cannot see the replacement, and would hand either graph to the other's caller.
        config = torch.compiler.config
        _set(undo, config, "cache_key_tag", config.cache_key_tag + "tilewise")

        # A recomputation with torch's kernel would save other tensors and drop other weights than the forward pass.
        frame, reentrant = checkpoint._CheckpointFrame, checkpoint.CheckpointFunction
        _set(undo, frame, "__init__", _replacing_in_callback(frame.__init__))
        _set(undo, reentrant, "forward", staticmethod(_replacing_in_callback(reentrant.forward)))
        return undo.pop_all()


def _set(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, vars(owner)[name] if isinstance(owner, type) else getattr(owner, name))
    setattr(owner, name, value)


def _replacing_in_callback(method: Callable[..., Any]) -> Callable[..., Any]:
    """Both kinds of checkpoint get the function to run again as the argument after their own state."""
    return lambda state, callback, *rest, **named: method(state, replace_sdpa()(callback), *rest, **named)
