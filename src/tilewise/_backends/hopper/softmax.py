"""Online softmax in base 2, in two kinds of step.

A careful step finds the block's maximum and subtracts it, and is right for any scores. An optimistic step takes no
maximum: it makes the weights with the old one, and moves that up afterwards if their sum came out large. That saves a
quarter of the arithmetic, but overflows if a score lies 88 or more above the maximum so far, and rounds badly if
scores are huge. `went_wrong` finds such rows, and their tile is computed again with careful steps only.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._backends.common.statistics import INFINITY, LOWEST
from tilewise._backends.hopper import ptx
from tilewise._backends.hopper.scoring import FUSED_LIMIT, per_row


class Softmax(NamedTuple):
    """The latest block's weights. Each lane keeps its own share of a row's sum, so that steps need no shuffle for it."""

    weights: Any
    row_max: Any
    lane_sums: Any


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(weights.reshape([weights.shape[0], weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def first_step(scores: gl.tensor) -> Softmax:
    row_max = gl.maximum(gl.max(scores, 1), LOWEST)
    weights = gl.exp2(scores - row_max[:, None])
    return Softmax(weights, row_max, _lane_sums(weights))


@gluon.jit
def careful_step(scores: gl.tensor, before: Softmax) -> tuple:
    """The new state, and the factor that the output so far still needs."""
    row_max = gl.maximum(before.row_max, gl.max(scores, 1))
    weights, correction = gl.exp2(scores - row_max[:, None]), gl.exp2(before.row_max - row_max)
    lane_sums = before.lane_sums * per_row(correction, before.lane_sums) + _lane_sums(weights)
    return Softmax(weights, row_max, lane_sums), correction


@gluon.jit
def optimistic_step(products: gl.tensor, factor: gl.tensor, before: Softmax) -> tuple:
    """The new state, and the power of two that the output so far and the new weights still need. As a rule it is 1."""
    weights = gl.exp2(gl.fma(products, factor, -before.row_max[:, None]))
    added = _lane_sums(weights)
    rise, correction = ptx.rise_of(added)
    lane_sums = (before.lane_sums + added) * correction
    row_max = before.row_max + _of_any_lane(rise, before.row_max)
    return Softmax(weights, row_max, lane_sums), _of_any_lane(correction, row_max)


@gluon.jit
def _of_any_lane(by_lane: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A value that the four lanes of a row agree on. The compiler drops the shuffles, whose results are not used."""
    return gl.convert_layout(gl.reduce(by_lane, 1, _first), like.type.layout, assert_trivial=True)


@gluon.jit
def _first(mine: gl.tensor, other: gl.tensor) -> gl.tensor:
    return mine


@gluon.jit
def row_sums(state: Softmax) -> gl.tensor:
    return gl.convert_layout(gl.sum(state.lane_sums, 1), state.row_max.type.layout, assert_trivial=True)


@gluon.jit
def went_wrong(row_max: gl.tensor, row_sum: gl.tensor) -> gl.tensor:
    return ~((row_sum < INFINITY) & (gl.abs(row_max) < FUSED_LIMIT))
