"""The keys that a query sees by position alone: under `causal`, a window and chunks."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.integers import quotient


class Band(NamedTuple):
    """Row r sees the columns from r + lower to r + upper that lie in [0, columns), and in its own chunk.

    `chunks` is empty, or holds their size and the positions, counted from the first chunk, of row 0 and column 0.
    """

    lower: Any
    upper: Any
    columns: Any
    chunks: Any


@triton.jit
def band_of_keys(shape: Shape, span: Span) -> Band:
    """Rows are queries, and columns are keys."""
    chunks = () if shape.chunk is None else (shape.chunk, span.skipped + span.diagonal, span.skipped)
    return Band(span.diagonal - shape.left, span.diagonal + shape.right, span.k_length, chunks)


@triton.jit
def band_of_queries(shape: Shape, span: Span) -> Band:
    """The same pairs, with keys as rows."""
    chunks = () if shape.chunk is None else (shape.chunk, span.skipped, span.skipped + span.diagonal)
    return Band(-span.diagonal - shape.right, shape.left - span.diagonal, span.q_length, chunks)


@triton.jit
def first_seen(band: Band, row: tl.tensor) -> tl.tensor:
    """Not clamped to the columns that exist. It never falls from one row to the next, nor does `last_seen`."""
    first = row + band.lower
    if len(band.chunks) > 0:
        first = tl.maximum(first, _start_of_chunk(band, row))
    return first


@triton.jit
def last_seen(band: Band, row: tl.tensor) -> tl.tensor:
    last = row + band.upper
    if len(band.chunks) > 0:
        last = tl.minimum(last, _start_of_chunk(band, row) + band.chunks[0] - 1)
    return last


@triton.jit
def _start_of_chunk(band: Band, row: tl.tensor) -> tl.tensor:
    size, first_row, first_column = band.chunks
    position = first_row + row
    return tl.where(position < 0, -1, quotient(position, size)) * size - first_column


@triton.jit
def in_band(band: Band, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return (columns >= first_seen(band, rows)) & (columns <= tl.minimum(last_seen(band, rows), band.columns - 1))
