"""Turns a block of products into e4m3 weights.

e4m3 reaches from 2^-9 to 448, so a row's largest score gets the weight 2^`config.top`, not 1. That maximum is raised
only when a weight would pass 448. A test for that is cheap, and as a rule no row of a warp fails it.
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import by_lane
from tilewise._kernels.gluon.scoring import FUSED_LIMIT, Fetched, Rows, finished, score_block
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.sm90.forward.fp8.arranging import in_operand_order

_LARGEST_EXPONENT = gl.constexpr(math.log2(448))


class Level(NamedTuple):
    """`huge` says that a row of this warp has no maximum yet, or one too large for a fused multiply-subtract."""

    row_max: Any
    huge: Any


class Lowered(NamedTuple):
    """If this warp's level `rose`, all that was summed before these exponents needs the `correction`."""

    exponents: Any
    level: Level
    correction: Any
    rose: Any


@gluon.jit
def lower(products: gl.tensor, level: Level, fetched: Fetched, rule: Rule, rows: Rows, config: gl.constexpr) -> Lowered:
    if fetched.block.masked | level.huge:
        lowered = lower_carefully(products, level.row_max, fetched, rule, rows, config)
    else:
        scores = score_block(products, fetched, rule, rows, masked=False, config=config)
        exponents = gl.fma(scores.tile, scores.factor, (config.top - level.row_max)[:, None])
        lowered = Lowered(exponents, level, gl.zeros_like(level.row_max), _any_too_large(exponents))
        if lowered.rose:
            excess = gl.maximum(gl.max(exponents, 1) - config.top, 0.0)
            lowered = _raised(exponents - excess[:, None], level.row_max + excess, gl.exp2(-excess))
    return lowered


@gluon.jit
def lower_carefully(
    products: gl.tensor, row_max: gl.tensor, fetched: Fetched, rule: Rule, rows: Rows, config: gl.constexpr
) -> Lowered:
    """Right for any block and any scores."""
    scores = score_block(products, fetched, rule, rows, masked=True, config=config)
    tile = finished(scores, fetched, rule, rows, masked=True, config=config)
    new_max = gl.maximum(row_max, gl.max(tile, 1))
    # Taken from a huge maximum first, the top would be lost in rounding.
    return _raised((tile - new_max[:, None]) + config.top, new_max, gl.exp2(row_max - new_max))


@gluon.jit
def _raised(exponents: gl.tensor, row_max: gl.tensor, correction: gl.tensor) -> Lowered:
    level = Level(row_max, ptx.any_in_warp(~(gl.abs(row_max) < FUSED_LIMIT)))
    return Lowered(exponents, level, correction, gl.to_tensor(True))


@gluon.jit
def _any_too_large(exponents: gl.tensor) -> gl.tensor:
    """Against a positive limit, floats compare as their bits do, and one instruction takes three integers' maximum."""
    largest = gl.max(gl.max(by_lane(exponents.to(gl.int32, bitcast=True)), 1), 2)
    return ptx.any_in_warp(largest.to(gl.float32, bitcast=True) > _LARGEST_EXPONENT)


@gluon.jit
def weights_of(exponents: gl.tensor, accumulator: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """Rounded and packed, as the left operand of the product that adds to this accumulator."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator.type.layout, 4)
    ordered = gl.convert_layout(in_operand_order(exponents), LAYOUT, assert_trivial=True)
    return ptx.exp2_to_e4m3(ordered, config.linear_pairs)
