"""The loading warp of the key sweep, which holds a tile of keys while the queries of several heads stream past."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from tilewise._kernels.shared.blocks import Band, Blocks, band_of_queries, visible_blocks
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Tile, ticket_count, tile_of
from tilewise._kernels.shared.statistics import INFINITY, Stats, load_stats, row_index
from tilewise._kernels.shared.versions import sync_partition
from tilewise._kernels.sm90 import addends, mailbox, ptx
from tilewise._kernels.sm90.descriptors import Port, origin
from tilewise._kernels.sm90.mailbox import Work
from tilewise._kernels.sm90.pipeline import Ring, await_empty, fill, load_tile, publish, slot_of, write_cell
from tilewise._kernels.sm90.query_tiles import Feed
from tilewise._kernels.sm90.scoring import FUSED_LIMIT

# A log-sum-exp that goes through the product is rounded a few more times than one that is subtracted afterwards.
_ADDEND_LIMIT = gl.constexpr(FUSED_LIMIT.value / 8)


class Stream(NamedTuple):
    """A slot holds a block of dO (in the ring) and of q, and whether it needs care.

    It holds the row statistics twice, negated: as three rows of float32, and as addends. The loading warp arrives
    twice: as it starts the copies, and once it has written the rest.
    """

    q: Port
    d_out: Port
    ring: Ring
    q_slots: Any
    stat_slots: Any
    addends: Any
    careful: Any


class Course(NamedTuple):
    """The steps of a tile: the same blocks of queries for each head from the first to the last."""

    band: Band
    blocks: Blocks
    first_head: Any
    last_head: Any
    steps: Any


@gluon.jit
def course_of(work: Work, tile: Tile, config: gl.constexpr) -> Course:
    span, first_key = tile.span, tile.rank * config.keys
    band = band_of_queries(work.shape, span.q_length, span.k_length)
    blocks = visible_blocks(band, first_key, gl.minimum(first_key + config.keys, span.k_length) - 1, config.rows)
    heads = work.shape.heads // work.schedule.heads
    return Course(band, blocks, tile.head * heads, (tile.head + 1) * heads - 1, (blocks.stop - blocks.start) * heads)


@gluon.jit
def advance(course: Course, head: gl.tensor, block: gl.tensor) -> tuple:
    wraps = block + 1 == course.blocks.stop
    return gl.where(wraps, head + 1, head), gl.where(wraps, course.blocks.start, block + 1)


@gluon.jit
def load_key_tiles(
    work: Work,
    keys: Feed,
    values: Feed,
    stream: Stream,
    stats: Stats,
    deltas: gl.tensor,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    total, ticket = ticket_count(work.schedule, work.shape, config.keys, True), gl.program_id(0)
    letter, held_turn, turn = 0, 0, 0
    while ticket < total:
        tile = tile_of(ticket, work.schedule, work.shape, config.keys, True)
        mailbox.post(work, letter, mailbox.FRESH, ticket, tile)
        course = course_of(work, tile, config)
        head, block = course.first_head, course.blocks.start
        kv_head = head // work.shape.group
        for step in range(course.steps):
            _fill_stream(work, stream, turn + step, stats, deltas, tile, course.blocks, head, block, rule, config)
            # In the order in which the last tile lets go of their slots.
            if step == (0 if config.key_slots > 1 else gl.minimum(course.steps - 1, 1)):
                _fill_held(keys, held_turn, tile, kv_head, config)
            if step == 0:
                _fill_held(values, held_turn, tile, kv_head, config)
            head, block = advance(course, head, block)
        held_turn += (course.steps > 0).to(gl.int32)
        turn += course.steps
        letter += 1
        ticket = mailbox.next_ticket(work, ticket, total)
    mailbox.post_done(work, letter)


@gluon.jit
def _fill_held(feed: Feed, turn: gl.tensor, tile: Tile, kv_head: gl.tensor, config: gl.constexpr) -> None:
    corner = origin(feed.port, tile.span.kv_row, kv_head, tile.span.k_start, tile.span.k_length)
    fill(feed.ring, turn, feed.port.descriptor, corner, tile.rank * config.keys)


@gluon.jit
def _fill_stream(
    work: Work,
    stream: Stream,
    turn: gl.tensor,
    stats: Stats,
    deltas: gl.tensor,
    tile: Tile,
    blocks: Blocks,
    head: gl.tensor,
    block: gl.tensor,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    """Statistics go through registers, not TMA: they need no alignment that way, and absent rows get their +inf."""
    span, first = tile.span, block * config.rows
    lane = gl.arange(0, config.rows, gl.BlockedLayout([1], [32], [1], [0]))
    row_stats = load_stats(stats, deltas, row_index(work.shape, span, head, first) + lane, lane < span.q_length - first)
    ragged_keys = (tile.rank + 1) * config.keys > span.k_length
    unscaled_lse = row_stats[0] * (1.0 / rule.factor)
    moderate = (gl.abs(row_stats[0]) < _ADDEND_LIMIT) & (gl.abs(unscaled_lse) < INFINITY)
    careful = ptx.uniform(gl.max(gl.where(moderate, 0, 1), 0)) != 0
    careful |= ragged_keys | (block < blocks.whole_start) | (block >= blocks.whole_stop)

    slot = slot_of(stream.ring, turn)
    full = stream.ring.full.index(slot)
    await_empty(stream.ring, turn)
    # The workers are soon waiting for these, so nothing goes before them.
    mbarrier.expect(full, stream.q.descriptor.block_type.nbytes + stream.d_out.descriptor.block_type.nbytes)
    corner = origin(stream.q, span.q_row, head, span.q_start, span.q_length)
    load_tile(stream.q.descriptor, corner, first, full, stream.q_slots.index(slot))
    corner = origin(stream.d_out, span.q_row, head, span.q_start, span.q_length)
    load_tile(stream.d_out.descriptor, corner, first, full, stream.ring.slots.index(slot))

    # The workers add them, so they are negated here, once.
    for index in gl.static_range(3):
        stream.stat_slots.index(slot * 3 + index).store(-row_stats[index])
    addends.write(stream.addends, slot, gl.where(careful, 0.0, -unscaled_lse), -row_stats[2])
    write_cell(stream.careful, slot, careful.to(gl.int32))
    fence_async_shared()
    sync_partition()
    publish(stream.ring, turn)
