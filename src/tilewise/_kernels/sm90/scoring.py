"""Each score option, written once for the forward and backward kernels.

A tile's rows are queries and its columns keys, or with BY_KEYS the other way round.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.shared.blocks import Band
from tilewise._kernels.shared.dropping import draw
from tilewise._kernels.shared.rule import Rule, in_base_2
from tilewise._kernels.shared.schedule import Tile
from tilewise._kernels.shared.statistics import INFINITY
from tilewise._kernels.sm90 import ptx
from tilewise._kernels.sm90.pipeline import ROWS

# Below this, a fused multiply-subtract and a rounded product give weights that agree to 11 bits.
FUSED_LIMIT = gl.constexpr(2.0**13)


class Rows(NamedTuple):
    """The 64 rows of one warpgroup, from `first` on, in one head of a tile."""

    tile: Tile
    band: Band
    first: Any


@gluon.jit
def row_numbers(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, ROWS, gl.SliceLayout(1, like.type.layout))


@gluon.jit
def column_numbers(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))


@gluon.jit
def per_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def capped(products: gl.tensor, factor: gl.tensor, rule: Rule) -> tuple:
    """Two numbers whose product is the score in base 2, so that a caller can fuse it, and the softcap's slope."""
    cap_slope = 1.0
    if rule.cap is not None:
        products, factor = ptx.tanh(products * factor), rule.cap
        cap_slope = gl.fma(-products, products, 1.0)
    return products, factor, cap_slope


@gluon.jit
def edge_scores(
    scores: gl.tensor, rule: Rule, rows: Rows, first_column: gl.tensor, BY_KEYS: gl.constexpr, WINDOWED: gl.constexpr
) -> gl.tensor:
    """Adds ALiBi, and hides what the rows do not see. Without a left window, only one side needs a test."""
    span, band, row = rows.tile.span, rows.band, rows.first + row_numbers(scores)
    # Bits 1 and 2 of a column number depend on the lane. Moved to the row's side, they leave the compiler constants
    # to compare with, where it would otherwise keep a register for each column.
    columns = column_numbers(scores)[None, :]
    fixed, shift = columns & ~6, first_column + (columns & 6)
    if rule.slopes is not None:
        diagonal = span.q_length - span.k_length if BY_KEYS else span.k_length - span.q_length
        distance = ((row + diagonal)[:, None] - shift).to(gl.float32) - fixed.to(gl.float32)
        scores -= gl.abs(distance) * in_base_2(rule.slopes, rows.tile.sequence, rows.tile.head)
    if BY_KEYS or WINDOWED:
        lowest = row + band.lower
        if BY_KEYS:
            lowest = gl.where(row < span.k_length, lowest, band.columns)
        scores = gl.where(fixed >= gl.maximum(lowest, 0)[:, None] - shift, scores, -INFINITY)
    if WINDOWED or not BY_KEYS:
        scores = gl.where(fixed <= gl.minimum(row + band.upper, band.columns - 1)[:, None] - shift, scores, -INFINITY)
    return scores


@gluon.jit
def where_kept(
    x: gl.tensor, like: gl.tensor, rule: Rule, rows: Rows, first_column: gl.tensor, BY_KEYS: gl.constexpr
) -> gl.tensor:
    """x, and 0 where dropout drops a weight of this tile."""
    if rule.dropout is not None:
        sequence, head = rows.tile.sequence, rows.tile.head
        by_row = draw(rule.dropout, BY_KEYS, sequence, head, rows.first, row_numbers(like)[:, None])
        by_column = draw(rule.dropout, not BY_KEYS, sequence, head, first_column, column_numbers(like)[None, :])
        x = ptx.zero_below(x, by_row * by_column, rule.dropout.threshold)
    return x


@gluon.jit
def any_huge(rounded_lse: gl.tensor) -> gl.tensor:
    """Whether any of these rows is too large for a fused multiply-subtract. Absent rows hold +inf."""
    huge = (gl.abs(rounded_lse) >= FUSED_LIMIT) & (rounded_lse < INFINITY)
    return ptx.uniform(gl.max(huge.to(gl.int32), 0)) != 0
