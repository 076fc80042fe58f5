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
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import lane_maxima_of, lane_sums_of, leading_bits, per_row, runs_of
from tilewise._kernels.gluon.scoring import FUSED_LIMIT, Fetched, Rows, finished, score_block
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.statistics import INFINITY
from tilewise._kernels.sm90.forward.fp8.arranging import in_operand_order
from tilewise._kernels.sm90.products import blank

LEVEL_WEIGHT = gl.constexpr(2.0**6)
_STEP = 2.0**-24
_DOUBLING = gl.constexpr(8 * _STEP)
# 104 is the byte of 2^6. The straight lines lie 4% above the curve on average, which 0.45 of a step makes up for.
_LEVEL_CODE = gl.constexpr((104 - 0.45) * _STEP)
# A score this far above the level has the code 126, the last before NaN.
_HEADROOM = gl.constexpr(2.8)
# A row whose sum is under 16 weights at its level is peaked. That level may sink until the sum is 2^8 of them.
_PEAKED, _DEEPEST = gl.constexpr(16.0), gl.constexpr(8)
# Of a product on the tensor cores.
_LEAST_COLUMNS = gl.constexpr(8)
# Asked to convert a constant to e4m3, the ptxas of Triton 3.6 leaves garbage in half of the bytes.
_CODE_OF_ONE = gl.constexpr(56)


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
def limit_of(level: gl.tensor, step: gl.tensor) -> gl.tensor:
    """The score above which a level must move. A huge level is looked at in every step.

    The first block may show a row only a few keys. Unless all rows rise with the second, each takes the branch alone.
    """
    return gl.where(gl.abs(level) < FUSED_LIMIT, level + gl.where(step > 1, _HEADROOM, 0.0), -INFINITY)


@gluon.jit
def may_pass(scores: Scaled, limit: gl.tensor) -> gl.tensor:
    """In any row of this warp. A maximum of 8 bits, rounded up, takes half the instructions of an exact one."""
    runs = runs_of(scores.tile)
    rough = runs[0]
    for index in gl.static_range(1, len(runs)):
        rough = ptx.rough_maximum(rough, runs[index])
    rough = lane_maxima_of(leading_bits(rough))
    bound = gl.fma(gl.abs(rough), 2.0**-7, rough) * per_row(scores.factors, rough)
    return ptx.any_in_warp(bound > per_row(limit, bound))


@gluon.jit
def may_be_peaked(lane_sums: gl.tensor) -> gl.tensor:
    """In any row of this warp. Each of a row's four lanes holds a quarter of its sum."""
    return ptx.any_in_warp(lane_sums < _PEAKED / 4 * LEVEL_WEIGHT)


@gluon.jit
def moved_level(
    level: gl.tensor, limit: gl.tensor, scores: Scaled, may_sink: gl.tensor, lane_sums: gl.tensor
) -> gl.tensor:
    """A peaked row's level `may_sink` with the scores, so that one large score does not silence all later ones."""
    highest = lane_maxima_of(scores.tile)
    highest *= per_row(scores.factors, highest)
    block_max = gl.convert_layout(gl.max(highest, 1), level.type.layout, assert_trivial=True)
    moved = gl.where(block_max > limit, gl.maximum(block_max, level), level)
    if may_sink:
        sums = gl.convert_layout(gl.sum(lane_sums, 1), level.type.layout, assert_trivial=True) * (1 / LEVEL_WEIGHT)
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
def new_ones(KEYS: gl.constexpr) -> gl.shared_memory_descriptor:
    """The caller owes a fence before the tensor cores read them."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, KEYS // 16], [2, 16], [4, 1], [1, 0])
    ones = gl.full([_LEAST_COLUMNS, KEYS], _CODE_OF_ONE, gl.int8, LAYOUT)
    tile = gl.allocate_shared_memory(gl.float8e4nv, ones.shape, gl.NVMMASharedLayout(KEYS, 8, 2))
    tile.store(ones.to(gl.float8e4nv, bitcast=True))
    return tile


@gluon.jit
def start_sums(operand: gl.tensor, ones: gl.shared_memory_descriptor) -> gl.base_value:
    """Divided by the sum of the weights as they were rounded, much of their error cancels.

    The tensor cores make it, which at head dim 64 is a quarter faster than adding in the lanes.
    """
    start = blank(_LEAST_COLUMNS, 8)
    operand = gl.convert_layout(operand, gl.DotOperandLayout(0, start.type.layout, 4), assert_trivial=True)
    return warpgroup_mma(operand, ones.permute([1, 0]), start, use_acc=False, is_async=True)


@gluon.jit
def plus_sums(lane_sums: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """Every column of `sums` holds the row's whole sum, and each lane takes an equal share."""
    added = gl.convert_layout(lane_sums_of(sums), lane_sums.type.layout, assert_trivial=True)
    return gl.fma(added, 1 / _LEAST_COLUMNS, lane_sums)


@gluon.jit
def exact_sums_of(scores: Scaled, base: gl.tensor) -> gl.tensor:
    return lane_sums_of(gl.exp2(gl.fma(scores.tile, scores.factors[:, None], -base[:, None])))
