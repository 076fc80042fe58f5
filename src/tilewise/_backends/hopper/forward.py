"""The forward kernel: persistent programs of one loading warp and two or three warpgroups of 64 queries each."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from tilewise._backends.common.blocks import Blocks, Shape, clamp
from tilewise._backends.common.rule import Rule, in_base_2, scaled_by
from tilewise._backends.common.schedule import Schedule
from tilewise._backends.common.sequences import Pages
from tilewise._backends.common.statistics import LOWEST, Stats, close_rows, row_index, store_stats
from tilewise._backends.common.versions import given, reinterpret, sync_partition, tma_store
from tilewise._backends.common.views import View
from tilewise._backends.hopper import mailbox, ptx, softmax
from tilewise._backends.hopper.descriptors import Port, origin
from tilewise._backends.hopper.mailbox import Work
from tilewise._backends.hopper.pipeline import (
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
from tilewise._backends.hopper.products import (
    finish_output,
    new_output,
    piece_of,
    scaled_output,
    start_output,
    start_scores,
)
from tilewise._backends.hopper.query_tiles import (
    Feed,
    Feeds,
    load_query_tiles,
    loaded_blocks,
    pass_baton,
    pass_over,
    share_of,
    take_baton,
)
from tilewise._backends.hopper.scoring import Rows, capped, edge_scores
from tilewise._backends.hopper.softmax import Softmax
from tilewise._backends.hopper.stores import store_rows


class Results(NamedTuple):
    """`port` is None if TMA cannot address the output."""

    port: Any
    staging: Any
    view: View
    stats: Stats


class Walk(NamedTuple):
    """One warpgroup's way through a tile. Block b arrives in turn `last_turn` - b."""

    q: Any
    rows: Rows
    factor: Any
    kv_head: Any
    last_turn: Any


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
    queries, values = feeds.q.ring, feeds.v.ring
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
        optimistic = _optimistic_blocks(rows, blocks, request, rule, config)
        if blocks.stop > blocks.start:
            factor = scaled_by(rule.factor, rule.q_scale, tile.sequence, tile.head, rows.first)
            walk = Walk(acquire(queries, q_turn), rows, factor, tile.head // work.shape.group, last_turn)
            state, out = _attend(walk, blocks, optimistic, out, feeds, rule, GROUP, config)
            if not config.out_through_queries:
                release(queries, q_turn)
            weights = ptx.as_operand(state.weights, out[0], values.slots.dtype)
            pending = start_output(weights, acquire(values, last_turn - blocks.start), out)
            row_max = gl.convert_layout(state.row_max, BY_ROW, assert_trivial=True)
            row_sum = gl.convert_layout(softmax.row_sums(state), BY_ROW, assert_trivial=True)
            out = finish_output(pending)
            release(values, last_turn - blocks.start)
        elif loaded.stop > loaded.start:
            await_full(queries, q_turn)
            if not config.out_through_queries:
                release(queries, q_turn)

        positions = rows.first + gl.arange(0, ROWS, BY_ROW)
        wanted = (positions >= 0) & (positions < tile.span.q_length)
        if request != mailbox.FRESH:
            wanted &= feeds.verdicts.index((request - mailbox.AGAIN) * config.groups + GROUP).load(BY_ROW) != 0
        wrong = wanted & (optimistic[1] > optimistic[0]) & softmax.went_wrong(row_max, row_sum)
        feeds.verdicts.index(letter % mailbox.LETTERS * config.groups + GROUP).store(wrong.to(gl.int8))
        release(work.mailbox, letter)

        sink = None if rule.sinks is None else in_base_2(rule.sinks, tile.sequence, tile.head)
        inverse, row_max, row_sum = close_rows(row_max, row_sum, sink)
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
def _optimistic_blocks(rows: Rows, blocks: Blocks, request: gl.tensor, rule: Rule, config: gl.constexpr) -> tuple:
    """The blocks that need no mask, and that come after every row has met its first key, and so has a maximum."""
    first_met = (clamp(rows.first + rows.band.upper + 1, 1, rows.band.columns) - 1) // config.keys
    start, stop = blocks.whole_start, gl.minimum(gl.minimum(blocks.whole_stop, first_met), blocks.stop - 1)
    # ALiBi can make scores climb by more than 88 in a block as a matter of course.
    usable = (stop > start) & (request == mailbox.FRESH) & (rule.slopes is None)
    return gl.where(usable, start, blocks.start), gl.where(usable, stop, blocks.start)


@gluon.jit
def _attend(
    walk: Walk,
    blocks: Blocks,
    optimistic: gl.tuple,
    out: gl.tuple,
    feeds: Feeds,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    """Every block but the last one's product with V."""
    block = blocks.stop - 1
    keys, band = acquire(feeds.k.ring, walk.last_turn - block), walk.rows.band
    seen = gl.minimum(walk.rows.first + ROWS + band.upper, band.columns) - block * config.keys
    if config.halves and seen <= config.keys // 2:
        half = _first_step(walk, block, keys.slice(0, config.keys // 2), feeds, rule, GROUP, config)
        state = softmax.padded_with_zeros(half)
    else:
        state = _first_step(walk, block, keys, feeds, rule, GROUP, config)
    for step in range(block - optimistic[1]):
        state, out = _step(walk, block - 1 - step, state, out, feeds, rule, True, GROUP, config)
    if rule.slopes is None:
        for step in range(optimistic[1] - optimistic[0]):
            state, out = _step(walk, optimistic[1] - 1 - step, state, out, feeds, rule, False, GROUP, config)
        if config.windowed:
            for step in range(optimistic[0] - blocks.start):
                state, out = _step(walk, optimistic[0] - 1 - step, state, out, feeds, rule, True, GROUP, config)
    return state, out


@gluon.jit
def _first_step(
    walk: Walk,
    block: gl.tensor,
    keys: gl.shared_memory_descriptor,
    feeds: Feeds,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> Softmax:
    take_baton(GROUP, config)
    pending = start_scores(walk.q, keys, config.qk_first, config.qk_rest)
    pass_baton(GROUP, config)
    factor = scaled_by(walk.factor, rule.k_scale, walk.rows.tile.sequence, walk.kv_head, block * config.keys)
    products, factor, _ = capped(warpgroup_mma_wait(0, deps=[pending]), factor, rule)
    release(feeds.k.ring, walk.last_turn - block)
    return softmax.first_step(
        edge_scores(products * factor, rule, walk.rows, block * config.keys, False, config.windowed)
    )


@gluon.jit
def _step(
    walk: Walk,
    block: gl.tensor,
    before: Softmax,
    out: gl.tuple,
    feeds: Feeds,
    rule: Rule,
    CAREFUL: gl.constexpr,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    """This block's scores, and the output of the one before. With `overlap`, the latter runs behind this softmax."""
    keys, values, turn = feeds.k.ring, feeds.v.ring, walk.last_turn - block
    factor = scaled_by(walk.factor, rule.k_scale, walk.rows.tile.sequence, walk.kv_head, block * config.keys)
    weights = ptx.as_operand(before.weights, out[0], values.slots.dtype)
    key_tile = acquire(keys, turn)
    take_baton(GROUP, config)
    pending_products = start_scores(walk.q, key_tile, config.qk_first, config.qk_rest)
    pending_out = start_output(weights, acquire(values, turn - 1), out)
    pass_baton(GROUP, config)
    if config.overlap:
        products = warpgroup_mma_wait(len(out), deps=[pending_products])
        release(keys, turn)
    else:
        out, products = finish_output(pending_out), warpgroup_mma_wait(0, deps=[pending_products])
        release(keys, turn)
        release(values, turn - 1)

    products, factor, _ = capped(products, factor, rule)
    if CAREFUL:
        scores = edge_scores(products * factor, rule, walk.rows, block * config.keys, False, config.windowed)
        state, correction, moved = softmax.careful_step(scores, before)
    else:
        state, correction, moved = softmax.optimistic_step(products, factor, before)

    if config.overlap:
        # ptxas hoists the wait for the output above the softmax unless a branch stands between them. An optimistic
        # step ends in one. Otherwise the test of a barrier that has already passed is the cheapest.
        if CAREFUL:
            state = Softmax(ptx.pin(state.weights), state.row_max, state.lane_sums)
            await_full(values, turn - 1)
        out = finish_output(pending_out)
        release(values, turn - 1)
    if moved:
        out = scaled_output(out, correction)
    return state, out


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
        outer, row = origin(results.port, span.q_row, span.q_start, span.q_length)
        tma_store(results.port.descriptor, [outer, head, row + rows.first, 0], staged)
    elif rows.first >= 0:
        ptx.finish_tma_stores()
        sync_partition()
        _store_directly(out, results, rows, wanted, config)


@gluon.jit
def _store_directly(out: gl.tuple, results: Results, rows: Rows, wanted: gl.tensor, config: gl.constexpr) -> None:
    outer, head, first = rows.tile.span.q_row, rows.tile.head, rows.tile.span.q_start + rows.first
    for index in gl.static_range(len(out)):
        store_rows(results.view, outer, head, first, wanted, out[index], config.v_dim, index * config.v_first, False)
