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
from tilewise._backends.hopper.pipeline import ROWS, accumulator_layout
from tilewise._backends.hopper.scoring import FUSED_LIMIT, per_row

# Weights up to this size are left as they are. It is far below the largest float16.
_TOLERATED = gl.constexpr(256.0)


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
def padded_with_zeros(half: Softmax) -> Softmax:
    """The state after half a block, as if the other half had been hidden."""
    KEYS: gl.constexpr = 2 * half.weights.shape[1]
    LAYOUT: gl.constexpr = accumulator_layout(KEYS, 256 // half.weights.type.layout.instr_shape[2])
    weights = gl.join(half.weights, gl.zeros_like(half.weights)).permute([0, 2, 1]).reshape([ROWS, KEYS])
    weights = gl.convert_layout(weights, LAYOUT, assert_trivial=True)
    row_max = gl.convert_layout(half.row_max, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    return Softmax(
        weights, row_max, gl.convert_layout(half.lane_sums, _lane_sums(weights).type.layout, assert_trivial=True)
    )


@gluon.jit
def careful_step(scores: gl.tensor, before: Softmax) -> tuple:
    """The new state, the factor that the output so far still needs, and whether this warp has one that is not 1."""
    row_max = gl.maximum(before.row_max, gl.max(scores, 1))
    weights, correction = gl.exp2(scores - row_max[:, None]), gl.exp2(before.row_max - row_max)
    lane_sums = gl.fma(before.lane_sums, per_row(correction, before.lane_sums), _lane_sums(weights))
    return Softmax(weights, row_max, lane_sums), correction, ptx.any_in_warp(correction != 1.0)


@gluon.jit
def optimistic_step(products: gl.tensor, factor: gl.tensor, before: Softmax) -> tuple:
    """Likewise, but the factor is a power of two, and is set only in a warp that needs it."""
    weights = gl.exp2(gl.fma(products, factor, -before.row_max[:, None]))
    added = _lane_sums(weights)
    row_max, lane_sums, correction = before.row_max, before.lane_sums + added, gl.zeros_like(before.row_max)
    moved = ptx.any_in_warp(added > _TOLERATED)
    if moved:
        largest = gl.convert_layout(gl.max(added, 1), row_max.type.layout, assert_trivial=True)
        exponent = gl.minimum((largest.to(gl.int32, bitcast=True) >> 23) - 127, 126)
        rise = gl.where(largest > _TOLERATED, exponent, 0)
        correction = ((127 - rise) << 23).to(gl.float32, bitcast=True)
        row_max += rise.to(gl.float32)
        weights *= correction[:, None]
        lane_sums *= per_row(correction, lane_sums)
    return Softmax(weights, row_max, lane_sums), correction, moved


@gluon.jit
def row_sums(state: Softmax) -> gl.tensor:
    return gl.convert_layout(gl.sum(state.lane_sums, 1), state.row_max.type.layout, assert_trivial=True)


@gluon.jit
def went_wrong(row_max: gl.tensor, row_sum: gl.tensor) -> gl.tensor:
    return ~((row_sum < INFINITY) & (gl.abs(row_max) < FUSED_LIMIT))
