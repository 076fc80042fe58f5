"""Holds one small call, and its gradients, to float64."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewise
from tilewise._reference import allowed_error, largest_error, reference_attention


class WrongResultError(Exception):
    pass


def compare_with_float64(q: Tensor, k: Tensor, v: Tensor, backend: Any, gradients: bool, **options: Any) -> float:
    """The largest error. Raises if any is more than plain attention in that dtype would excuse."""
    d_out = torch.randn(q.shape, generator=torch.Generator().manual_seed(0)).to(q)

    def results(attend: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        inputs = [x.detach().to(dtype).requires_grad_(gradients) for x in (q, k, v)]
        out = attend(*inputs, **options)
        return [out, *torch.autograd.grad(out, inputs, d_out.to(dtype))] if gradients else [out]

    def textbook(*inputs: Tensor, **options: Any) -> Tensor:
        return reference_attention(*inputs, dtype=inputs[0].dtype, **options)[0]

    found = results(partial(tilewise.attention, backend=backend), q.dtype)
    exact, plain = results(textbook, torch.float64), results(textbook, q.dtype)
    errors = list(map(largest_error, found, exact))
    for name, error, allowed in zip(("out", "dq", "dk", "dv"), errors, map(allowed_error, exact, plain), strict=False):
        # Twice the tests' bound: a user's GPU adds in its own order, and a fault is larger by orders of magnitude.
        if error > 2 * allowed:
            raise WrongResultError(f"{name} is off by {error:.2g}, where {2 * allowed:.2g} is allowed")
    return max(errors)
