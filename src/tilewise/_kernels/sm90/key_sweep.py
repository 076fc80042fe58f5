"""The main backward kernel: dK and dV of a tile of keys stay in registers while queries stream past.

Scores are computed transposed, keys by queries, so that the weights and dS feed dV and dK straight from registers.
Up to head dim 128 two warpgroups take 64 keys each. At 256 one accumulator fills a warpgroup's registers, so both take
the same 64 keys: one makes dV, and the other dK.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.shared.blocks import Shape
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, Tile
from tilewise._kernels.shared.statistics import Stats
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import View
from tilewise._kernels.sm90 import addends, dq_exchange, mailbox, ptx
from tilewise._kernels.sm90.descriptors import Port
from tilewise._kernels.sm90.key_tiles import Course, Stream, advance, course_of, load_key_tiles
from tilewise._kernels.sm90.mailbox import Work
from tilewise._kernels.sm90.pipeline import (
    ROWS,
    Ring,
    accumulator_layout,
    acquire,
    as_matrix,
    await_full,
    barriers,
    cells,
    held,
    publish,
    read_cell,
    release,
    release_if,
    slot_of,
    tile_buffers,
    tile_ring,
)
from tilewise._kernels.sm90.products import start_scores
from tilewise._kernels.sm90.query_tiles import Feed
from tilewise._kernels.sm90.scoring import Rows, capped, edge_scores, row_numbers, where_kept
from tilewise._kernels.sm90.stores import store_rows

_STREAM_SLOTS = gl.constexpr(2)


class Shared(NamedTuple):
    """`exchange` is None when the query sweep makes dQ."""

    k: Feed
    v: Feed
    stream: Stream
    exchange: Any


class Step(NamedTuple):
    turn: Any
    held_turn: Any
    head: Any
    block: Any


@gluon.jit
def key_sweep_kernel(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
    dq_sum: gl.base_value,
    slides: gl.tuple,
    stats: Stats,
    deltas: gl.tensor,
    dk: View,
    dv: View,
    shape: Shape,
    schedule: Schedule,
    counter: gl.tensor,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    work = Work(shape, schedule, counter, mailbox.new_mailbox(2))
    keys = Feed(Port(k, slides[1]), tile_ring(k, config.key_slots, config.keys, config.qk_width, 2))
    values = Feed(Port(v, slides[2]), tile_ring(v, 1, config.keys, config.v_width, 2))
    d_out_slots = tile_buffers(d_out, _STREAM_SLOTS, config.rows, config.v_width)
    stream = Stream(
        Port(q, slides[0]),
        Port(d_out, slides[3]),
        Ring(d_out_slots, barriers(_STREAM_SLOTS, 2), barriers(_STREAM_SLOTS, 2)),
        tile_buffers(q, _STREAM_SLOTS, config.rows, config.qk_width),
        gl.allocate_shared_memory(gl.float32, [3 * _STREAM_SLOTS, config.rows], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        addends.allocate(_STREAM_SLOTS, config.rows),
        cells(_STREAM_SLOTS),
    )
    exchange = None
    if dq_sum is not None:
        staging = tile_buffers(dq_sum, 2, dq_exchange.HALF_SIDE, dq_exchange.HALF_SIDE)
        exchange = dq_exchange.Exchange(dq_exchange.new_ring(q.dtype, config), staging, Port(dq_sum, slides[4]))
    shared = Shared(keys, values, stream, exchange)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_worker, (work, shared, dk, dv, rule, 0, config)),
            (_worker, (work, shared, dk, dv, rule, 1, config)),
            (load_key_tiles, (work, keys, values, stream, stats, deltas, rule, config)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.constexpr_function
def _makes_dk(half: int, keys: int) -> bool:
    return keys > 64 or half == 1


@gluon.constexpr_function
def _makes_dv(half: int, keys: int) -> bool:
    return keys > 64 or half == 0


@gluon.jit
def _worker(
    work: Work, shared: Shared, dk_view: View, dv_view: View, rule: Rule, HALF: gl.constexpr, config: gl.constexpr
) -> None:
    letter, held_turn, turn = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while mailbox.await_request(work, letter) != mailbox.DONE:
        tile = mailbox.posted_tile(work, letter)
        release(work.mailbox, letter)
        course = course_of(work, tile, config)
        dk = gl.zeros([ROWS, config.qk_width], gl.float32, accumulator_layout(config.qk_width))
        dv = gl.zeros([ROWS, config.v_width], gl.float32, accumulator_layout(config.v_width))
        if course.steps > 0:
            first = Step(turn, held_turn, course.first_head, course.blocks.start)
            dk, dv = _sweep(dk, dv, first, tile, course, shared, rule, HALF, config)
        last = Step(turn + course.steps - 1, held_turn, course.last_head, course.blocks.stop - 1)
        # The last dQ needs both warpgroups. Storing first fills the wait, if the next keys have a slot of their own.
        if config.key_slots == 1:
            _end_sweep(last, tile, course, shared, HALF)

        span, first_key = tile.span, tile.rank * config.keys + HALF * ROWS % config.keys
        wanted, first_key = first_key + row_numbers(dk) < span.k_length, span.k_start + first_key
        if _makes_dv(HALF, config.keys):
            store_rows(dv_view, span.kv_row, tile.head, first_key, wanted, dv, config.v_dim)
        if _makes_dk(HALF, config.keys):
            store_rows(dk_view, span.kv_row, tile.head, first_key, wanted, dk * rule.scale, config.qk_dim)
        if config.key_slots > 1:
            _end_sweep(last, tile, course, shared, HALF)
        held_turn += (course.steps > 0).to(gl.int32)
        turn += course.steps
        letter += 1
    tma.store_wait(0)


@gluon.jit
def _sweep(
    dk: gl.tensor,
    dv: gl.tensor,
    step: Step,
    tile: Tile,
    course: Course,
    shared: Shared,
    rule: Rule,
    HALF: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    await_full(shared.k.ring, step.held_turn)
    await_full(shared.v.ring, step.held_turn)
    last_turn = step.turn + course.steps - 1
    if not given(shared.exchange):
        for _ in range(course.steps):
            dk, dv = _step(dk, dv, step, None, last_turn, tile, course, shared, rule, HALF, config)
            step = _after(step, course)
    else:
        # dQ runs a step behind, so that neither warpgroup waits for the other's dS.
        dk, dv = _step(dk, dv, step, None, last_turn, tile, course, shared, rule, HALF, config)
        for _ in range(course.steps - 1):
            behind, step = step, _after(step, course)
            dk, dv = _step(dk, dv, step, behind, last_turn, tile, course, shared, rule, HALF, config)
    return dk, dv


@gluon.jit
def _end_sweep(last: Step, tile: Tile, course: Course, shared: Shared, HALF: gl.constexpr) -> None:
    """The last step's dQ, and the keys' release."""
    if course.steps > 0:
        if given(shared.exchange):
            pending_dq = dq_exchange.start(shared.exchange, last.turn, _held(shared.k, last), HALF)
            dq = warpgroup_mma_wait(0, deps=[pending_dq])
        release(shared.k.ring, last.held_turn)
        if given(shared.exchange):
            dq_exchange.stage(shared.exchange, dq, HALF)
            fence_async_shared()
            dq_exchange.add_staged(shared.exchange, tile.span, last.head, last.block, HALF)


@gluon.jit
def _after(step: Step, course: Course) -> Step:
    head, block = advance(course, step.head, step.block)
    return Step(step.turn + 1, step.held_turn, head, block)


@gluon.jit
def _held(feed: Feed, step: Step) -> gl.shared_memory_descriptor:
    return held(feed.ring, step.held_turn, ptx.pin_index(step.turn))


@gluon.jit
def _mine(feed: Feed, step: Step, HALF: gl.constexpr, config: gl.constexpr) -> gl.shared_memory_descriptor:
    return _held(feed, step).slice(HALF * ROWS % config.keys, ROWS)


@gluon.jit
def _weights(
    products: gl.tensor, careful: gl.tensor, rows: Rows, step: Step, stream: Stream, rule: Rule, config: gl.constexpr
) -> tuple:
    BY_COLUMN: gl.constexpr = gl.SliceLayout(0, products.type.layout)
    first_stat = slot_of(stream.ring, step.turn) * 3
    products, factor, cap_slope = capped(products, rule.factor, rule)
    if rule.slopes is not None or careful:
        scores = edge_scores(products * factor, rule, rows, step.block * config.rows, True, config.windowed)
        scores += stream.stat_slots.index(first_stat).load(BY_COLUMN)[None, :]
        weights = gl.exp2(ptx.pin(scores) + stream.stat_slots.index(first_stat + 1).load(BY_COLUMN)[None, :])
    elif rule.cap is None:
        # The addends have taken the log-sum-exp off.
        weights = gl.exp2(products * factor)
    else:
        weights = gl.exp2(gl.fma(products, factor, stream.stat_slots.index(first_stat).load(BY_COLUMN)[None, :]))
    return weights, cap_slope


@gluon.jit
def _step(
    dk: gl.tensor,
    dv: gl.tensor,
    step: Step,
    behind: Step,
    last_turn: gl.tensor,
    tile: Tile,
    course: Course,
    shared: Shared,
    rule: Rule,
    HALF: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    """One block of queries, and the dQ of the step `behind` it, if there is one."""
    MAKES_DK: gl.constexpr = _makes_dk(HALF, config.keys)
    MAKES_DV: gl.constexpr = _makes_dv(HALF, config.keys)
    stream = shared.stream
    slot, d_out = slot_of(stream.ring, step.turn), acquire(stream.ring, step.turn)
    queries = as_matrix(stream.q_slots.index(slot))
    pending_products = start_scores(_mine(shared.k, step, HALF, config), queries, config.qk_first, config.qk_rest)
    if rule.cap is None and rule.slopes is None:
        pending_products = addends.start_adding(stream.addends, slot, addends.TO_SCORES, pending_products)
    if MAKES_DK:
        pending_d_weights = start_scores(_mine(shared.v, step, HALF, config), d_out, config.v_first, config.v_rest)
        if rule.dropout is None:
            pending_d_weights = addends.start_adding(stream.addends, slot, addends.TO_D_WEIGHTS, pending_d_weights)
    careful = ptx.uniform(read_cell(stream.careful, slot, 4)) != 0
    first_key = tile.rank * config.keys + HALF * ROWS % config.keys
    rows = Rows(Tile(tile.sequence, step.head, tile.rank, tile.span), course.band, first_key)
    # Those of dP, which may still run.
    LATER_GROUPS: gl.constexpr = (2 if config.v_rest else 1) + (1 if rule.dropout is None else 0) if MAKES_DK else 0
    products = warpgroup_mma_wait(LATER_GROUPS, deps=[pending_products])
    weights, cap_slope = _weights(products, careful, rows, step, stream, rule, config)

    if rule.dropout is not None:
        factors = where_kept(rule.dropout.keep_scale, weights, rule, rows, step.block * config.rows, True)
    if MAKES_DK:
        d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
        if rule.dropout is not None:
            minus_delta = stream.stat_slots.index(slot * 3 + 2).load(gl.SliceLayout(0, weights.type.layout))
            d_weights = gl.fma(d_weights, factors, minus_delta[None, :])
        d_products = ptx.as_operand(weights * cap_slope * d_weights, dk, queries.dtype)
    if MAKES_DV:
        if rule.dropout is not None:
            weights *= factors
        weights = ptx.as_operand(weights, dv, queries.dtype)
        pending_dv = warpgroup_mma(weights, d_out, dv, is_async=True)
    if behind is not None:
        pending_dq = dq_exchange.start(shared.exchange, ptx.pin_index(behind.turn), _held(shared.k, step), HALF)
    if MAKES_DK:
        pending_dk = warpgroup_mma(d_products, as_matrix(stream.q_slots.index(ptx.pin_index(slot))), dk, is_async=True)
    release_if(shared.v.ring, step.held_turn, step.turn == last_turn)
    if given(shared.exchange):
        dq_exchange.share(shared.exchange, step.turn, d_products, HALF)
        if behind is not None:
            dq_exchange.stage(shared.exchange, warpgroup_mma_wait(1, deps=[pending_dq]), HALF)
        fence_async_shared()
        publish(shared.exchange.ring, step.turn)
        if behind is not None:
            dq_exchange.add_staged(shared.exchange, tile.span, behind.head, behind.block, HALF)

    if MAKES_DK and MAKES_DV:
        dk, dv, _, _ = warpgroup_mma_wait(0, deps=[pending_dk, pending_dv, weights, d_products])
    elif MAKES_DK:
        dk, _ = warpgroup_mma_wait(0, deps=[pending_dk, d_products])
    else:
        dv, _ = warpgroup_mma_wait(0, deps=[pending_dv, weights])
    release(stream.ring, step.turn)
    return dk, dv
