"""The main backward kernel: dK and dV of a tile of keys stay in registers while queries stream past.

Up to head dim 128 two warpgroups take 64 keys each. At 256 one accumulator fills a warpgroup's registers, so both take
the same 64 keys: one makes dV, and the other dK.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma_wait

from tilewise._kernels.gluon import mailbox
from tilewise._kernels.gluon.descriptors import Port
from tilewise._kernels.gluon.fragments import row_numbers
from tilewise._kernels.gluon.key_source import KeyRings, KeySource, both_moved
from tilewise._kernels.gluon.mailbox import Work
from tilewise._kernels.gluon.rings import (
    Ring,
    alongside,
    await_full,
    cells,
    moved,
    new_ring,
    release,
    tile_buffers,
    tile_ring,
)
from tilewise._kernels.gluon.scoring import Rows
from tilewise._kernels.gluon.staged_bias import new_staged_bias
from tilewise._kernels.shared.band import band_of_queries
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, Tile
from tilewise._kernels.shared.statistics import Stats
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import cursor_at, upcoming_block
from tilewise._kernels.sm90.backward import addends, dq_exchange
from tilewise._kernels.sm90.backward.dq_exchange import Exchange
from tilewise._kernels.sm90.backward.gradients import new_gradient, store_gradient
from tilewise._kernels.sm90.backward.key_loader import Feeds, Stream, load_key_tiles
from tilewise._kernels.sm90.backward.key_step import Step, Sweep, makes_dk, makes_dv, start_dq, take_step
from tilewise._kernels.sm90.backward.key_tiles import Course, advance, course_of
from tilewise._kernels.sm90.backward.relay import new_relay, sweep_by_relay
from tilewise._kernels.sm90.baton import pass_baton, take_baton
from tilewise._kernels.sm90.products import ROWS


@gluon.jit
def key_sweep_kernel(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
    dq_sum: gl.base_value,
    bias: gl.base_value,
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
    work, letters = Work(shape, schedule, counter, rule.masks.lists), mailbox.new_mailbox(2)
    keys = tile_ring(k, config.key_slots, config.keys, config.qk_width, 2)
    values = tile_ring(v, 1, config.keys, config.v_width, 2)
    SLOTS: gl.constexpr = config.stream_slots
    WRITERS: gl.constexpr = 2 if bias is None else 3
    stream = Stream(
        Port(q, slides[0]),
        Port(d_out, slides[3]),
        new_ring(tile_buffers(d_out, SLOTS, config.rows, config.v_width), SLOTS, WRITERS, 2),
        tile_buffers(q, SLOTS, config.rows, config.qk_width),
        gl.allocate_shared_memory(gl.float32, [3 * SLOTS, config.rows], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        addends.allocate(SLOTS, config.rows) if config.adds_lse or config.adds_delta else None,
        cells(SLOTS),
        None if bias is None else new_staged_bias(bias, SLOTS),
    )
    exchange = None
    if dq_sum is not None:
        staging = dq_exchange.new_staging(dq_sum)
        exchange = Exchange(dq_exchange.new_ring(q.dtype, config), staging, Port(dq_sum, slides[4]))
    source = KeySource(Port(k, slides[1]), Port(v, slides[2]), None)
    relay = new_relay(config) if config.relays else None
    feeds = Feeds(letters, source, KeyRings(keys, values), stream, exchange, relay)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_worker, (work, feeds, dk, dv, rule, 0, config)),
            (_worker, (work, feeds, dk, dv, rule, 1, config)),
            (load_key_tiles, (work, feeds, stats, deltas, rule, config)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _worker(
    work: Work, feeds: Feeds, dk_view: View, dv_view: View, rule: Rule, HALF: gl.constexpr, config: gl.constexpr
) -> None:
    letters, held, ring = feeds.mailbox, feeds.held, feeds.stream.ring
    if HALF == 1:
        pass_baton(HALF, config)
    while mailbox.await_request(letters) != mailbox.DONE:
        letter = mailbox.read_letter(letters, work)
        release(letters)
        course, rows = course_of(work, letter, config), _own_rows(work, letter.tile, rule, HALF, config)
        sweep = Sweep(held, rows, ring.turn + course.steps - 1, feeds.stream, feeds.exchange)
        dk, dv = new_gradient(config.qk_dim, config.qk_width), new_gradient(config.v_dim, config.v_width)
        if course.steps > 0:
            if not config.relays:
                dk, dv = _sweep(dk, dv, ring, course, sweep, rule, HALF, config)
            elif HALF == 0:
                dv = sweep_by_relay(dv, ring, course, sweep, feeds.relay, rule, HALF, config)
            else:
                dk = sweep_by_relay(dk, ring, course, sweep, feeds.relay, rule, HALF, config)
        # The last dQ needs both warpgroups. Storing first fills the wait, if the next keys have a slot of their own.
        if config.key_slots == 1:
            _end_sweep(ring, course, sweep, HALF)

        wanted = rows.first + row_numbers(dk[0]) < rows.span.k_length
        corner = (rows.span.kv_row, letter.tile.head, rows.span.k_start + rows.first)
        if makes_dv(HALF, config.keys):
            store_gradient(dv_view, corner, wanted, dv, None, config.v_dim)
        if makes_dk(HALF, config.keys):
            store_gradient(dk_view, corner, wanted, dk, rule.scale, config.qk_dim)
        if config.key_slots > 1:
            _end_sweep(ring, course, sweep, HALF)
        held, ring = both_moved(held, (course.steps > 0).to(gl.int32)), moved(ring, course.steps)
        letters = moved(letters, 1)
    if HALF == 0:
        take_baton(HALF, config)
    tma.store_wait(0)


@gluon.jit
def _own_rows(work: Work, tile: Tile, rule: Rule, HALF: gl.constexpr, config: gl.constexpr) -> Rows:
    """Each step puts its own head in. The key head serves only FP8's scales, which have no backward pass."""
    band, first_key = band_of_queries(work.shape, tile.span), tile.rank * config.keys + HALF * ROWS % config.keys
    return Rows(tile.sequence, tile.head, tile.head, tile.span, band, first_key, rule.factor)


