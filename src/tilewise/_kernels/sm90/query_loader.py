"""The loading warp of the kernels that hold a tile of queries: it draws tiles, posts them, and starts their copies."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import mailbox, ptx
from tilewise._kernels.gluon.descriptors import Port, query_origin
from tilewise._kernels.gluon.key_source import KeyPlace, KeyRings, KeySource, both_moved, fill_keys, fill_values
from tilewise._kernels.gluon.mailbox import Work
from tilewise._kernels.gluon.rings import Ring, alongside, await_empty, fill, moved, slot_of
from tilewise._kernels.gluon.staged_bias import fill_bias
from tilewise._kernels.gluon.tickets import next_ticket
from tilewise._kernels.shared.schedule import Tile, ticket_count, tile_of
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.walks import Walk, block_at, block_count, cursor_at, step_down
from tilewise._kernels.sm90.products import ROWS
from tilewise._kernels.sm90.query_tiles import first_row_of, list_of, loaded_walk


class Feed(NamedTuple):
    port: Port
    ring: Ring


class Feeds(NamedTuple):
    """`q` and `d_out` have a slot for each warpgroup. `verdicts` marks the rows that want a second pass."""

    mailbox: Ring
    q: Feed
    d_out: Any
    source: KeySource
    rings: KeyRings
    bias: Any
    verdicts: Any


@gluon.jit
def load_query_tiles(work: Work, feeds: Feeds, config: gl.constexpr) -> None:
    total, ticket = ticket_count(work.schedule, work.shape, config.tile_rows, BY_KEYS=False), gl.program_id(0)
    letters, unjudged, queries, rings = feeds.mailbox, feeds.mailbox, feeds.q.ring, feeds.rings
    while (ticket < total) | (unjudged.turn < letters.turn):
        chosen, request = ticket, mailbox.FRESH
        if feeds.verdicts is None:
            unjudged = moved(unjudged, 1)
        elif (letters.turn - unjudged.turn == mailbox.LETTERS) | (ticket >= total):
            if _wants_second_pass(unjudged, feeds.verdicts, config):
                chosen, request = mailbox.posted_ticket(unjudged), mailbox.AGAIN + slot_of(unjudged)
            unjudged = moved(unjudged, 1)
        if chosen < total:
            tile = tile_of(chosen, work.schedule, work.shape, config.tile_rows, BY_KEYS=False)
            letter = mailbox.letter_about(work, tile, list_of(work, tile, config))
            letters = mailbox.post(letters, work, request, chosen, letter)
            walk, place = loaded_walk(work, letter, config), KeyPlace(tile.span, tile.head // work.shape.group)
            if block_count(walk) > 0:
                _load_tile(work, feeds, tile, place, walk, queries, rings, config)
                queries = moved(queries, config.groups)
            rings = both_moved(rings, block_count(walk))
            if request == mailbox.FRESH:
                ticket = next_ticket(work.counter, ticket, total)
            if config.overlap and block_count(walk) > 0:
                fill_values(moved(rings.v, -1), feeds.source, place, block_at(walk, walk.start), config)
    mailbox.post_done(letters)


@gluon.jit
def _wants_second_pass(letter: Ring, verdicts: gl.shared_memory_descriptor, config: gl.constexpr) -> gl.tensor:
    """Waits until every warpgroup has let go of the letter, and so has given its verdict."""
    await_empty(moved(letter, mailbox.LETTERS))
    LAYOUT: gl.constexpr = gl.BlockedLayout([2], [32], [1], [0])
    marks = gl.zeros([ROWS], gl.int32, LAYOUT)
    for group in gl.static_range(config.groups):
        marks |= verdicts.index(slot_of(letter) * config.groups + group).load(LAYOUT).to(gl.int32)
    return ptx.uniform(gl.max(marks, 0)) != 0


@gluon.jit
def _load_tile(
    work: Work,
    feeds: Feeds,
    tile: Tile,
    place: KeyPlace,
    walk: Walk,
    queries: Ring,
    rings: KeyRings,
    config: gl.constexpr,
) -> None:
    """In the order of use. With `overlap`, values follow a block behind, and the caller loads their last block."""
    cursor = cursor_at(walk, walk.stop - 1)
    first_row, earlier = first_row_of(work, tile, config), cursor.upcoming
    for step in range(block_count(walk)):
        cursor, block = step_down(cursor)
        fill_keys(rings.k, feeds.source, place, block.number, config)
        fill_bias(feeds.bias, rings.k, tile.sequence, tile.head, first_row, block.number * config.keys)
        if step == 0:
            _fill_queries(feeds, tile, first_row, queries, config)
        if not config.overlap:
            fill_values(rings.v, feeds.source, place, block.number, config)
        elif step > 0:
            fill_values(moved(rings.v, -1), feeds.source, place, earlier, config)
        rings, earlier = both_moved(rings, 1), block.number


@gluon.jit
def _fill_queries(feeds: Feeds, tile: Tile, first_row: gl.tensor, queries: Ring, config: gl.constexpr) -> None:
    for group in gl.static_range(config.groups):
        ring, first = moved(queries, group), gl.maximum(first_row + group * ROWS, 0)
        _fill_rows(feeds.q, ring, tile, first)
        if given(feeds.d_out):
            _fill_rows(feeds.d_out, ring, tile, first)


@gluon.jit
def _fill_rows(feed: Feed, leader: Ring, tile: Tile, first: gl.tensor) -> None:
    fill(alongside(feed.ring, leader), feed.port.descriptor, query_origin(feed.port, tile.span, tile.head), first)
