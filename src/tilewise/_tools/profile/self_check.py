"""Holds one small call, and its gradients, to float64."""

from typing import Any

import torch
from torch import Tensor

import tilewise
from tilewise._reference import largest_error
from tilewise._tools.judge import Judge, results_of
from tilewise._tools.rounding import Arithmetic


class WrongResultError(Exception):
    pass


def compare_with_float64(q: Tensor, k: Tensor, v: Tensor, backend: Any, gradients: bool, **options: Any) -> float:
    """The largest error. Raises if a row is further off than rounding explains."""
    d_out = torch.randn(q.shape, generator=torch.Generator().manual_seed(0)).to(q) if gradients else None
    found = results_of(tilewise.attention, q, k, v, d_out, backend=backend, **options)
    judge = Judge(q, k, v, d_out, **options)
    if faults := judge.faults(found, Arithmetic.of(q.dtype, q.device)):
        raise WrongResultError(faults[0])
    return max(largest_error(result, judge.exact[name]) for name, result in found.items())
