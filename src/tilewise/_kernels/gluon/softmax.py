"""Online softmax in base 2, in two kinds of step.

A careful step finds the block's maximum and subtracts it, and is right for any scores. An optimistic step takes no
maximum: it makes the weights with the old one, and moves that up afterwards if their sum came out large. That saves a
quarter of the arithmetic, but overflows if a score lies 88 or more above the maximum so far, and rounds badly if
scores are huge. `went_wrong` finds such rows, and their tile is computed again with careful steps only.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import lane_sums_of, per_row
from tilewise._kernels.gluon.scoring import FUSED_LIMIT
from tilewise._kernels.shared.rule import Rule, in_base_2
from tilewise._kernels.shared.statistics import INFINITY, LOWEST, close_rows

# Weights up to this size are left as they are. It is far below the largest float16.
_TOLERATED = gl.constexpr(256.0)


class Softmax(NamedTuple):
    """The latest block's weights. Each lane keeps its own share of a row's sum, so that steps need no shuffle."""

    weights: Any
    row_max: Any
    lane_sums: Any


@gluon.jit
def before_any_block(like: gl.tensor) -> tuple:
    """The maximum and the sums to start from, for scores of this shape and layout."""
    row_max = gl.full([like.shape[0]], LOWEST, gl.float32, gl.SliceLayout(1, like.type.layout))
    return row_max, lane_sums_of(gl.zeros_like(like))


@gluon.jit
def first_step(scores: gl.tensor) -> Softmax:
    row_max = gl.maximum(gl.max(scores, 1), LOWEST)
    weights = gl.exp2(scores - row_max[:, None])
    return Softmax(weights, row_max, lane_sums_of(weights))


@gluon.jit
def padded_with_zeros(half: Softmax, like: gl.tensor) -> Softmax:
    """The state after half a block, as if the other half had been hidden."""
    LAYOUT: gl.constexpr = like.type.layout
    weights = gl.join(half.weights, gl.zeros_like(half.weights)).permute([0, 2, 1]).reshape(like.shape)
    weights = gl.convert_layout(weights, LAYOUT, assert_trivial=True)
    row_max = gl.convert_layout(half.row_max, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    return Softmax(
        weights, row_max, gl.convert_layout(half.lane_sums, lane_sums_of(weights).type.layout, assert_trivial=True)
    )


@gluon.jit
def raise_maximum(scores: gl.tensor, row_max: gl.tensor, lane_sums: gl.tensor) -> tuple:
    """The new maximum, the sums relative to it, and the factor that brought them there."""
    new_max = gl.maximum(row_max, gl.max(scores, 1))
    correction = gl.exp2(row_max - new_max)
    return new_max, lane_sums * per_row(correction, lane_sums), correction


@gluon.jit
def careful_step(scores: gl.tensor, row_max: gl.tensor, lane_sums: gl.tensor) -> tuple:
    """The new state, the factor that the output so far still needs, and whether this warp has one that is not 1."""
    row_max, lane_sums, correction = raise_maximum(scores, row_max, lane_sums)
    weights = gl.exp2(scores - row_max[:, None])
    return Softmax(weights, row_max, lane_sums + lane_sums_of(weights)), correction, ptx.any_in_warp(correction != 1.0)


@gluon.jit
def optimistic_step(products: gl.tensor, factor: gl.tensor, row_max: gl.tensor, lane_sums: gl.tensor) -> tuple:
    """The new state, and what this block added to the sums.

    After `raise_maximum`, and with a factor of 1, this is a careful step too.
    """
    return optimistic_step_from(lowered(products, factor, row_max), row_max, lane_sums)


@gluon.jit
def lowered(products: gl.tensor, factor: gl.tensor, row_max: gl.tensor) -> gl.tensor:
    return gl.fma(products, factor, -row_max[:, None])


@gluon.jit
def optimistic_step_from(exponents: gl.tensor, row_max: gl.tensor, lane_sums: gl.tensor) -> tuple:
    """For a caller that masks the `lowered` scores first."""
    weights = gl.exp2(exponents)
    added = lane_sums_of(weights)
    return Softmax(weights, row_max, lane_sums + added), added


@gluon.jit
def lacks_maximum(row_max: gl.tensor, LINEAR: gl.constexpr) -> gl.tensor:
    """Whether any row has yet to meet a key. Unless scores are linear, a very low one stands for a hidden key."""
    lacking = row_max <= (LOWEST if LINEAR else -FUSED_LIMIT)
    return ptx.uniform(gl.max(lacking.to(gl.int32), 0)) != 0


@gluon.jit
def came_out_large(added: gl.tensor) -> gl.tensor:
    """Whether this warp must `catch_up`. As a rule it need not."""
    return ptx.any_in_warp(added > _TOLERATED)


@gluon.jit
def catch_up(state: Softmax, added: gl.tensor) -> tuple:
    """The state under a higher maximum, and the power of two that the output so far needs with it."""
    largest = gl.convert_layout(gl.max(added, 1), state.row_max.type.layout, assert_trivial=True)
    exponent = gl.minimum((largest.to(gl.int32, bitcast=True) >> 23) - 127, 126)
    rise = gl.where(largest > _TOLERATED, exponent, 0)
    correction = ((127 - rise) << 23).to(gl.float32, bitcast=True)
    weights, lane_sums = state.weights * correction[:, None], state.lane_sums * per_row(correction, added)
    return Softmax(weights, state.row_max + rise.to(gl.float32), lane_sums), correction


@gluon.jit
def finish_rows(row_max: gl.tensor, row_sum: gl.tensor, rule: Rule, sequence: gl.tensor, head: gl.tensor) -> tuple:
    """The factor that each row's output still needs, and its final maximum and sum."""
    sink = None if rule.sinks is None else in_base_2(rule.sinks, sequence, head)
    factors, row_max, row_sum = close_rows(row_max, row_sum, sink)
    if rule.dropout is not None:
        factors *= rule.dropout.keep_scale
    return factors, row_max, row_sum


@gluon.jit
def went_wrong(row_max: gl.tensor, row_sum: gl.tensor) -> gl.tensor:
    return ~((row_sum < INFINITY) & (gl.abs(row_max) < FUSED_LIMIT))
