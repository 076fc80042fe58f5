"""The forward kernel: persistent programs of one loading warp and two or three warpgroups of 64 queries each."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewise._kernels.shared.blocks import Shape
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.shared.schedule import Schedule
from tilewise._kernels.shared.sequences import Pages
from tilewise._kernels.shared.statistics import LOWEST, Stats, row_index, store_stats
from tilewise._kernels.shared.versions import given, reinterpret, sync_partition, tma_store
from tilewise._kernels.shared.views import View
from tilewise._kernels.sm90 import mailbox, ptx, softmax
from tilewise._kernels.sm90.descriptors import Port, origin
from tilewise._kernels.sm90.key_loops import Walk, attend_overlapped, attend_plainly, optimistic_blocks
from tilewise._kernels.sm90.mailbox import Work
from tilewise._kernels.sm90.pipeline import (
    ROWS,
    accumulator_layout,
    acquire,
    as_matrix,
    await_full,
    release,
    slot_of,
    tile_buffers,
    tile_ring,
)
from tilewise._kernels.sm90.products import (
    new_output,
    piece_of,
    scaled_output,
)
from tilewise._kernels.sm90.query_tiles import (
    Feed,
    Feeds,
    load_query_tiles,
    loaded_blocks,
    pass_baton,
    pass_over,
    share_of,
    take_baton,
)
from tilewise._kernels.sm90.scoring import Rows
from tilewise._kernels.sm90.stores import store_rows


class Results(NamedTuple):
    """`port` is None if TMA cannot address the output."""

    port: Any
    staging: Any
    view: View
    stats: Stats


@gluon.jit
def forward_kernel(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    out: gl.base_value,
    slides: gl.tuple,
    out_view: View,
    stats: Stats,
    shape: Shape,
    schedule: Schedule,
    counter: gl.tensor,
    rule: Rule,
    pages: Pages,
    config: gl.constexpr,
) -> None:
    work = Work(shape, schedule, counter, mailbox.new_mailbox(config.groups))
    queries = Feed(Port(q, slides[0]), tile_ring(q, config.groups * config.query_slots, ROWS, config.qk_width, 1))
    keys = Feed(Port(k, slides[1]), tile_ring(k, config.key_slots, config.keys, config.qk_width, config.groups))
    values = Feed(Port(v, slides[2]), tile_ring(v, config.value_slots, config.keys, config.v_width, config.groups))
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    verdicts = gl.allocate_shared_memory(gl.int8, [mailbox.LETTERS * config.groups, ROWS], PLAIN)
    feeds = Feeds(queries, None, keys, values, pages, verdicts)
    if out is None:
        results = Results(None, None, out_view, stats)
    elif config.out_through_queries:
        COUNT: gl.constexpr = queries.ring.slots.shape[0] * config.qk_width // config.v_width
        staging = reinterpret(queries.ring.slots, out.dtype, [COUNT, 1, 1, ROWS, config.v_width], out.layout)
        results = Results(Port(out, slides[3]), staging, out_view, stats)
    else:
        results = Results(Port(out, slides[3]), tile_buffers(out, config.groups, ROWS, config.v_width), out_view, stats)
    fence_async_shared()
    if config.groups == 2:
        gl.warp_specialize(
            [
                (_worker, (work, feeds, results, rule, 0, config)),
                (_worker, (work, feeds, results, rule, 1, config)),
                (load_query_tiles, (work, feeds, config)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_worker, (work, feeds, results, rule, 0, config)),
                (_worker, (work, feeds, results, rule, 1, config)),
                (_worker, (work, feeds, results, rule, 2, config)),
                (load_query_tiles, (work, feeds, config)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _worker(work: Work, feeds: Feeds, results: Results, rule: Rule, GROUP: gl.constexpr, config: gl.constexpr) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(config.v_first))
    queries = feeds.q.ring
    letter, q_turn, turn = gl.to_tensor(0), gl.to_tensor(GROUP), gl.to_tensor(0)
    if GROUP == config.groups - 1:
        pass_baton(GROUP, config)
    request = mailbox.await_request(work, letter)
    while request != mailbox.DONE:
        tile = mailbox.posted_tile(work, letter)
        loaded = loaded_blocks(work, tile, config)
        rows, blocks = share_of(work, tile, loaded, GROUP, config)
        last_turn = turn + loaded.stop - 1
        pass_over(feeds, turn, last_turn + 1 - blocks.stop, GROUP, config)

        out = new_output(config.v_first, config.v_rest)
        row_max, row_sum = gl.full([ROWS], LOWEST, gl.float32, BY_ROW), gl.zeros([ROWS], gl.float32, BY_ROW)
        # ALiBi can make scores climb by more than 88 in a block as a matter of course.
        optimistic = optimistic_blocks(rows, blocks, (request == mailbox.FRESH) & (rule.slopes is None), config)
        if blocks.stop > blocks.start:
            factor = scaled_by(rule.factor, rule.q_scale, tile.sequence, tile.head, rows.first)
            walk = Walk(acquire(queries, q_turn), q_turn, rows, factor, tile.head // work.shape.group, last_turn)
            if config.overlap:
                out, row_max, row_sum = attend_overlapped(walk, blocks, optimistic, out, feeds, rule, GROUP, config)
            else:
                out, row_max, row_sum = attend_plainly(walk, blocks, optimistic, out, feeds, rule, config)
        elif loaded.stop > loaded.start:
            await_full(queries, q_turn)
            if not config.out_through_queries:
                release(queries, q_turn)

        positions = rows.first + gl.arange(0, ROWS, BY_ROW)
        wanted = (positions >= 0) & (positions < tile.span.q_length)
        if request != mailbox.FRESH:
            wanted &= feeds.verdicts.index((request - mailbox.AGAIN) * config.groups + GROUP).load(BY_ROW) != 0
        wrong = wanted & (optimistic[1] > optimistic[0]) & softmax.went_wrong(row_max, row_sum)
        feeds.verdicts.index(slot_of(work.mailbox, letter) * config.groups + GROUP).store(wrong.to(gl.int8))
        release(work.mailbox, letter)

        inverse, row_max, row_sum = softmax.finish_rows(row_max, row_sum, rule, tile.sequence, tile.head)
        by_tma = (request == mailbox.FRESH) & (blocks.stop > blocks.start)
        place = slot_of(queries, q_turn) * (config.qk_width // config.v_width) if config.out_through_queries else GROUP
        _store_output(scaled_output(out, inverse), results, rows, wanted, by_tma, place, config)
        store_stats(results.stats, row_index(work.shape, tile.span, tile.head, positions), wanted, row_max, row_sum)

        if loaded.stop > loaded.start:
            if config.out_through_queries:
                tma.store_wait(0)
                release(queries, q_turn)
            q_turn += config.groups
        turn = last_turn + 1 - loaded.start
        pass_over(feeds, last_turn + 1 - blocks.start, turn, GROUP, config)
        letter += 1
        request = mailbox.await_request(work, letter)
    if GROUP == 0:
        take_baton(GROUP, config)
    tma.store_wait(0)


@gluon.jit
def _store_output(
    out: gl.tuple,
    results: Results,
    rows: Rows,
    wanted: gl.tensor,
    by_tma: gl.tensor,
    place: gl.tensor,
    config: gl.constexpr,
) -> None:
    """A second pass writes only the rows that went wrong, so that no row depends on a key that it cannot see."""
    span, head = rows.tile.span, rows.tile.head
    if not given(results.port):
        _store_directly(out, results, rows, wanted, config)
    elif by_tma:
        staged = results.staging.index(place)
        tma.store_wait(0)
        for index in gl.static_range(len(out)):
            piece_of(as_matrix(staged), index * config.v_first, out[index].shape[1]).store(out[index].to(staged.dtype))
        fence_async_shared()
        first, second, row = origin(results.port, span.q_row, head, span.q_start, span.q_length)
        tma_store(results.port.descriptor, [first, second, row + rows.first, 0], staged)
    elif rows.first >= 0:
        ptx.finish_tma_stores()
        sync_partition()
        _store_directly(out, results, rows, wanted, config)


@gluon.jit
def _store_directly(out: gl.tuple, results: Results, rows: Rows, wanted: gl.tensor, config: gl.constexpr) -> None:
    outer, head, first = rows.tile.span.q_row, rows.tile.head, rows.tile.span.q_start + rows.first
    for index in gl.static_range(len(out)):
        store_rows(results.view, outer, head, first, wanted, out[index], config.v_dim, index * config.v_first, False)
