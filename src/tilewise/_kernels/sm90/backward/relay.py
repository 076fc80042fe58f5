"""The key sweep for head dims such as 192/128, where one warpgroup makes dV and the other dK, of the same keys.

The first makes the weights and relays them in float32, so that the second need not make the scores again. Each then has
registers left for its tile of keys or values, which spares shared memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.rings import (
    Ring,
    acquire,
    alongside,
    as_matrix,
    await_empty,
    await_full,
    current,
    moved,
    new_ring,
    publish,
    release,
    slot_of,
)
from tilewise._kernels.gluon.scoring import fetch, times_slope
from tilewise._kernels.shared.rowwise import shuffle_columns, unshuffle_columns
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.walks import cursor_at, upcoming_block
from tilewise._kernels.sm90.backward import addends
from tilewise._kernels.sm90.backward.gradients import await_gradient
from tilewise._kernels.sm90.backward.key_loader import Stream
from tilewise._kernels.sm90.backward.key_step import (
    Step,
    Sweep,
    await_d_weights_less_delta,
    dropout_factors,
    needs_care,
    of_head,
    weights_of,
)
from tilewise._kernels.sm90.backward.key_tiles import Course, advance
from tilewise._kernels.sm90.products import ROWS, accumulator_layout, as_operand, blank, piece_of, start_output


class Products(NamedTuple):
    tile: Any
    careful: Any


@gluon.jit
def new_relay(config: gl.constexpr) -> Ring:
    """It turns with the stream of queries. A second slot would take the room of the stream's third."""
    slot = gl.allocate_shared_memory(gl.float32, [1, ROWS, config.rows], gl.NVMMASharedLayout(128, 32))
    return new_ring(slot, 1, 1, 1)


@gluon.jit
def sweep_by_relay(
    gradient: gl.tuple,
    ring: Ring,
    course: Course,
    sweep: Sweep,
    relay: Ring,
    rule: Rule,
    HALF: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    """dV in the first warpgroup, and dK in the second."""
    if HALF == 0:
        own = _in_registers(acquire(sweep.held.k), config.qk_first, config.qk_rest, config)
    else:
        own = _in_registers(acquire(sweep.held.v), config.v_first, config.v_rest, config)
    # Neither may get a whole tile ahead of the other, whose release would then count for the wrong one.
    acquire(sweep.held.v if HALF == 0 else sweep.held.k)
    release(sweep.held.v)
    head, cursor = course.first_head, cursor_at(course.walk, course.walk.start)
    if HALF == 0:
        products = _products_at(ring, own, sweep.stream, config)
    for _ in range(course.steps):
        step, ring = Step(ring, head, upcoming_block(cursor)), moved(ring, 1)
        head, cursor = advance(head, cursor)
        if HALF == 0:
            gradient, products = _add_to_dv(gradient, products, own, step, sweep, relay, rule, config)
        else:
            gradient = _add_to_dk(gradient, own, step, sweep, relay, rule, config)
        release(step.ring)
    return gradient


@gluon.jit
def _products_at(ring: Ring, keys: gl.tuple, stream: Stream, config: gl.constexpr) -> Products:
    await_full(ring)
    pending = _start_times_transpose(keys, as_matrix(stream.q_slots.index(slot_of(ring))))
    if config.adds_lse:
        pending = addends.start_adding(stream.addends, slot_of(ring), addends.TO_SCORES, pending)
    careful = needs_care(stream, ring)
    return Products(warpgroup_mma_wait(0, deps=[pending]), careful)


@gluon.jit
def _add_to_dv(
    dv: gl.tuple,
    products: Products,
    keys: gl.tuple,
    step: Step,
    sweep: Sweep,
    relay: Ring,
    rule: Rule,
    config: gl.constexpr,
) -> tuple:
    """This warpgroup sets the pace, so it starts the next step's products right behind its dV, and returns them too."""
    rows, relay, d_out = of_head(sweep.rows, step.head), alongside(relay, step.ring), as_matrix(current(step.ring))
    fetched = fetch(rule, rows, step.block, (), products.tile, config)
    weights, slope = weights_of(products.tile, products.careful, fetched, rows, step, sweep.stream, rule, config)
    operand = as_operand(weights * dropout_factors(weights, step, sweep, rule, config), dv[0], d_out.dtype)
    pending_dv = start_output(operand, d_out, dv)
    await_empty(relay)
    current(relay).store(shuffle_columns(times_slope(weights, slope, config)))
    publish(relay)
    if step.ring.turn != sweep.last_turn:
        products = _products_at(moved(step.ring, 1), keys, sweep.stream, config)
    else:
        # Never read. Any other value would need registers of its own.
        products = Products(weights, products.careful)
    return await_gradient(pending_dv, (operand,)), products


@gluon.jit
def _add_to_dk(
    dk: gl.tuple, values: gl.tuple, step: Step, sweep: Sweep, relay: Ring, rule: Rule, config: gl.constexpr
) -> tuple:
    stream, relay, like = sweep.stream, alongside(relay, step.ring), blank(config.rows)
    pending = _start_times_transpose(values, acquire(step.ring))
    if config.adds_delta:
        pending = addends.start_adding(stream.addends, slot_of(step.ring), addends.TO_D_WEIGHTS, pending)
    sloped = unshuffle_columns(acquire(relay).load(shuffle_columns(like).type.layout))
    sloped = gl.convert_layout(sloped, like.type.layout, assert_trivial=True)
    release(relay)
    kept = dropout_factors(like, step, sweep, rule, config)
    d_weights = await_d_weights_less_delta(pending, kept, step, stream, config)
    queries = as_matrix(stream.q_slots.index(ptx.pin_index(slot_of(step.ring))))
    operand = as_operand(sloped * d_weights, dk[0], queries.dtype)
    return await_gradient(start_output(operand, queries, dk), (operand,))


@gluon.jit
def _in_registers(
    tile: gl.shared_memory_descriptor, FIRST: gl.constexpr, REST: gl.constexpr, config: gl.constexpr
) -> tuple:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(config.rows), 2)
    pieces: gl.tuple = (ptx.pin_pairs(piece_of(tile, 0, FIRST).load(LAYOUT)),)
    if REST:
        pieces += (ptx.pin_pairs(piece_of(tile, FIRST, REST).load(LAYOUT)),)
    return pieces


@gluon.jit
def _start_times_transpose(pieces: gl.tuple, tile: gl.shared_memory_descriptor) -> gl.base_value:
    pending = blank(tile.shape[0])
    for index in gl.static_range(len(pieces)):
        columns = piece_of(tile, index * pieces[0].shape[1], pieces[index].shape[1]).permute([1, 0])
        pending = warpgroup_mma(pieces[index], columns, pending, use_acc=index > 0, is_async=True)
    return pending
