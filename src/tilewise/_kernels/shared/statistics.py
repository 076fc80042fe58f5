"""A row's softmax statistics: how a forward pass closes and stores them, and how a backward pass reads them.

Scores are in base 2 throughout. A running maximum starts at LOWEST, not -inf, so a row without keys makes no NaN.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise import _problem
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.views import Stride

LOG2_E = tl.constexpr(_problem.LOG2_E)
LN_2 = tl.constexpr(1 / _problem.LOG2_E)
LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
INFINITY = tl.constexpr(float("inf"))
_TRAINING_STATS = tl.constexpr(_problem.TRAINING_STATS)


class Stats(NamedTuple):
    """A contiguous (planes, batch, heads, seq) tensor. With no planes, `base` is any float32 tensor.

    `maxima` is None, or one more plane, for each row's largest score.
    """

    base: Any
    plane_stride: Any
    planes: Any
    maxima: Any


# Writes a call's output and statistics into tensors that the caller made.
Fill = Callable[[_problem.Tensors, Tensor, Stats], None]


def stats_argument(stats: Tensor, with_maxima: bool = False) -> Stats:
    return Stats(stats, Stride(stats.stride(0)), stats.shape[0] - with_maxima, stats[-1] if with_maxima else None)


def absent_stats(device: torch.device) -> Stats:
    """Leaves the statistics out at run time, so that asking for them needs no second variant of a kernel."""
    return Stats(torch.empty(0, dtype=torch.float32, device=device), Stride(0), 0, None)


@triton.jit
def row_index(shape: Shape, span: Span, head: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Where these rows of a sequence lie in one plane."""
    return (tl.cast(span.q_row, tl.int64) * shape.heads + head) * shape.q_length + span.q_start + rows


@triton.jit
def close_rows(row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor) -> tuple:
    """The factor that normalises each row's output, and its final maximum and sum. `sink` may be None."""
    kept = 1.0
    if sink is not None:
        new_max = tl.maximum(row_max, sink)
        kept = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * kept + tl.exp2(sink - new_max)
    return kept / tl.where(row_sum == 0.0, 1.0, row_sum), row_max, row_sum


@triton.jit
def store_stats(stats: Stats, index: tl.tensor, wanted: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> None:
    _store_maxima(stats, index, wanted, row_max, row_sum)
    if stats.planes > 0:
        blind = row_sum == 0.0
        log_sum = tl.log2(tl.where(blind, 1.0, row_sum))
        rounded = row_max + log_sum
        remainder = (row_max - rounded) + log_sum
        rounded = tl.where(blind, -INFINITY, rounded)
        tl.store(stats.base + index, rounded * LN_2, wanted)
        if stats.planes == _TRAINING_STATS:
            tl.store(stats.base + stats.plane_stride + index, rounded, wanted)
            tl.store(stats.base + 2 * stats.plane_stride + index, remainder, wanted)


@triton.jit
def _store_maxima(stats: Stats, index: tl.tensor, wanted: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> None:
    if stats.maxima is not None:
        tl.store(stats.maxima + index, tl.where(row_sum == 0.0, -INFINITY, row_max * LN_2), wanted)


@triton.jit
def load_stats(stats: Stats, deltas: tl.tensor, index: tl.tensor, wanted: tl.tensor) -> tuple:
    """The rounded log-sum-exp, its remainder and delta. Absent and keyless rows get +inf, so their weights are 0."""
    rounded = tl.load(stats.base + stats.plane_stride + index, wanted, INFINITY)
    remainder = tl.load(stats.base + 2 * stats.plane_stride + index, wanted, 0.0)
    return tl.where(rounded == -INFINITY, INFINITY, rounded), remainder, tl.load(deltas + index, wanted, 0.0)
