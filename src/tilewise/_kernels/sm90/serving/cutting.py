"""Cuts a step into pieces of about equal cost, and orders them. It runs on the GPU, so a graph serves any lengths.

Pieces are ordered from the longest. Those with many rows are bound by the tensor cores and the others by memory, so the
two kinds alternate. Every program works all of this out, and writes a few entries of the table.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.shared import pieces
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.integers import clamp, quotient
from tilewise._kernels.shared.pieces import Piece, write_pieces
from tilewise._kernels.shared.sequences import Ragged
from tilewise._kernels.shared.walks import Walk, block_count, narrowed
from tilewise._kernels.sm90.serving.limits import best_limit
from tilewise._kernels.sm90.serving.loads import (
    COHORT,
    QUESTIONS,
    Batch,
    Load,
    cohort_load,
    load_of,
    parts_of,
    questions,
    reloaded,
    span_in,
    tile_of,
    to_all_questions,
)
from tilewise._kernels.sm90.serving.room import Room

# Pieces are sorted into this many classes by length, for each of the two kinds.
_CLASSES = gl.constexpr(QUESTIONS.value // 2)


class Placed(NamedTuple):
    """For each of some entries: its sequence, its index among that one's pieces, and that one's first slot and unit."""

    sequence: Any
    index: Any
    first_slot: Any
    first_split_unit: Any


@gluon.jit
def cutting_kernel(table: gl.tensor, shape: Shape, ragged: Ragged, room: Room, tiling: gl.constexpr) -> None:
    # A tree's levels are made just before, by a kernel that has waited for all others. This one runs beside it.
    if not tiling.tree:
        ptx.await_earlier_kernels()
    STRAYS: gl.constexpr = 0 if ragged.q_offsets is None else 1
    batch = Batch(gl.to_tensor(-STRAYS), shape.sequences + STRAYS, shape, ragged, room)
    load = cohort_load(batch, batch.first, tiling)
    limit, longest = best_limit(batch, load, tiling)

    sizes, split_units, split_rows = gl.zeros_like(questions()), gl.zeros_like(load.rows), gl.zeros_like(load.rows)
    for first in range(batch.first, batch.stop, COHORT):
        load = reloaded(load, batch, first, tiling)
        classes, counts, split = _classified(load, limit, longest, batch, tiling)
        sizes += gl.sum(gl.where(to_all_questions(classes) == questions()[:, None], to_all_questions(counts), 0), 1)
        split_units, split_rows = split_units + split, gl.maximum(split_rows, gl.where(split > 0, load.rows, 0))
    places = gl.program_id(0) * QUESTIONS + questions()
    own_class, rank, total = _class_and_rank(places, sizes)
    placed = _placed(own_class, rank, limit, longest, batch, load, tiling)
    piece, unit, part = _piece_of(placed, limit, batch, tiling)

    # Only offsets that overlap can make more pieces than there is room for.
    kept = clamp(total, 0, room.entries)
    write_pieces(table, places, piece, places < kept)
    leads = (places < kept) & (piece.parts > 1) & (part == 0)
    write_pieces(table, room.entries + placed.first_split_unit + unit, piece, leads)
    if gl.program_id(0) == 0:
        gl.store(table + pieces.PIECES + places, kept, places == 0)
        gl.store(table + pieces.SPLIT_UNITS + places, gl.where(kept == total, gl.sum(split_units, 0), 0), places == 0)
        gl.store(table + pieces.MOST_SPLIT_ROWS, gl.max(split_rows, 0))
        gl.store(table + pieces.COUNTER, 0)
    if tiling.tree:
        ptx.await_earlier_kernels()


@gluon.jit
def _classified(load: Load, limit: gl.tensor, longest: gl.tensor, batch: Batch, tiling: gl.constexpr) -> tuple:
    """Each sequence's class, its count of pieces, and its count of split units.

    Wide pieces have the first classes, and in each kind the longest come first.
    """
    parts, units = parts_of(load, limit, batch, tiling), load.tiles * batch.room.kv_heads
    shorter = _CLASSES - load.longest.to(gl.float32) * _CLASSES * ptx.reciprocal(parts.to(gl.float32) * longest)
    classes = clamp(shorter.to(gl.int32), 0, _CLASSES - 1) + gl.where(2 * load.rows > tiling.rows, 0, _CLASSES)
    return classes, units * parts, gl.where(parts > 1, units, 0)


@gluon.jit
def _plus(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _class_and_rank(places: gl.tensor, class_sizes: gl.tensor) -> tuple:
    """The class of the piece at each place, its rank in that, and the count of all pieces.

    The wide ones are spread among the longer half of the others.
    """
    sizes = gl.zeros_like(places)[:, None] + to_all_questions(class_sizes)
    total, wide = gl.sum(sizes, 1), gl.sum(gl.where(to_all_questions(questions()) < _CLASSES, sizes, 0), 1)
    mixed = gl.maximum(wide + (total - wide) // 2, 1)
    before = (places.to(gl.int64) * wide + (mixed - 1)) // mixed
    is_wide = places.to(gl.int64) * wide + wide > before * mixed
    ranks = gl.where(places >= mixed, places, gl.where(is_wide, before, wide + places - before).to(gl.int32))
    passed = gl.associative_scan(sizes, 1, _plus) <= ranks[:, None]
    return gl.sum(passed.to(gl.int32), 1), ranks - gl.sum(gl.where(passed, sizes, 0), 1), total


@gluon.jit
def _placed(
    own_class: gl.tensor,
    rank: gl.tensor,
    limit: gl.tensor,
    longest: gl.tensor,
    batch: Batch,
    load: Load,
    tiling: gl.constexpr,
) -> Placed:
    """Passes over the sequences until the one that has the piece of this rank in its class."""
    none = gl.zeros_like(rank)
    placed, ahead = Placed(none + batch.first, rank, none, none), rank
    for first in range(batch.first, batch.stop, COHORT):
        classes, counts, split = _classified(reloaded(load, batch, first, tiling), limit, longest, batch, tiling)
        counts, split = to_all_questions(counts), to_all_questions(split)
        in_class = gl.where(to_all_questions(classes) == own_class[:, None], counts, 0)
        passed = gl.associative_scan(in_class, 1, _plus) <= ahead[:, None]
        placed = Placed(
            placed.sequence + gl.sum(passed.to(gl.int32), 1),
            placed.index - gl.sum(gl.where(passed, in_class, 0), 1),
            placed.first_slot + gl.sum(gl.where(passed & (split > 0), counts, 0), 1),
            placed.first_split_unit + gl.sum(gl.where(passed, split, 0), 1),
        )
        ahead -= gl.sum(in_class, 1)
    return placed


@gluon.jit
def _piece_of(placed: Placed, limit: gl.tensor, batch: Batch, tiling: gl.constexpr) -> tuple:
    """Also its unit among its sequence's, and which of that one's parts it is.

    Tiles that read the same keys are neighbours, so that they run together and share L2. The last heads are mixed if
    their tiles differ much, so that the step ends in short ones, and so are single tiles, which share pages.
    """
    span, room = span_in(batch, placed.sequence), batch.room
    load = load_of(batch, span, tiling)
    parts, tiles = parts_of(load, limit, batch, tiling), gl.maximum(load.tiles, 1)
    per_head, mixes = tiles * parts, (2 * load.longest > 3 * load.shortest) | (tiles == 1)
    mixed = gl.where(mixes, gl.minimum(quotient(2 * room.processors + tiles - 1, tiles), room.kv_heads), 1)
    first_head = gl.minimum(quotient(placed.index, per_head), room.kv_heads - mixed)
    within = placed.index - first_head * per_head
    heads = gl.where(first_head == room.kv_heads - mixed, mixed, 1)
    rank = quotient(within, heads)
    part = quotient(rank, tiles)
    kv_head, tile = first_head + within - rank * heads, (part + 1) * tiles - 1 - rank

    first_row, rows, walk = tile_of(batch, span, tile, tiling)
    share = quotient(block_count(walk), parts)
    extra = block_count(walk) - share * parts
    start = walk.start + part * share + gl.minimum(part, extra)
    stop = start + share + (part < extra).to(gl.int32)
    walk = narrowed(walk, start, stop)
    # A piece without keys gets one block in which all are hidden, so that no kernel needs a path for none.
    keys = gl.where(stop == start, 0, span.k_length)
    span = Span(span.q_row, span.q_start, span.q_length, span.kv_row, span.k_start, keys, span.diagonal, span.skipped)
    walk = Walk(start, walk.whole_start, walk.whole_stop, gl.maximum(stop, start + 1), ())
    sequence, unit = clamp(placed.sequence, 0, batch.shape.sequences - 1), kv_head * tiles + tile
    slot = placed.first_slot + unit * parts + part
    return Piece(sequence, kv_head, first_row, rows, slot, parts, walk, span), unit, part
