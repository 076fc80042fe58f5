"""The loading warp of the kernels that hold a tile of queries while keys stream past: forward and dQ.

Tiles are counted back from a sequence's end, so that the ragged one is the cheapest, not the dearest. Keys run from
the last block to the first. Each warpgroup passes over the blocks that only another one sees.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewise._kernels.shared.blocks import Blocks, band_of_keys, block_of, clamp, narrowed, visible_blocks
from tilewise._kernels.shared.schedule import Tile, ticket_count, tile_of
from tilewise._kernels.shared.sequences import Span, page_entry
from tilewise._kernels.shared.versions import given, reinterpret
from tilewise._kernels.sm90 import mailbox, ptx
from tilewise._kernels.sm90.descriptors import Port, origin
from tilewise._kernels.sm90.mailbox import Work
from tilewise._kernels.sm90.pipeline import ROWS, Ring, await_empty, await_full, fill, load_tile, release, slot_of
from tilewise._kernels.sm90.scoring import Rows


class Feed(NamedTuple):
    port: Port
    ring: Ring


class Feeds(NamedTuple):
    """`q` and `d_out` have a slot for each warpgroup. `verdicts` marks the rows that want a second pass."""

    q: Feed
    d_out: Any
    k: Feed
    v: Feed
    pages: Any
    verdicts: Any


@gluon.jit
def _first_row(tile: Tile, config: gl.constexpr) -> gl.tensor:
    """Negative for the first tile of a sequence whose rows do not fill every warpgroup."""
    return (block_of(tile.span.q_length + (ROWS - 1), ROWS) - (tile.rank + 1) * config.groups) * ROWS


@gluon.jit
def loaded_blocks(work: Work, tile: Tile, config: gl.constexpr) -> Blocks:
    band, first_row = band_of_keys(work.shape, tile.span.q_length, tile.span.k_length), _first_row(tile, config)
    return visible_blocks(band, gl.maximum(first_row, 0), first_row + config.groups * ROWS - 1, config.keys)


@gluon.jit
def share_of(work: Work, tile: Tile, loaded: Blocks, GROUP: gl.constexpr, config: gl.constexpr) -> tuple:
    """One warpgroup's rows, and those of the loaded blocks that it sees."""
    band = band_of_keys(work.shape, tile.span.q_length, tile.span.k_length)
    first = _first_row(tile, config) + GROUP * ROWS
    seen = visible_blocks(band, first, first + ROWS - 1, config.keys)
    return Rows(tile, band, first), narrowed(seen, loaded.start, gl.where(first < 0, loaded.start, loaded.stop))


@gluon.jit
def take_baton(GROUP: gl.constexpr, config: gl.constexpr) -> None:
    """With `baton`, warpgroups start each block's products in a fixed order, which keeps them out of step."""
    if config.baton:
        ptx.await_signal(GROUP)


@gluon.jit
def pass_baton(GROUP: gl.constexpr, config: gl.constexpr) -> None:
    if config.baton:
        ptx.signal((GROUP + 1) % config.groups)


@gluon.jit
def pass_over(
    feeds: Feeds, first_turn: gl.tensor, end_turn: gl.tensor, GROUP: gl.constexpr, config: gl.constexpr
) -> None:
    for turn in range(first_turn, end_turn):
        take_baton(GROUP, config)
        pass_baton(GROUP, config)
        await_full(feeds.k.ring, turn)
        release(feeds.k.ring, turn)
        await_full(feeds.v.ring, turn)
        release(feeds.v.ring, turn)


@gluon.jit
def load_query_tiles(work: Work, feeds: Feeds, config: gl.constexpr) -> None:
    SIZE: gl.constexpr = config.groups * ROWS
    total, ticket = ticket_count(work.schedule, work.shape, SIZE, False), gl.program_id(0)
    posted, judged, held_turn, turn = 0, 0, 0, 0
    while (ticket < total) | (judged < posted):
        chosen, request = ticket, mailbox.FRESH
        if feeds.verdicts is None:
            judged += 1
        elif (posted - judged == mailbox.LETTERS) | (ticket >= total):
            if _wants_second_pass(work, feeds, judged, config):
                chosen, request = mailbox.posted_ticket(work, judged), mailbox.AGAIN + judged % mailbox.LETTERS
            judged += 1
        if chosen < total:
            tile = tile_of(chosen, work.schedule, work.shape, SIZE, False)
            mailbox.post(work, posted, request, chosen, tile)
            posted += 1
            blocks = loaded_blocks(work, tile, config)
            count = blocks.stop - blocks.start
            if count > 0:
                _load_tile(work, feeds, tile, blocks, held_turn, turn, config)
                held_turn += config.groups
            if request == mailbox.FRESH:
                ticket = mailbox.next_ticket(work, ticket, total)
            if config.overlap and count > 0:
                _fill_keys(feeds.v, turn + count - 1, work, feeds, tile, blocks.start, config)
            turn += count
    mailbox.post_done(work, posted)


