"""How the loading warp hands out tiles: it posts a letter about each one, in a ring that the workers read."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.rings import (
    Ring,
    await_empty,
    await_full,
    cells,
    moved,
    new_ring,
    publish,
    read_cell,
    slot_of,
    write_cell,
)
from tilewise._kernels.shared.extents import Shape, dense_span
from tilewise._kernels.shared.schedule import Schedule, Tile, span_from
from tilewise._kernels.shared.walks import list_counts

LETTERS = gl.constexpr(4)
# What a letter asks for. Values from AGAIN up ask for a tile a second time, and name the slot of the first letter.
DONE, FRESH, AGAIN = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
# Where each part lies among a letter's cells.
_REQUEST, _TICKET, _TILE, _SPAN, _COUNTS, _CELLS = map(gl.constexpr, (0, 1, 2, 5, 13, 16))


class Work(NamedTuple):
    """`lists` is None when tiles walk along the band."""

    shape: Shape
    schedule: Schedule
    counter: Any
    lists: Any


class Letter(NamedTuple):
    """`counts` is empty, or those of the tile's list: posted, they spare the workers a wait for global memory."""

    tile: Tile
    counts: Any


@gluon.jit
def new_mailbox(READERS: gl.constexpr) -> Ring:
    return new_ring(cells(LETTERS * _CELLS), LETTERS, 1, READERS)


@gluon.jit
def letter_about(work: Work, tile: Tile, number: gl.tensor) -> Letter:
    """`number` is that of the tile's list, if there are lists."""
    counts: gl.tuple = ()
    if work.lists is not None:
        whole, every = list_counts(work.lists, number)
        counts = (ptx.uniform(whole), ptx.uniform(every))
    return Letter(tile, counts)


@gluon.jit
def post(mailbox: Ring, work: Work, request: gl.tensor, ticket: gl.tensor, letter: Letter) -> Ring:
    await_empty(mailbox)
    tile = letter.tile
    _write(mailbox, _REQUEST, (request, ticket, tile.sequence, tile.head, tile.rank), _SPAN)
    if work.schedule.table is not None:
        _write(mailbox, _SPAN, tile.span, 6 if work.schedule.cached is None else 8)
    if work.lists is not None:
        _write(mailbox, _COUNTS, letter.counts, 2)
    publish(mailbox)
    return moved(mailbox, 1)


@gluon.jit
def post_done(mailbox: Ring) -> None:
    await_empty(mailbox)
    write_cell(mailbox.slots, slot_of(mailbox) * _CELLS + _REQUEST, DONE)
    publish(mailbox)


@gluon.jit
def posted_ticket(mailbox: Ring) -> gl.tensor:
    """For the loading warp."""
    return ptx.uniform(read_cell(mailbox.slots, slot_of(mailbox) * _CELLS + _TICKET, 1))


@gluon.jit
def await_request(mailbox: Ring) -> gl.tensor:
    await_full(mailbox)
    return _read(mailbox, _REQUEST, 1)[0]


@gluon.jit
def read_letter(mailbox: Ring, work: Work) -> Letter:
    sequence, head, rank = _read(mailbox, _TILE, 3)
    if work.schedule.table is None:
        span = dense_span(work.shape, sequence)
    else:
        span = span_from(_read(mailbox, _SPAN, 6 if work.schedule.cached is None else 8))
    counts: gl.tuple = ()
    if work.lists is not None:
        counts = _read(mailbox, _COUNTS, 2)
    return Letter(Tile(sequence, head, rank, span), counts)


@gluon.jit
def _write(mailbox: Ring, FIRST: gl.constexpr, contents: gl.tuple, COUNT: gl.constexpr) -> None:
    for index in gl.static_range(COUNT):
        write_cell(mailbox.slots, slot_of(mailbox) * _CELLS + FIRST + index, contents[index])


@gluon.jit
def _read(mailbox: Ring, FIRST: gl.constexpr, COUNT: gl.constexpr) -> tuple:
    WARPS: gl.constexpr = gl.num_warps()
    contents: gl.tuple = ()
    for index in gl.static_range(COUNT):
        contents += (ptx.uniform(read_cell(mailbox.slots, slot_of(mailbox) * _CELLS + FIRST + index, WARPS)),)
    return contents
