"""Tests at one stroke whether tensors are like some earlier ones, in all that a check or a plan may depend on.

torch.compile's tensor guard compares each one's type, dispatch keys, dtype, device, shape, strides and need of a
gradient. It does so in C++, sooner than Python can read the shapes and strides.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor

from tilewise._ops.routing import needs_operator

Guard = Callable[[tuple[Tensor, ...]], bool]


def guard_like(tensors: tuple[Tensor, ...]) -> Guard | None:
    """None unless these are plain, aligned and distinct: torch's guard never passes one tensor in two places."""
    if needs_operator(tensors) or len(set(map(id, tensors))) < len(tensors):
        return None
    if any(is_functorch_wrapped_tensor(x) or x.data_ptr() & 15 for x in tensors):
        return None
    guards = torch._C._dynamo.guards  # type: ignore[attr-defined]
    alike = guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def passes(others: tuple[Tensor, ...]) -> bool:
        if not alike(*others):
            return False
        for tensor in others:
            if tensor.data_ptr() & 15:
                return False
        return True

    return passes
