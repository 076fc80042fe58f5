"""What a backward kernel reads through pointers."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tilewise._kernels.shared.statistics import Stats, stats_argument
from tilewise._kernels.shared.views import View, strides_of
from tilewise._problem import Saved, Tensors


class Inputs(NamedTuple):
    q: View
    k: View
    v: View
    d_out: View
    stats: Stats
    deltas: Any


def plan_inputs(tensors: Tensors, saved: Saved) -> Callable[[Tensors, Saved, Tensor], Inputs]:
    strides = [strides_of(x) for x in (*tensors[:3], saved.d_out)]

    def make(tensors: Tensors, saved: Saved, deltas: Tensor) -> Inputs:
        views = [View(x, *rest) for x, rest in zip((*tensors[:3], saved.d_out), strides, strict=True)]
        return Inputs._make([*views, stats_argument(saved.stats), deltas])

    return make
