"""Turns a block of products into e4m3 weights, without an exponential.

The byte of an e4m3 number rises by 8 for each doubling, so a score in base 2, times 8 and rounded, is its weight's
byte: its *code*. That joins the powers of two by straight lines, an idea of Nicol Schraudolph's. Codes are made in
units of float16's least step, so that one conversion rounds two of them to integers and stops them at 0.

Weights reach from 2^-6 to 448, so a score at the row's *level* gets the weight 2^6, not 1. The level starts at the
first two blocks' maximum, and rises only when a weight would be too large. No row's bits depend on another's.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import halves_of, lane_maxima_of, lane_sums_of, per_row
from tilewise._kernels.gluon.scoring import FUSED_LIMIT, Fetched, Rows, finished, score_block
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.statistics import INFINITY
from tilewise._kernels.sm90.forward.fp8.arranging import in_operand_order

LEVEL_WEIGHT = gl.constexpr(2.0**6)
# In the sums, a weight at the level counts as this: an e4m3 byte in a float16's place is 2^8 times smaller.
LEVEL_IN_SUMS = gl.constexpr(LEVEL_WEIGHT.value / 2**8)
_STEP = 2.0**-24
_DOUBLING = gl.constexpr(8 * _STEP)
# 104 is the byte of 2^6. The straight lines lie 4% above the curve on average, which 0.45 of a step makes up for.
_LEVEL_CODE = gl.constexpr((104 - 0.45) * _STEP)
# A score this far above the level has the code 126, the last before NaN.
_HEADROOM = gl.constexpr(2.8)
# A row whose sum is under 16 weights at its level is peaked. That level may sink until the sum is 2^8 of them.
_PEAKED, _DEEPEST = gl.constexpr(16.0), gl.constexpr(8)


class Scaled(NamedTuple):
    """A score in base 2 is `tile` times its row's factor, which is not negative."""

    tile: Any
    factors: Any


@gluon.jit
def scaled_scores(
    products: gl.tensor, fetched: Fetched, rule: Rule, rows: Rows, like: gl.tensor, config: gl.constexpr
) -> Scaled:
    """`like` has a value for each row."""
    scores = score_block(products, fetched, rule, rows, masked=True, config=config)
    tile, factors = scores.tile, gl.max(gl.zeros_like(like)[:, None] + scores.factor, 1)
    if fetched.block.masked | ptx.any_in_warp(factors < 0):
        tile, factors = finished(scores, fetched, rule, rows, masked=True, config=config), gl.zeros_like(like) + 1.0
    return Scaled(tile, factors)


@gluon.jit
def highest_by_lane(scores: Scaled) -> gl.tensor:
    highest = lane_maxima_of(scores.tile)
    return highest * per_row(scores.factors, highest)


@gluon.jit
def limit_of(level: gl.tensor, step: gl.tensor) -> gl.tensor:
    """The score above which a level must move. A huge level is looked at in every step.

    The first block may show a row only a few keys. Unless all rows rise with the second, each takes the branch alone.
    """
    return gl.where(gl.abs(level) < FUSED_LIMIT, level + gl.where(step > 1, _HEADROOM, 0.0), -INFINITY)


@gluon.jit
def passes(highest: gl.tensor, limit: gl.tensor) -> gl.tensor:
    """In any row of this warp."""
    return ptx.any_in_warp(highest > per_row(limit, highest))


@gluon.jit
def may_be_peaked(lane_sums: gl.tensor) -> gl.tensor:
    """In any row of this warp. A peaked row has a lane with under a quarter of the limit."""
    return ptx.any_in_warp(lane_sums < _PEAKED / 4 * LEVEL_IN_SUMS)


@gluon.jit
def moved_level(
    level: gl.tensor, limit: gl.tensor, highest: gl.tensor, may_sink: gl.tensor, lane_sums: gl.tensor
) -> gl.tensor:
    """A peaked row's level `may_sink` with the scores, so that one large score does not silence all later ones."""
    block_max = gl.convert_layout(gl.max(highest, 1), level.type.layout, assert_trivial=True)
    moved = gl.where(block_max > limit, gl.maximum(block_max, level), level)
    if may_sink:
        sums = gl.convert_layout(gl.sum(lane_sums, 1), level.type.layout, assert_trivial=True) * (1 / LEVEL_IN_SUMS)
        doublings = gl.maximum((sums.to(gl.int32, bitcast=True) >> 23) - 127, 0)
        moved = gl.where(sums < _PEAKED, gl.maximum(block_max, level - (_DEEPEST - doublings).to(gl.float32)), moved)
    return moved


@gluon.jit
def made_moderate(scores: Scaled, level: gl.tensor) -> tuple:
    """The scores, and what is still to be taken from them. Huge ones must be rounded as their level was."""
    base, huge = level, gl.abs(level) >= FUSED_LIMIT
    if ptx.any_in_warp(huge):
        ptx.keep_branch()
        tile = scores.tile * gl.where(huge, scores.factors, 1.0)[:, None] - gl.where(huge, level, 0.0)[:, None]
        scores, base = Scaled(tile, gl.where(huge, 1.0, scores.factors)), gl.where(huge, 0.0, level)
    return scores, base


@gluon.jit
def codes_of(scores: Scaled, base: gl.tensor) -> gl.tensor:
    offsets = gl.fma(base, -_DOUBLING, _LEVEL_CODE)
    return ptx.round_codes(gl.fma(scores.tile, (scores.factors * _DOUBLING)[:, None], offsets[:, None]))


@gluon.jit
def as_weights(codes: gl.tensor, accumulator: gl.tensor) -> gl.tensor:
    """The left operand of the product that adds to this accumulator."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator.type.layout, 4)
    return ptx.low_bytes(gl.convert_layout(in_operand_order(codes), LAYOUT, assert_trivial=True))


@gluon.jit
def rounded_sums_of(codes: gl.tensor) -> gl.tensor:
    """Each lane's share. Divided by the sum of the weights as they were rounded, much of their error cancels."""
    return lane_sums_of(_folded(ptx.codes_as_float16(codes)).to(gl.float32))


@gluon.jit
def exact_sums_of(scores: Scaled, base: gl.tensor) -> gl.tensor:
    return lane_sums_of(gl.exp2(gl.fma(scores.tile, scores.factors[:, None], -base[:, None])))


@gluon.jit
def _folded(weights: gl.tensor) -> gl.tensor:
    """Halves added together, until a lane has one pair of each row."""
    if weights.shape[1] > 8:
        left, right = halves_of(weights)
        folded = _folded(ptx.add_pairs(left, right))
    else:
        folded = weights
    return folded
