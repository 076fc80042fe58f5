"""Deals out a step's pieces. A program starts with the piece of its own number, and its loader draws the later ones."""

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
    release,
    slot_of,
    write_cell,
)
from tilewise._kernels.shared import pieces
from tilewise._kernels.shared.extents import Shape

_LETTERS = gl.constexpr(2)


class Step(NamedTuple):
    """`levels` is None unless the queries are a tree of drafts."""

    table: Any
    shape: Shape
    levels: Any


class Hand(NamedTuple):
    """A warpgroup's next `piece`, which exists if it lies below the `total`."""

    piece: Any
    total: Any
    mailbox: Ring


@gluon.jit
def new_mailbox(READERS: gl.constexpr) -> Ring:
    return new_ring(cells(_LETTERS), _LETTERS, 1, READERS)


@gluon.jit
def first_hand(step: Step, mailbox: Ring) -> Hand:
    return Hand(gl.program_id(0), ptx.uniform(gl.load(step.table + pieces.PIECES)), mailbox)


@gluon.jit
def deal(hand: Hand, step: Step) -> Hand:
    """For the loader. Each piece ends in one draw, so the last draw of a launch is known, and resets the counter."""
    drawn, mailbox = ptx.uniform(gl.atomic_add(step.table + pieces.COUNTER, 1, sem="relaxed")), hand.mailbox
    gl.store(step.table + pieces.COUNTER, 0, drawn == hand.total - 1)
    piece = gl.num_programs(0) + drawn
    await_empty(mailbox)
    write_cell(mailbox.slots, slot_of(mailbox), piece, WARPS=4)
    publish(mailbox)
    return Hand(piece, hand.total, moved(mailbox, 1))


@gluon.jit
def next_hand(hand: Hand) -> Hand:
    await_full(hand.mailbox)
    piece = ptx.uniform(read_cell(hand.mailbox.slots, slot_of(hand.mailbox), 4))
    release(hand.mailbox)
    return Hand(piece, hand.total, moved(hand.mailbox, 1))
