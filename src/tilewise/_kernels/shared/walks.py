"""The walk: which blocks of columns a tile of rows visits, and which of them need a mask.

Every kernel, and every warp of a kernel, asks here: if two disagreed, it would hang. A walk is a range of places. Along
a band, a place is a block's own number. In a list, it is where that number is stored.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.band import Band, first_seen, last_seen
from tilewise._kernels.shared.integers import block_of, clamp

# A list starts with its count of whole blocks and its count of all, and ends in a spare entry that a cursor may read.
LIST_HEADER = tl.constexpr(2)
LIST_EXTRA = tl.constexpr(LIST_HEADER.value + 1)


class Walk(NamedTuple):
    """The places in [start, stop). Those in [whole_start, whole_stop) need no mask.

    `entries` is empty along a band, and otherwise holds a pointer to the list's first block, and that block's `patch`.
    """

    start: Any
    whole_start: Any
    whole_stop: Any
    stop: Any
    entries: Any


class Block(NamedTuple):
    """`patch` counts the places of all lists, and so says where a block's bits lie."""

    number: Any
    place: Any
    masked: Any
    patch: Any


class Cursor(NamedTuple):
    """`upcoming` is the block at `place`. It is looked up a step early, so that nobody waits for a list."""

    walk: Walk
    place: Any
    upcoming: Any


class Lists(NamedTuple):
    """A list for each tile of rows, with room for `capacity` blocks. With a stride of 0, sequences or heads share."""

    base: Any
    capacity: Any
    sequence_stride: Any
    head_stride: Any


@triton.jit
def band_walk(band: Band, first_row: tl.tensor, last_row: tl.tensor, BLOCK: tl.constexpr) -> Walk:
    first = clamp(first_seen(band, first_row), 0, band.columns)
    end = clamp(last_seen(band, last_row) + 1, 0, band.columns)
    start = block_of(first, BLOCK)
    stop = tl.where(end > first, block_of(end + (BLOCK - 1), BLOCK), start)
    whole_start = clamp(block_of(tl.maximum(first_seen(band, last_row), 0) + (BLOCK - 1), BLOCK), start, stop)
    whole_stop = clamp(block_of(clamp(last_seen(band, first_row) + 1, 0, band.columns), BLOCK), whole_start, stop)
    return Walk(start, whole_start, whole_stop, stop, ())


@triton.jit
def list_number(lists: Lists, sequence: tl.tensor, head: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return sequence * lists.sequence_stride + head * lists.head_stride + tile


@triton.jit
def list_entries(lists: Lists, number: tl.tensor) -> tl.tensor:
    return lists.base + number.to(tl.int64) * (lists.capacity + LIST_EXTRA) + LIST_HEADER


@triton.jit
def list_counts(lists: Lists, number: tl.tensor) -> tuple:
    header = list_entries(lists, number) - LIST_HEADER
    return tl.load(header), tl.load(header + 1)


@triton.jit
def list_walk(lists: Lists, number: tl.tensor, counts: tl.tuple) -> Walk:
    """A list has its whole blocks first."""
    entries = list_entries(lists, number), number.to(tl.int64) * lists.capacity
    return Walk(number * 0, number * 0, counts[0], counts[1], entries)


@triton.jit
def stored_walk(lists: Lists, sequence: tl.tensor, head: tl.tensor, tile: tl.tensor) -> Walk:
    number = list_number(lists, sequence, head, tile)
    return list_walk(lists, number, list_counts(lists, number))


@triton.jit
def narrowed(walk: Walk, start: tl.tensor, stop: tl.tensor) -> Walk:
    """Those of the places that lie in [start, stop)."""
    stop = tl.maximum(start, stop)
    return Walk(
        clamp(walk.start, start, stop),
        clamp(walk.whole_start, start, stop),
        clamp(walk.whole_stop, start, stop),
        clamp(walk.stop, start, stop),
        walk.entries,
    )


@triton.jit
def block_count(walk: Walk) -> tl.tensor:
    return walk.stop - walk.start


@triton.jit
def block_at(walk: Walk, place: tl.tensor) -> tl.tensor:
    index = place
    if len(walk.entries) > 0:
        index = tl.load(walk.entries[0] + place)
    return index


@triton.jit
def cursor_at(walk: Walk, place: tl.tensor) -> Cursor:
    return Cursor(walk, place, block_at(walk, place))


@triton.jit
def upcoming_block(cursor: Cursor) -> Block:
    masked = (cursor.place >= cursor.walk.whole_stop) | (cursor.place < cursor.walk.whole_start)
    patch = cursor.walk.entries[1] + cursor.place if len(cursor.walk.entries) > 0 else cursor.place
    return Block(cursor.upcoming, cursor.place, masked, patch)


@triton.jit
def step_up(cursor: Cursor) -> tuple:
    """The cursor a place higher, and the block that it leaves."""
    return cursor_at(cursor.walk, cursor.place + 1), upcoming_block(cursor)


@triton.jit
def step_down(cursor: Cursor) -> tuple:
    return cursor_at(cursor.walk, cursor.place - 1), upcoming_block(cursor)


@triton.jit
def run_length(walk: Walk, MASKED: tl.constexpr) -> tl.tensor:
    """For a kernel with one loop over the whole blocks, and another over the masked ones on both sides of them."""
    whole = walk.whole_stop - walk.whole_start
    return block_count(walk) - whole if MASKED else whole


@triton.jit
def block_in_run(walk: Walk, step: tl.tensor, MASKED: tl.constexpr) -> Block:
    if MASKED:
        place = walk.start + step
        place += tl.where(place >= walk.whole_start, walk.whole_stop - walk.whole_start, 0)
    else:
        place = walk.whole_start + step
    return upcoming_block(cursor_at(walk, place))
