"""Cuts a step into pieces of about equal cost, and orders them. It runs on the GPU, so a graph serves any lengths.

It tries a range of limits for a piece's blocks, and takes the one under which the last processor should end first.
Pieces are then ordered from the longest. Those with many rows are bound by the tensor cores and the others by memory,
so the two kinds alternate. Every program works all of this out, and writes a few entries of the table.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewise._kernels.shared import pieces
from tilewise._kernels.shared.band import band_of_keys
from tilewise._kernels.shared.buffers import plan_buffer
from tilewise._kernels.shared.extents import Shape, Span, shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import clamp, quotient
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.pieces import Piece, write_pieces
from tilewise._kernels.shared.sequences import Ragged, plan_ragged, span_of
from tilewise._kernels.shared.trees import masking_drafts
from tilewise._kernels.shared.walks import Walk, band_walk, block_count, narrowed
from tilewise._problem import Problem, Tensors
from tilewise._schedules import entered

_COHORT, _ENTRIES_PER_PROGRAM = tl.constexpr(128), tl.constexpr(32)
# Limits go from no limit, through twice a processor's share, down to a fifth of it.
_LIMITS, _LIMITS_PER_HALVING = tl.constexpr(16), tl.constexpr(4.25)
# Pieces are sorted into this many classes by length, for each of the two kinds.
_CLASSES = tl.constexpr(8)
_SLOTS_PER_PROCESSOR = 3
# With batch_invariant, only a sequence's own lengths may decide its parts, and there must be room for all of them.
_INVARIANT_PARTS, _INVARIANT_LEAST_KEYS, _INVARIANT_ROWS = tl.constexpr(16), tl.constexpr(1024), 32
_NO_LIMIT = tl.constexpr(2.0**24)


@dataclass(frozen=True)
class Tiling:
    """`merge_cost` is the time, in blocks, that it takes to store and merge a whole tile's part."""

    rows: int
    keys: int
    merge_cost: float
    invariant: bool
    chosen: bool
    tree: bool


class Room(NamedTuple):
    """The most pieces, and the slots for the parts of split units. `chosen_blocks` holds a query's indices."""

    entries: Any
    slots: Any
    rows_per_slot: Any
    processors: Any
    kv_heads: Any
    chosen_blocks: Any
    most_parts: Any


class Load(NamedTuple):
    """What each of some sequences asks for: `tiles` for each key head, of `rows` rows, and these counts of blocks."""

    span: Span
    tiles: Any
    rows: Any
    longest: Any
    shortest: Any


class Placed(NamedTuple):
    """For each of some entries: its sequence, its index among that one's pieces, and that one's first slot and unit."""

    sequence: Any
    index: Any
    first_slot: Any
    first_split_unit: Any


def room_for(problem: Problem, tensors: Tensors, tiling: Tiling) -> Room:
    processors, rows = required_gpu(problem.device).processors, problem.q_length * problem.group
    chosen_blocks = 0 if tensors.indices is None else max(triton.cdiv(tensors.indices.shape[3], tiling.keys), 1)
    if tiling.chosen:
        tiles = tensors.q.shape[0] * problem.q_length * triton.cdiv(problem.group, tiling.rows)
    elif problem.packed:
        tiles = rows // tiling.rows + min(problem.sequences + 2, problem.q_length)
    else:
        tiles = problem.sequences * triton.cdiv(rows, tiling.rows)
    units, blocks = tiles * problem.kv_heads, chosen_blocks or triton.cdiv(problem.k_length, tiling.keys)
    rows_per_slot = min(problem.group if tiling.chosen else rows, tiling.rows)
    if tiling.invariant:
        rows_per_slot = min(rows_per_slot, max(_INVARIANT_ROWS, problem.group))
        parts = min(triton.cdiv(blocks * tiling.keys, _INVARIANT_LEAST_KEYS.value), _INVARIANT_PARTS.value)
        decoded = problem.sequences * problem.kv_heads * triton.cdiv(problem.group, tiling.rows)
        slots = min(units, decoded) * parts if parts > 1 else 0
    else:
        slots = min(units * blocks, _SLOTS_PER_PROCESSOR * processors)
    most_parts = min(problem.splits or blocks, blocks)
    slots = slots if most_parts > 1 else 0
    return Room(units + slots, slots, rows_per_slot, processors, problem.kv_heads, chosen_blocks, most_parts)


