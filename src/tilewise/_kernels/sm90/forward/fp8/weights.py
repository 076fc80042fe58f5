"""Turns a block of products into e4m3 weights.

e4m3 reaches from 2^-9 to 448, so a row's largest score gets the weight 2^`config.top`, not 1. That maximum is raised
only when a weight would pass 448. A test for that is cheap, and as a rule no row of a warp fails it.
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language import PropagateNan

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import by_lane, split_columns
from tilewise._kernels.gluon.scoring import FUSED_LIMIT, Fetched, Rows, finished, score_block
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.sm90.arranged_values import in_operand_order

_LARGEST_EXPONENT = gl.constexpr(math.log2(448))
_KEEP_NAN = gl.constexpr(PropagateNan.ALL)
# Added to a number, it leaves the nearest integer plus float32's bias in the lowest bits.
_ROUNDS_TO_BIASED_INTEGER = gl.constexpr(1.5 * 2**23 + 127)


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
def lower(
    products: gl.tensor, level: Level, fetched: Fetched, rule: Rule, rows: Rows, config: gl.constexpr
) -> Lowered:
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
def powers_of_two(exponents: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """The choice for each register is made when compiling."""
    powers = gl.exp2(exponents)
    if config.polynomial_every:
        fixed, _ = split_columns(exponents, 0)
        powers = gl.where((fixed >> 3) % config.polynomial_every == 0, _by_polynomial(exponents), powers)
    return powers


@gluon.jit
def _by_polynomial(exponents: gl.tensor) -> gl.tensor:
    """Within 0.2%, where e4m3 rounds by up to 6%. It spares the special-function unit."""
    exponents = gl.maximum(exponents, -127.0, propagate_nan=_KEEP_NAN)
    rounded = exponents + _ROUNDS_TO_BIASED_INTEGER
    fraction = exponents - (rounded - _ROUNDS_TO_BIASED_INTEGER)
    whole_power = (rounded.to(gl.int32, bitcast=True) << 23).to(gl.float32, bitcast=True)
    return gl.fma(gl.fma(fraction, 0.23986, 0.70294), fraction, 1.0) * whole_power


@gluon.jit
def as_operand(powers: gl.tensor, accumulator: gl.tensor) -> gl.tensor:
    """Rounded and packed."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator.type.layout, 4)
    operand = gl.convert_layout(in_operand_order(powers).to(gl.float8e4nv), LAYOUT, assert_trivial=True)
    return ptx.pack_fours(operand)