@gluon.jit
def _sweep(
    dk: gl.tuple,
    dv: gl.tuple,
    ring: Ring,
    course: Course,
    sweep: Sweep,
    rule: Rule,
    HALF: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    head, cursor = course.first_head, cursor_at(course.walk, course.walk.start)
    await_full(sweep.held.k)
    await_full(sweep.held.v)
    if not given(sweep.exchange):
        for _ in range(course.steps):
            step, ring = Step(ring, head, upcoming_block(cursor)), moved(ring, 1)
            head, cursor = advance(head, cursor)
            dk, dv = take_step(dk, dv, step, None, sweep, rule, HALF, config)
    else:
        # dQ runs a step behind, so that neither warpgroup waits for the other's dS. Ahead of dV it is 2 to 3% slower.
        step = Step(ring, head, upcoming_block(cursor))
        dk, dv = take_step(dk, dv, step, None, sweep, rule, HALF, config)
        for _ in range(course.steps - 1):
            head, cursor = advance(head, cursor)
            behind, step = step, Step(moved(step.ring, 1), head, upcoming_block(cursor))
            dk, dv = take_step(dk, dv, step, behind, sweep, rule, HALF, config)
    return dk, dv


@gluon.jit
def _end_sweep(ring: Ring, course: Course, sweep: Sweep, HALF: gl.constexpr) -> None:
    """The last step's dQ, and the keys' release."""
    if course.steps > 0:
        if given(sweep.exchange):
            last_block = upcoming_block(cursor_at(course.walk, course.walk.stop - 1))
            last = Step(moved(ring, course.steps - 1), course.last_head, last_block)
            await_full(alongside(sweep.exchange.ring, last.ring))
            dq = warpgroup_mma_wait(0, deps=[start_dq(last, last, sweep, HALF)])
        release(sweep.held.k)
        if given(sweep.exchange):
            dq_exchange.stage(sweep.exchange, dq, HALF)
            fence_async_shared()
            dq_exchange.add_staged(sweep.exchange, sweep.rows.span, last.head, last.block.number, HALF)
