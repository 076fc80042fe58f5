"""How the loading warp hands out tiles: it draws tickets from a counter, and posts each tile to the workers."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.shared.blocks import Shape
from tilewise._kernels.shared.schedule import Schedule, Tile
from tilewise._kernels.shared.sequences import Span
from tilewise._kernels.sm90 import ptx
from tilewise._kernels.sm90.pipeline import (
    Ring,
    await_empty,
    await_full,
    barriers,
    cells,
    publish,
    read_cell,
    slot_of,
    write_cell,
)

LETTERS = gl.constexpr(4)
# What a letter asks for. Values from AGAIN up ask for a tile a second time, and name the letter of the first.
DONE, FRESH, AGAIN = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
_CELLS = gl.constexpr(16)


class Work(NamedTuple):
    shape: Shape
    schedule: Schedule
    counter: Any
    mailbox: Ring


def ticket_counter(device: torch.device) -> Tensor:
    """A zero that no other running kernel uses. Each launch leaves it at zero again."""
    # Graphs captured on one stream may be replayed on several at once.
    if device.type != "cuda" or torch._C._cuda_isCurrentStreamCapturing():
        return torch.zeros(1, dtype=torch.int32, device=device)
    return _counter_of_stream(device.index, torch._C._cuda_getCurrentRawStream(device.index))


@functools.cache
def _counter_of_stream(index: int, handle: int) -> Tensor:
    stream = torch.cuda.current_stream(index)

    def allocate() -> Tensor:
        with torch.cuda.stream(stream):
            return torch.zeros(1, dtype=torch.int32, device=stream.device)

    # While torch.compile warms up a CUDA graph, this thread's allocations go to a pool that nothing may outlive.
    with ThreadPoolExecutor(1) as elsewhere:
        return elsewhere.submit(allocate).result()


@gluon.jit
def new_mailbox(READERS: gl.constexpr) -> Ring:
    return Ring(cells(LETTERS * _CELLS), barriers(LETTERS, 1), barriers(LETTERS, READERS))


@gluon.jit
def next_ticket(work: Work, ticket: gl.tensor, total: gl.tensor) -> gl.tensor:
    """The second round is dealt in reverse, since all programs ask for it at once.

    Each later tile draws exactly one ticket, so the last draw of a launch wraps the counter back to zero.
    """
    programs = gl.num_programs(0)
    if ticket < programs:
        following = 2 * programs - 1 - ticket
    else:
        following = 2 * programs + ptx.draw(work.counter, total - programs - 1)
    return following


@gluon.jit
def post(work: Work, turn: gl.tensor, request: gl.tensor, ticket: gl.tensor, tile: Tile) -> None:
    await_empty(work.mailbox, turn)
    contents = (request, ticket, tile.sequence, tile.head, tile.rank)
    first = slot_of(work.mailbox, turn) * _CELLS
    for index in gl.static_range(5):
        write_cell(work.mailbox.slots, first + index, contents[index])
    if work.schedule.table is not None:
        for index in gl.static_range(6):
            write_cell(work.mailbox.slots, first + 5 + index, tile.span[index])
    publish(work.mailbox, turn)


@gluon.jit
def post_done(work: Work, turn: gl.tensor) -> None:
    await_empty(work.mailbox, turn)
    write_cell(work.mailbox.slots, slot_of(work.mailbox, turn) * _CELLS, DONE)
    publish(work.mailbox, turn)


@gluon.jit
def posted_ticket(work: Work, turn: gl.tensor) -> gl.tensor:
    """For the loading warp."""
    return ptx.uniform(read_cell(work.mailbox.slots, slot_of(work.mailbox, turn) * _CELLS + 1, 1))


@gluon.jit
def _read(work: Work, turn: gl.tensor, index: gl.constexpr) -> gl.tensor:
    return ptx.uniform(read_cell(work.mailbox.slots, slot_of(work.mailbox, turn) * _CELLS + index, 4))


@gluon.jit
def await_request(work: Work, turn: gl.tensor) -> gl.tensor:
    await_full(work.mailbox, turn)
    return _read(work, turn, 0)


@gluon.jit
def posted_tile(work: Work, turn: gl.tensor) -> Tile:
    sequence = _read(work, turn, 2)
    if work.schedule.table is None:
        span = Span(sequence, sequence * 0, work.shape.q_length, sequence, sequence * 0, work.shape.k_length)
    else:
        q_row, q_start, q_length = _read(work, turn, 5), _read(work, turn, 6), _read(work, turn, 7)
        span = Span(q_row, q_start, q_length, _read(work, turn, 8), _read(work, turn, 9), _read(work, turn, 10))
    return Tile(sequence, _read(work, turn, 3), _read(work, turn, 4), span)
