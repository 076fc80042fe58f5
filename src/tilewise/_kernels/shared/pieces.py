"""The table of a step's pieces, as the kernels that read it see it. `sm90/serving/cutting.py` writes it.

The heads that share a key head are packed into rows: a sequence's row r is its query r // group, in head r % group. A
unit is a tile of those rows, and a piece is a unit with a run of its key blocks. The table has a header, an entry for
each piece, and then a copy of the first piece of each unit that is split into several.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.integers import quotient
from tilewise._kernels.shared.statistics import Stats
from tilewise._kernels.shared.views import View, address
from tilewise._kernels.shared.walks import Walk

FIELDS = tl.constexpr(16)
# The header's cells. Programs draw their pieces from the counter, and each launch leaves it at zero.
PIECES, COUNTER, SPLIT_UNITS, MOST_SPLIT_ROWS = map(tl.constexpr, range(4))
# A row of a part is stored as its output, then its maximum and sum, padded to keep rows on 16 bytes.
ROW_EXTRA = tl.constexpr(4)


class Piece(NamedTuple):
    """One of a unit's `parts`. If there are several, it leaves its result in a `slot`. It has at least one block.

    The span's `q_length` is 0: `first_row` and `rows` say which queries exist.
    """

    sequence: Any
    kv_head: Any
    first_row: Any
    rows: Any
    slot: Any
    parts: Any
    walk: Walk
    span: Span


class Outputs(NamedTuple):
    out: View
    stats: Stats
    partials: View


class PackedRows(NamedTuple):
    """Rows of a piece, by their `number` in it. Those that are not `real` repeat its last."""

    number: Any
    real: Any
    query: Any
    head: Any


@triton.jit
def write_pieces(table: tl.tensor, places: tl.tensor, piece: Piece, wanted: tl.tensor) -> None:
    walk, span = piece.walk, piece.span
    members = (
        piece.sequence, piece.kv_head, piece.first_row, piece.rows, piece.slot, piece.parts,
        walk.start, walk.whole_start, walk.whole_stop, walk.stop,
        span.q_start, span.kv_row, span.k_start, span.k_length, span.diagonal, span.skipped,
    )  # fmt: skip
    entries = table + (places + 1).to(tl.int64) * FIELDS
    for index in tl.static_range(FIELDS):
        tl.store(entries + index, members[index], wanted)


@triton.jit
def read_piece(table: tl.tensor, place: tl.tensor, PACKED: tl.constexpr) -> Piece:
    entry = table + (place + 1).to(tl.int64) * FIELDS
    cells: tl.tuple = ()
    for index in tl.static_range(FIELDS):
        cells += (tl.load(entry + index),)
    zero = cells[0] * 0
    span = Span(zero if PACKED else cells[0], cells[10], zero, cells[11], cells[12], cells[13], cells[14], cells[15])
    walk = Walk(cells[6], cells[7], cells[8], cells[9], ())
    return Piece(cells[0], cells[1], cells[2], cells[3], cells[4], cells[5], walk, span)


@triton.jit
def packed_rows(piece: Piece, numbers: tl.tensor, shape: Shape) -> PackedRows:
    rows = piece.first_row + tl.minimum(numbers, piece.rows - 1)
    query = quotient(rows, shape.group)
    return PackedRows(numbers, numbers < piece.rows, query, (piece.kv_head - query) * shape.group + rows)


@triton.jit
def partial_rows(outputs: Outputs, slot: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Where these rows of a part start."""
    return address(outputs.partials, slot, 0, number)
