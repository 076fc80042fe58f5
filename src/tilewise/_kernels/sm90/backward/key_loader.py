"""The loading warp of the key sweep, which holds a tile of keys while the queries of several heads stream past."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewise._kernels.gluon import mailbox, ptx
from tilewise._kernels.gluon.descriptors import Port, load_tile, query_origin
from tilewise._kernels.gluon.key_source import KeyPlace, KeyRings, KeySource, both_moved, fill_keys, fill_values
from tilewise._kernels.gluon.mailbox import Work
from tilewise._kernels.gluon.rings import Ring, await_empty, expect, moved, publish, slot_of, write_cell
from tilewise._kernels.gluon.scoring import FUSED_LIMIT
from tilewise._kernels.gluon.staged_bias import fill_bias
from tilewise._kernels.gluon.tickets import next_ticket
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Tile, ticket_count, tile_of
from tilewise._kernels.shared.statistics import INFINITY, Stats, load_stats, row_index
from tilewise._kernels.shared.versions import sync_partition
from tilewise._kernels.shared.walks import Block, cursor_at, upcoming_block
from tilewise._kernels.sm90.backward import addends
from tilewise._kernels.sm90.backward.key_tiles import advance, course_of, list_of

# A log-sum-exp that goes through the product is rounded a few more times than one that is subtracted afterwards.
_ADDEND_LIMIT = gl.constexpr(FUSED_LIMIT.value / 8)


class Stream(NamedTuple):
    """A slot holds a block of dO (in the ring) and of q, and whether it needs care.

    It holds the row statistics twice, negated: as three rows of float32, and as addends. The loading warp arrives
    twice: as it starts the copies, and once it has written the rest. `addends` and `bias` may be None.
    """

    q: Port
    d_out: Port
    ring: Ring
    q_slots: Any
    stat_slots: Any
    addends: Any
    careful: Any
    bias: Any


class Feeds(NamedTuple):
    """`exchange` is None when the query sweep makes dQ, and `relay` unless the weights are relayed."""

    mailbox: Ring
    source: KeySource
    held: KeyRings
    stream: Stream
    exchange: Any
    relay: Any


@gluon.jit
def load_key_tiles(work: Work, feeds: Feeds, stats: Stats, deltas: gl.tensor, rule: Rule, config: gl.constexpr) -> None:
    total, ticket = ticket_count(work.schedule, work.shape, config.keys, BY_KEYS=True), gl.program_id(0)
    letters, held, ring = feeds.mailbox, feeds.held, feeds.stream.ring
    # The compiler would leave this division in the loop, where it costs over 1%.
    unscale = 1.0 / rule.factor
    while ticket < total:
        tile = tile_of(ticket, work.schedule, work.shape, config.keys, BY_KEYS=True)
        letter = mailbox.letter_about(work, tile, list_of(work, tile))
        letters = mailbox.post(letters, work, mailbox.FRESH, ticket, letter)
        course = course_of(work, letter, config)
        head, cursor = course.first_head, cursor_at(course.walk, course.walk.start)
        place = KeyPlace(tile.span, head // work.shape.group)
        for step in range(course.steps):
            block = upcoming_block(cursor)
            following_head, cursor = advance(head, cursor)
            _fill_stream(feeds.stream, moved(ring, step), work.shape, stats, deltas, tile, head, block, unscale, config)
            # In the order in which the last tile lets go of their slots.
            if step == (0 if config.key_slots > 1 else gl.minimum(course.steps - 1, 1)):
                fill_keys(held.k, feeds.source, place, tile.rank, config)
            if step == 0:
                fill_values(held.v, feeds.source, place, tile.rank, config)
            head = following_head
        held, ring = both_moved(held, (course.steps > 0).to(gl.int32)), moved(ring, course.steps)
        ticket = next_ticket(work.counter, ticket, total)
    mailbox.post_done(letters)


@gluon.jit
def _fill_stream(
    stream: Stream,
    ring: Ring,
    shape: Shape,
    stats: Stats,
    deltas: gl.tensor,
    tile: Tile,
    head: gl.tensor,
    block: Block,
    unscale: gl.tensor,
    config: gl.constexpr,
) -> None:
    """Statistics go through registers, not TMA: they need no alignment that way, and absent rows get their +inf."""
    span, first = tile.span, block.number * config.rows
    lane = gl.arange(0, config.rows, gl.BlockedLayout([1], [32], [1], [0]))
    row_stats = load_stats(stats, deltas, row_index(shape, span, head, first) + lane, lane < span.q_length - first)
    ragged_keys = (tile.rank + 1) * config.keys > span.k_length
    unscaled_lse = row_stats[0] * unscale
    moderate = (gl.abs(row_stats[0]) < _ADDEND_LIMIT) & (gl.abs(unscaled_lse) < INFINITY)
    careful = (ptx.uniform(gl.max(gl.where(moderate, 0, 1), 0)) != 0) | ragged_keys | block.masked

    slot = slot_of(ring)
    await_empty(ring)
    # The workers are soon waiting for these, so nothing goes before them.
    full = expect(ring, stream.q.descriptor.block_type.nbytes + stream.d_out.descriptor.block_type.nbytes)
    load_tile(stream.q.descriptor, query_origin(stream.q, span, head), first, full, stream.q_slots.index(slot))
    load_tile(stream.d_out.descriptor, query_origin(stream.d_out, span, head), first, full, ring.slots.index(slot))
    fill_bias(stream.bias, ring, tile.sequence, head, first, tile.rank * config.keys)

    # The workers add them, so they are negated here, once.
    for index in gl.static_range(3):
        stream.stat_slots.index(slot * 3 + index).store(-row_stats[index])
    if stream.addends is not None:
        addends.write(stream.addends, slot, gl.where(careful, 0.0, -unscaled_lse), -row_stats[2])
    write_cell(stream.careful, slot, careful.to(gl.int32))
    fence_async_shared()
    sync_partition()
    publish(ring)
