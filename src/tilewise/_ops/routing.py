"""Which calls may go straight to a kernel, which reads plain memory and knows nothing else of a tensor."""

from typing import Any

from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

_is_neg = Tensor.is_neg


def needs_operator(tensors: tuple[Any, ...]) -> bool:
    """Whether the call is traced, or has a tensor that torch's dispatcher must first unwrap, wait for or negate.

    It raises under a transform, whose batch axis a kernel would miss, and whose tangent it would drop.
    """
    if _are_functorch_transforms_active():
        raise RuntimeError(
            "tilewise does not run under torch.func transforms such as vmap, grad and jvp; "
            "fold the mapped axis into the batch, and take gradients with torch.autograd.grad"
        )
    # Looking for tangents would not do: under torch.compile they are hidden, or lost before they get here.
    if forward_ad._current_level >= 0:
        raise RuntimeError(
            "tilewise has no forward-mode derivative; "
            "call it outside forward_ad.dual_level, or use torch's math attention backend"
        )
    if is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing():
        return True
    for tensor in tensors:
        if tensor is not None and ((type(tensor) is not Tensor and type(tensor) is not Parameter) or _is_neg(tensor)):
            return True
    return tensors[0].is_meta