def plan_cutting(problem: Problem, tensors: Tensors, tiling: Tiling, room: Room) -> Callable[[Tensors], Tensor]:
    """Gives a function that makes a call's table, or finds it in the SharedSchedule."""
    launch, device = Launch(cutting_kernel, problem.device, num_warps=16, launch_pdl=True), problem.device
    shape, make_ragged = shape_of(problem), plan_ragged(problem, tensors)
    new_table = plan_buffer([(1 + room.entries + room.slots // 2) * pieces.FIELDS.value], torch.int32, device)
    programs, sizes = triton.cdiv(room.entries, _ENTRIES_PER_PROGRAM.value), (shape, room, tiling, device)

    def make(ragged: Ragged) -> Tensor:
        table = new_table()
        launch(programs, table, shape, ragged, room, tiling)
        return table

    def table_for(tensors: Tensors) -> Tensor:
        ragged = make_ragged(tensors)
        if not entered.tables:
            return make(ragged)
        key = (sizes, _stream_of(device), *(x.data_ptr() if isinstance(x, Tensor) else x for x in ragged))
        if (found := entered.tables[-1].get(key)) is None:
            # The index tensors are kept too, so that no others come to lie at their addresses.
            found = entered.tables[-1][key] = make(ragged), ragged
        return found[0]

    return table_for


def _stream_of(device: torch.device) -> tuple[int, bool] | None:
    """A table serves one stream, since it holds a counter. One made outside a capture would be stale in a replay."""
    if device.type != "cuda":
        return None
    return torch._C._cuda_getCurrentRawStream(device.index), torch._C._cuda_isCurrentStreamCapturing()


@triton.jit
def cutting_kernel(table: tl.tensor, shape: Shape, ragged: Ragged, room: Room, tiling: tl.constexpr) -> None:
    gdc_wait()
    gdc_launch_dependents()
    # Tokens outside all sequences form two more, with nothing to see, so that their rows are written as zeros.
    STRAYS: tl.constexpr = 0 if ragged.q_offsets is None else 1
    cohorts = -STRAYS, shape.sequences + STRAYS
    limit, longest = _best_limit(cohorts, shape, ragged, room, tiling)

    classes, class_sizes = tl.arange(0, 2 * _CLASSES), tl.zeros([2 * _CLASSES], tl.int32)
    for first in range(cohorts[0], cohorts[1], _COHORT):
        load = _load_of(first + tl.arange(0, _COHORT), shape, ragged, room, tiling)
        parts = _parts_of(load, limit, shape, room, tiling)
        members = _class_of(load, parts, longest, tiling)[None, :] == classes[:, None]
        class_sizes += tl.sum(tl.where(members, (load.tiles * room.kv_heads * parts)[None, :], 0), 1)
    total, wide = tl.sum(class_sizes), tl.sum(tl.where(classes < _CLASSES, class_sizes, 0))
    # Only offsets that overlap can make more pieces than there is room for.
    kept = clamp(total, 0, room.entries)
    places = tl.program_id(0) * _ENTRIES_PER_PROGRAM + tl.arange(0, _ENTRIES_PER_PROGRAM)
    ranks = _alternating(places, wide, total)

    none = tl.zeros_like(places)
    placed, class_starts = Placed(none, none, none, none), tl.cumsum(class_sizes) - class_sizes
    slots, split_units, most_rows = 0, 0, 0
    for first in range(cohorts[0], cohorts[1], _COHORT):
        sequences = first + tl.arange(0, _COHORT)
        load = _load_of(sequences, shape, ragged, room, tiling)
        parts, units = _parts_of(load, limit, shape, room, tiling), load.tiles * room.kv_heads
        members = _class_of(load, parts, longest, tiling)[None, :] == classes[:, None]
        counts = tl.where(members, (units * parts)[None, :], 0)
        starts = tl.sum(tl.where(members, class_starts[:, None] + tl.cumsum(counts, 1) - counts, 0), 0)
        class_starts += tl.sum(counts, 1)
        split = tl.where(parts > 1, units, 0)
        index = ranks[:, None] - starts[None, :]
        mine = (index >= 0) & (index < (units * parts)[None, :])
        placed = Placed(
            placed.sequence + _picked(mine, sequences[None, :]),
            placed.index + _picked(mine, index),
            placed.first_slot + _picked(mine, (slots + tl.cumsum(split * parts) - split * parts)[None, :]),
            placed.first_split_unit + _picked(mine, (split_units + tl.cumsum(split) - split)[None, :]),
        )
        slots, split_units = slots + tl.sum(split * parts), split_units + tl.sum(split)
        most_rows = tl.maximum(most_rows, tl.max(tl.where(split > 0, load.rows, 0)))

    piece, unit, part = _piece_of(placed, limit, shape, ragged, room, tiling)
    write_pieces(table, places, piece, places < kept)
    leads = (places < kept) & (piece.parts > 1) & (part == 0)
    write_pieces(table, room.entries + placed.first_split_unit + unit, piece, leads)
    if tl.program_id(0) == 0:
        tl.store(table + pieces.PIECES, kept)
        tl.store(table + pieces.COUNTER, 0)
        tl.store(table + pieces.SPLIT_UNITS, tl.where(kept == total, split_units, 0))
        tl.store(table + pieces.MOST_SPLIT_ROWS, most_rows)


@triton.jit
def _picked(mine: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mine, values, 0), 1)


@triton.jit
def _load_of(sequences: tl.tensor, shape: Shape, ragged: Ragged, room: Room, tiling: tl.constexpr) -> Load:
    span = span_of(ragged, shape, sequences)
    STRAYS: tl.constexpr = 0 if ragged.q_offsets is None else 1
    queries = tl.where(sequences < shape.sequences + STRAYS, span.q_length, 0)
    keys = tl.where((sequences >= 0) & (sequences < shape.sequences), span.k_length, 0)
    span = Span(span.q_row, span.q_start, queries, span.kv_row, span.k_start, keys, span.diagonal, span.skipped)
    if tiling.chosen:
        tiles, rows = queries * tl.cdiv(shape.group, tiling.rows), tl.minimum(queries, 1) * shape.group
    else:
        tiles, rows = tl.cdiv(queries * shape.group, tiling.rows), queries * shape.group
    first = block_count(_tile_of(span, tiles * 0, shape, room, tiling)[2])
    last = block_count(_tile_of(span, tl.maximum(tiles - 1, 0), shape, room, tiling)[2])
    longest, shortest = tl.maximum(tl.maximum(first, last), 1), tl.maximum(tl.minimum(first, last), 1)
    return Load(span, tiles, tl.minimum(rows, tiling.rows), longest, shortest)


@triton.jit
def _tile_of(span: Span, tile: tl.tensor, shape: Shape, room: Room, tiling: tl.constexpr) -> tuple:
    """A tile's first row, its count of rows, and its walk. Chosen keys belong to one query, and so does their tile."""
    if tiling.chosen:
        tiles_per_query = tl.cdiv(shape.group, tiling.rows)
        first_head = tile % tiles_per_query * tiling.rows
        first_row = tile // tiles_per_query * shape.group + first_head
        rows = tl.minimum(shape.group - first_head, tiling.rows)
        walk = Walk(tile * 0, tile * 0, tile * 0, tl.where(span.k_length > 0, room.chosen_blocks, 0), ())
    else:
        first_row = tile * tiling.rows
        rows = clamp(span.q_length * shape.group - first_row, 1, tiling.rows)
        # A draft's position lies anywhere between the first query's and its own.
        first_query = tile * 0 if tiling.tree else quotient(first_row, shape.group)
        last_query = quotient(first_row + rows - 1, shape.group)
        walk = band_walk(band_of_keys(shape, span), first_query, last_query, tiling.keys)
        if tiling.tree:
            walk = masking_drafts(walk, span, tiling.keys)
    return first_row, rows, walk


@triton.jit
def _parts_of(load: Load, limit: tl.tensor, shape: Shape, room: Room, tiling: tl.constexpr) -> tl.tensor:
    if tiling.invariant:
        most = tl.maximum(room.rows_per_slot, shape.group)
        decoded = load.span.q_length == 1 if tiling.chosen else load.span.q_length * shape.group <= most
        parts = tl.minimum(tl.cdiv(load.longest, _INVARIANT_LEAST_KEYS // tiling.keys), _INVARIANT_PARTS)
        parts = tl.where(decoded & (room.slots > 0), parts, 1)
    else:
        parts = _parts_under(load.longest, limit).to(tl.int32)
    return tl.minimum(parts, room.most_parts)


@triton.jit
def _parts_under(blocks: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Rounds up. Half a block keeps the quotient clear of whole numbers, which the quick division could miss."""
    return tl.floor((blocks.to(tl.float32) - 0.5) * (1.0 / limit)) + 1.0


@triton.jit
def _best_limit(cohorts: tl.tuple, shape: Shape, ragged: Ragged, room: Room, tiling: tl.constexpr) -> tuple:
    """The most blocks that a piece should have, and the most that any then has."""
    work, longest = 0.0, 1
    for first in range(cohorts[0], cohorts[1], _COHORT):
        load = _load_of(first + tl.arange(0, _COHORT), shape, ragged, room, tiling)
        work += tl.sum((load.tiles * room.kv_heads).to(tl.float32) * (load.longest + load.shortest).to(tl.float32)) / 2
        longest = tl.maximum(longest, tl.max(tl.where(load.tiles > 0, load.longest, 1)))
    limit = tl.full([], _NO_LIMIT, tl.float32)
    if not tiling.invariant:
        tried = tl.arange(0, _LIMITS)
        limits = tl.ceil(work / room.processors * tl.exp2((5 - tried).to(tl.float32) * (1 / _LIMITS_PER_HALVING)))
        limits = tl.where(tried == 0, _NO_LIMIT, tl.maximum(limits, 1.0))
        times = _estimated_times(limits, longest, cohorts, shape, ragged, room, tiling)
        limit = tl.max(tl.where(times == tl.min(times), limits, 1.0))
    return limit, tl.minimum(longest.to(tl.float32), limit)


@triton.jit
def _estimated_times(
    limits: tl.tensor,
    longest: tl.tensor,
    cohorts: tl.tuple,
    shape: Shape,
    ragged: Ragged,
    room: Room,
    tiling: tl.constexpr,
) -> tl.tensor:
    """In blocks: a processor's share, the dearest piece, or the rounds that the long pieces take, whichever is most."""
    work = tl.zeros([_LIMITS], tl.float32)
    dearest, slots, long_pieces, long_work = work, work, work, work
    for first in range(cohorts[0], cohorts[1], _COHORT):
        load = _load_of(first + tl.arange(0, _COHORT), shape, ragged, room, tiling)
        parts = tl.minimum(_parts_under(load.longest[None, :], limits[:, None]), room.most_parts.to(tl.float32))
        count, each = (load.tiles * room.kv_heads).to(tl.float32)[None, :] * parts, 1.0 / parts
        merging = 0.25 + load.rows.to(tl.float32) * (tiling.merge_cost / tiling.rows)
        overhead = 1.0 + tl.where(parts > 1.0, merging[None, :], 0.0)
        blocks = (load.longest + load.shortest).to(tl.float32)[None, :] * each * 0.5
        is_long = blocks * 2.0 > tl.minimum(limits, longest.to(tl.float32))[:, None]
        work += tl.sum(count * (blocks + overhead), 1)
        most = tl.where(count > 0.0, load.longest.to(tl.float32)[None, :] * each + overhead, 0.0)
        dearest = tl.maximum(dearest, tl.max(most, 1))
        slots += tl.sum(tl.where(parts > 1.0, count, 0.0), 1)
        long_pieces += tl.sum(tl.where(is_long, count, 0.0), 1)
        long_work += tl.sum(tl.where(is_long, count * (blocks + overhead), 0.0), 1)
    rounds = _parts_under(long_pieces, room.processors.to(tl.float32))
    times = tl.maximum(tl.maximum(work / room.processors, dearest), rounds * long_work / tl.maximum(long_pieces, 1.0))
    return tl.where(slots <= room.slots, times, float("inf"))


@triton.jit
def _class_of(load: Load, parts: tl.tensor, longest: tl.tensor, tiling: tl.constexpr) -> tl.tensor:
    """Wide pieces have the first classes, and in each kind the longest come first."""
    shorter = _CLASSES - load.longest.to(tl.float32) * _CLASSES / (parts.to(tl.float32) * longest)
    return clamp(shorter.to(tl.int32), 0, _CLASSES - 1) + tl.where(2 * load.rows > tiling.rows, 0, _CLASSES)


@triton.jit
def _alternating(places: tl.tensor, wide: tl.tensor, total: tl.tensor) -> tl.tensor:
    """The rank by class of the piece at each place. The wide ones are spread among the longer half of the others."""
    ranks = places
    if (wide > 0) & (wide < total):
        mixed = wide + (total - wide) // 2
        before = (places.to(tl.int64) * wide + (mixed - 1)) // mixed
        is_wide = places.to(tl.int64) * wide + wide > before * mixed
        ranks = tl.where(places >= mixed, places, tl.where(is_wide, before, wide + places - before).to(tl.int32))
    return ranks


@triton.jit
def _piece_of(
    placed: Placed, limit: tl.tensor, shape: Shape, ragged: Ragged, room: Room, tiling: tl.constexpr
) -> tuple:
    """Also its unit among its sequence's, and which of that one's parts it is.

    Tiles that read the same keys are neighbours, so that they run together and share L2. The last heads are mixed if
    their tiles differ much, so that the step ends in short ones, and so are single tiles, which share pages.
    """
    load = _load_of(placed.sequence, shape, ragged, room, tiling)
    parts, tiles = _parts_of(load, limit, shape, room, tiling), tl.maximum(load.tiles, 1)
    per_head, mixes = tiles * parts, (2 * load.longest > 3 * load.shortest) | (tiles == 1)
    mixed = tl.where(mixes, tl.minimum(tl.cdiv(2 * room.processors, tiles), room.kv_heads), 1)
    first_head = tl.minimum(quotient(placed.index, per_head), room.kv_heads - mixed)
    within = placed.index - first_head * per_head
    heads = tl.where(first_head == room.kv_heads - mixed, mixed, 1)
    kv_head, rank = first_head + within % heads, quotient(within, heads)
    part, tile = quotient(rank, tiles), tiles - 1 - rank % tiles

    first_row, rows, walk = _tile_of(load.span, tile, shape, room, tiling)
    share, extra = quotient(block_count(walk), parts), block_count(walk) % parts
    start = walk.start + part * share + tl.minimum(part, extra)
    stop = start + share + (part < extra).to(tl.int32)
    walk = narrowed(walk, start, stop)
    # A piece without keys gets one block in which all are hidden, so that no kernel needs a path for none.
    span, blind = load.span, stop == start
    keys = tl.where(blind, 0, span.k_length)
    span = Span(span.q_row, span.q_start, span.q_length, span.kv_row, span.k_start, keys, span.diagonal, span.skipped)
    walk = Walk(start, walk.whole_start, walk.whole_stop, tl.maximum(stop, start + 1), ())
    sequence, unit = clamp(placed.sequence, 0, shape.sequences - 1), kv_head * tiles + tile
    slot = placed.first_slot + unit * parts + part
    return Piece(sequence, kv_head, first_row, rows, slot, parts, walk, span), unit, part