@gluon.jit
def _wants_second_pass(work: Work, feeds: Feeds, letter: gl.tensor, config: gl.constexpr) -> gl.tensor:
    await_empty(work.mailbox, letter + mailbox.LETTERS)
    LAYOUT: gl.constexpr = gl.BlockedLayout([2], [32], [1], [0])
    marks = gl.zeros([ROWS], gl.int32, LAYOUT)
    for group in gl.static_range(config.groups):
        marks |= feeds.verdicts.index(letter % mailbox.LETTERS * config.groups + group).load(LAYOUT).to(gl.int32)
    return ptx.uniform(gl.max(marks, 0)) != 0


@gluon.jit
def _load_tile(
    work: Work, feeds: Feeds, tile: Tile, blocks: Blocks, held_turn: gl.tensor, turn: gl.tensor, config: gl.constexpr
) -> None:
    """In the order of use. With `overlap`, values follow a block behind, and the caller loads their last block."""
    last = blocks.stop - 1
    for step in range(blocks.stop - blocks.start):
        _fill_keys(feeds.k, turn + step, work, feeds, tile, last - step, config)
        if step == 0:
            for group in gl.static_range(config.groups):
                first = gl.maximum(_first_row(tile, config) + group * ROWS, 0)
                _fill_queries(feeds.q, held_turn + group, tile, first)
                if given(feeds.d_out):
                    _fill_queries(feeds.d_out, held_turn + group, tile, first)
        behind = step - 1 if config.overlap else step
        if behind >= 0:
            _fill_keys(feeds.v, turn + behind, work, feeds, tile, last - behind, config)


@gluon.jit
def _fill_queries(feed: Feed, turn: gl.tensor, tile: Tile, first: gl.tensor) -> None:
    corner = origin(feed.port, tile.span.q_row, tile.head, tile.span.q_start, tile.span.q_length)
    fill(feed.ring, turn, feed.port.descriptor, corner, first)


@gluon.jit
def _fill_keys(
    feed: Feed, turn: gl.tensor, work: Work, feeds: Feeds, tile: Tile, block: gl.tensor, config: gl.constexpr
) -> None:
    span, kv_head = tile.span, tile.head // work.shape.group
    if feeds.pages is None:
        corner = origin(feed.port, span.kv_row, kv_head, span.k_start, span.k_length)
        fill(feed.ring, turn, feed.port.descriptor, corner, block * config.keys)
    else:
        _fill_from_pages(feed, turn, feeds, span, kv_head, block * config.keys, config)


@gluon.jit
def _fill_from_pages(
    feed: Feed,
    turn: gl.tensor,
    feeds: Feeds,
    span: Span,
    kv_head: gl.tensor,
    first_key: gl.tensor,
    config: gl.constexpr,
) -> None:
    """A block in pieces that each lie in one page. A swizzled tile lies in memory as strips of columns."""
    descriptor, ring = feed.port.descriptor, feed.ring
    HEIGHT: gl.constexpr = descriptor.block_shape[2]
    STRIP: gl.constexpr = descriptor.block_shape[3]
    PIECES: gl.constexpr = config.keys // HEIGHT
    STRIPS: gl.constexpr = ring.slots.shape[4] // STRIP
    SHAPE: gl.constexpr = [ring.slots.shape[0] * STRIPS * PIECES, 1, 1, HEIGHT, STRIP]
    pieces = reinterpret(ring.slots, descriptor.dtype, SHAPE, descriptor.layout)
    entries: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        key = first_key + piece * HEIGHT
        entries += (page_entry(feeds.pages, span.kv_row, key, key < span.k_length, config.page_size),)
    slot = slot_of(ring, turn)
    await_empty(ring, turn)
    mbarrier.expect(ring.full.index(slot), descriptor.block_type.nbytes * STRIPS * PIECES)
    for piece in gl.static_range(PIECES):
        key, page = first_key + piece * HEIGHT, clamp(entries[piece], 0, feeds.pages.total - 1)
        used = clamp(span.k_length - key, 0, HEIGHT)
        # An empty piece is the one after its page's first row, so that even its nearest row lies in the cache.
        corner = origin(feed.port, page, kv_head, gl.where(used > 0, key % config.page_size, 1), used)
        for strip in gl.static_range(STRIPS):
            target = pieces.index((slot * STRIPS + strip) * PIECES + piece)
            load_tile(descriptor, corner, 0, ring.full.index(slot), target, strip * STRIP)
