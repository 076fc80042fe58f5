"""Turns a block of products into e4m3 weights, without an exponential.

The byte of an e4m3 number rises by 8 for each doubling, so a score in base 2, times 8 and rounded, is its weight's
byte: its *code*. That joins the powers of two by straight lines, an idea of Nicol Schraudolph's. Codes are kept in units
of float16's least step, so that one conversion rounds two of them to integers and stops them at 0.

Weights reach from 2^-6 to 448, so a score at the row's *level* gets the weight 2^6, not 1. The level starts at the first
block's maximum, and moves when a weight would pass 448. A test for that is cheap, and as a rule no row of a warp fails it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import by_lane, halves_of, lane_sums_of
from tilewise._kernels.gluon.scoring import FUSED_LIMIT, Fetched, Rows, finished, score_block
from tilewise._kernels.shared.integers import clamp
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.sm90.forward.fp8.arranging import in_operand_order

LEVEL_WEIGHT = gl.constexpr(2.0**6)
_STEP = 2.0**-24
_DOUBLING = gl.constexpr(8 * _STEP)
# 104 is the byte of 2^6. The straight lines lie 4% above the curve on average, which 0.45 of a step makes up for.
_LEVEL_CODE = gl.constexpr((104 - 0.45) * _STEP)
# 127 is NaN.
_LARGEST_CODE = gl.constexpr(126.25 * _STEP)
# A level sinks until the row's sum is 2^8 weights at that level. The bank's remainder would drown smaller weights.
_DEEPEST = gl.constexpr(8.0)
# In the sums, a weight at the level counts as this: an e4m3 byte in a float16's place is 2^8 times smaller.
LEVEL_IN_SUMS = gl.constexpr(LEVEL_WEIGHT.value / 2**8)


class Level(NamedTuple):
    """`huge` says that a row of this warp has no level yet, or one too large for a fused multiply-subtract."""

    score: Any
    huge: Any


class Coded(NamedTuple):
    """If this warp's level `moved`, all that was summed before these codes needs the `correction`."""

    codes: Any
    level: Level
    correction: Any
    moved: Any


@gluon.jit
def encode(
    products: gl.tensor,
    level: Level,
    may_sink: gl.tensor,
    lane_sums: gl.tensor,
    fetched: Fetched,
    rule: Rule,
    rows: Rows,
    config: gl.constexpr,
) -> Coded:
    """A level that `may_sink` follows the scores down, so that one large score does not silence all later ones."""
    if fetched.block.masked | level.huge:
        coded = encode_carefully(products, level.score, fetched, rule, rows, config)
    else:
        scores = score_block(products, fetched, rule, rows, masked=False, config=config)
        codes = gl.fma(scores.tile, scores.factor * _DOUBLING, (_LEVEL_CODE - level.score * _DOUBLING)[:, None])
        coded = Coded(codes, level, gl.zeros_like(level.score), _any_too_large(codes) | may_sink)
        if coded.moved:
            depth = gl.where(may_sink, _depth_allowed(lane_sums, level.score), 0.0)
            highest = gl.maximum(gl.max(codes, 1), _LEVEL_CODE - depth * _DOUBLING)
            rise = (highest - _LEVEL_CODE) * (1 / _DOUBLING)
            # Taken from a huge code first, the level's would be lost in rounding.
            coded = _at_level((codes - highest[:, None]) + _LEVEL_CODE, level.score + rise, gl.exp2(-rise))
    return coded


@gluon.jit
def encode_carefully(
    products: gl.tensor, level: gl.tensor, fetched: Fetched, rule: Rule, rows: Rows, config: gl.constexpr
) -> Coded:
    """Right for any block and any scores."""
    scores = score_block(products, fetched, rule, rows, masked=True, config=config)
    tile = finished(scores, fetched, rule, rows, masked=True, config=config)
    raised = gl.maximum(level, gl.max(tile, 1))
    return _at_level(gl.fma(tile - raised[:, None], _DOUBLING, _LEVEL_CODE), raised, gl.exp2(level - raised))


@gluon.jit
def _at_level(codes: gl.tensor, score: gl.tensor, correction: gl.tensor) -> Coded:
    level = Level(score, ptx.any_in_warp(~(gl.abs(score) < FUSED_LIMIT)))
    return Coded(codes, level, correction, gl.to_tensor(True))


@gluon.jit
def _any_too_large(codes: gl.tensor) -> gl.tensor:
    """Against a positive limit, floats compare as their bits do, and one instruction takes three integers' maximum."""
    largest = gl.max(gl.max(by_lane(codes.to(gl.int32, bitcast=True)), 1), 2)
    return ptx.any_in_warp(largest.to(gl.float32, bitcast=True) > _LARGEST_CODE)


@gluon.jit
def _depth_allowed(lane_sums: gl.tensor, like: gl.tensor) -> gl.tensor:
    sums = gl.convert_layout(gl.sum(lane_sums, 1), like.type.layout, assert_trivial=True)
    return clamp(_DEEPEST - gl.log2(sums * (1 / LEVEL_IN_SUMS)), 0.0, _DEEPEST)


@gluon.jit
def weights_of(codes: gl.tensor, accumulator: gl.tensor) -> tuple:
    """The left operand of the product that adds to this accumulator, packed, and each lane's share of its rows' sums.

    The sums are of the weights as they were rounded, so that much of their error cancels.
    """
    rounded = ptx.round_codes(codes)
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator.type.layout, 4)
    weights = ptx.pack_codes(gl.convert_layout(in_operand_order(rounded), LAYOUT, assert_trivial=True))
    return weights, lane_sums_of(_folded(ptx.codes_as_float16(rounded)).to(gl.float32))


@gluon.jit
def exact_sums_of(codes: gl.tensor) -> gl.tensor:
    return lane_sums_of(gl.exp2(gl.fma(codes, 1 / _DOUBLING, -_LEVEL_CODE / _DOUBLING)))


@gluon.jit
def _folded(weights: gl.tensor) -> gl.tensor:
    """Halves added together, until a lane has one pair of each row."""
    if weights.shape[1] > 8:
        left, right = halves_of(weights)
        folded = _folded(ptx.add_pairs(left, right))
    else:
        folded = weights
    return folded
