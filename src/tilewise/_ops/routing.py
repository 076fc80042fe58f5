"""Which calls may go straight to a kernel, which reads plain memory and knows nothing else of a tensor."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter, functional

_is_neg = Tensor.is_neg
_TORCH_SDPA = torch._C._nn.scaled_dot_product_attention
# In torch 2.10 a gradient loses its graph on the way back through `to_local`. In 2.16 it does not.
DTENSOR_CUTS_SECOND_DERIVATIVES = torch.__version__ < "2.16"


def needs_operator(tensors: tuple[Any, ...]) -> bool:
    """Whether the call is traced or transformed, or has a tensor that must first be unwrapped, awaited or negated.

    It raises in forward mode, whose tangent a kernel would drop.
    """
    # Looking for tangents would not do: under torch.compile they are hidden, or lost before they get here.
    if forward_ad._current_level >= 0:
        raise NotImplementedError(
            "tilewise has no forward-mode derivative; "
            "call it outside torch.func.jvp and forward_ad.dual_level, or use torch's math attention backend"
        )
    if is_intercepted():
        return True
    for tensor in tensors:
        if tensor is not None and ((type(tensor) is not Tensor and type(tensor) is not Parameter) or _is_neg(tensor)):
            return True
    return tensors[0].is_meta


def is_intercepted() -> bool:
    """Whether a tracer, a transform, a mode or torch's ring would take part in any call that is made now."""
    return (
        is_dynamo_compiling()
        or _are_functorch_transforms_active()
        or _len_torch_dispatch_stack() > 0
        or _is_tracing()
        or forward_ad._current_level >= 0
        or (functional.scaled_dot_product_attention is not _TORCH_SDPA and torch_ring_is_on())
    )


def is_dtensor(tensor: Any) -> bool:
    """Importing the class would take seconds."""
    return tensor is not None and type(tensor).__name__ == "DTensor"


def in_context_parallel() -> bool:
    """Whether torch's `context_parallel` is open, in which a plain tensor holds one rank's part of a sequence."""
    return functional.scaled_dot_product_attention is not _TORCH_SDPA and torch_ring_is_on()


def torch_ring_is_on() -> bool:
    """Whether torch runs its attention operators as a ring, over sequences that it may have reordered."""
    module = sys.modules.get("torch.distributed.tensor")
    flash = torch.ops.aten._scaled_dot_product_flash_attention.default
    return module is not None and flash in module.DTensor._op_dispatcher._custom_op_handlers


# What `torch.compiler.assume_constant_result` does, without the seconds that importing Dynamo takes.
torch_ring_is_on._dynamo_marked_constant = True  # type: ignore[attr-defined]


def check_written(what: str, written: dict[str, Any]) -> None:
    """Refuses a write to a cache that would reach only a transform's wrapper, or one rank's shard."""
    if _are_functorch_transforms_active():
        raise NotImplementedError(
            f"{what} writes to a cache, so it does not run under torch.func transforms; "
            "fold the mapped axis into the batch"
        )
    for name, tensor in written.items():
        if is_dtensor(tensor):
            raise TypeError(f"{name} is a DTensor, which {what} does not take; pass each rank's to_local()")
