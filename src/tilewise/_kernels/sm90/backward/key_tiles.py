"""A tile of keys, as the key sweep steps through it: the same blocks of queries for each of several heads."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon.mailbox import Letter, Work
from tilewise._kernels.shared.band import band_of_queries
from tilewise._kernels.shared.schedule import Tile
from tilewise._kernels.shared.walks import Cursor, Walk, band_walk, block_count, cursor_at, list_number, list_walk


class Course(NamedTuple):
    walk: Walk
    first_head: Any
    last_head: Any
    steps: Any


@gluon.jit
def list_of(work: Work, tile: Tile) -> gl.tensor:
    """Heads with lists of their own have tiles of their own."""
    number = tile.rank * 0
    if work.lists is not None:
        number = list_number(work.lists, tile.sequence, tile.head, tile.rank)
    return number


@gluon.jit
def course_of(work: Work, letter: Letter, config: gl.constexpr) -> Course:
    tile, first_key = letter.tile, letter.tile.rank * config.keys
    if work.lists is None:
        last_key = gl.minimum(first_key + config.keys, tile.span.k_length) - 1
        walk = band_walk(band_of_queries(work.shape, tile.span), first_key, last_key, config.rows)
    else:
        walk = list_walk(work.lists, list_of(work, tile), letter.counts)
    heads = work.shape.heads // work.schedule.heads
    return Course(walk, tile.head * heads, (tile.head + 1) * heads - 1, block_count(walk) * heads)


@gluon.jit
def advance(head: gl.tensor, cursor: Cursor) -> tuple:
    """The next block, and after the last, the next head's first."""
    wraps = cursor.place + 1 == cursor.walk.stop
    return gl.where(wraps, head + 1, head), cursor_at(cursor.walk, gl.where(wraps, cursor.walk.start, cursor.place + 1))
