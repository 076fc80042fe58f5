"""Which keys a query sees. Every kernel, and every warp of a kernel, asks here: if two disagreed, it would hang."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._problem import Problem


class Shape(NamedTuple):
    """The sizes of a Problem that kernels read at run time."""

    sequences: Any
    heads: Any
    group: Any
    q_length: Any
    k_length: Any
    left: Any
    right: Any


class Band(NamedTuple):
    """Row r sees the columns from r + lower to r + upper that lie in [0, columns)."""

    lower: Any
    upper: Any
    columns: Any


class Blocks(NamedTuple):
    """Some row sees into the blocks in [start, stop). Every row sees all of those in [whole_start, whole_stop)."""

    start: Any
    whole_start: Any
    whole_stop: Any
    stop: Any


def shape_of(problem: Problem) -> Shape:
    return Shape(*(getattr(problem, name) for name in Shape._fields))


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def block_of(position: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """For a position that is not negative. Unsigned, it is one shift, not four instructions."""
    return (position.to(tl.uint32) // BLOCK).to(tl.int32)


@triton.jit
def band_of_keys(shape: Shape, q_length: tl.tensor, k_length: tl.tensor) -> Band:
    """Rows are queries, and columns are keys."""
    diagonal = k_length - q_length
    return Band(diagonal - shape.left, diagonal + shape.right, k_length)


@triton.jit
def band_of_queries(shape: Shape, q_length: tl.tensor, k_length: tl.tensor) -> Band:
    """The same pairs, with keys as rows."""
    diagonal = q_length - k_length
    return Band(diagonal - shape.right, diagonal + shape.left, q_length)


@triton.jit
def visible_blocks(band: Band, first_row: tl.tensor, last_row: tl.tensor, BLOCK: tl.constexpr) -> Blocks:
    first = clamp(first_row + band.lower, 0, band.columns)
    end = clamp(last_row + band.upper + 1, 0, band.columns)
    start = block_of(first, BLOCK)
    stop = tl.where(end > first, block_of(end + (BLOCK - 1), BLOCK), start)
    whole_start = clamp(block_of(tl.maximum(last_row + band.lower, 0) + (BLOCK - 1), BLOCK), start, stop)
    whole_stop = clamp(block_of(clamp(first_row + band.upper + 1, 0, band.columns), BLOCK), whole_start, stop)
    return Blocks(start, whole_start, whole_stop, stop)


@triton.jit
def narrowed(blocks: Blocks, start: tl.tensor, stop: tl.tensor) -> Blocks:
    """Those of the blocks that lie in [start, stop)."""
    stop = tl.maximum(start, stop)
    return Blocks(
        clamp(blocks.start, start, stop),
        clamp(blocks.whole_start, start, stop),
        clamp(blocks.whole_stop, start, stop),
        clamp(blocks.stop, start, stop),
    )


@triton.jit
def is_seen(band: Band, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (columns >= rows + band.lower) & (columns <= tl.minimum(rows + band.upper, band.columns - 1))
