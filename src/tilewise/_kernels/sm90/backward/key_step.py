"""One step of the key sweep: what a block of queries adds to dK and dV, and to dQ if the sweep makes that too.

Scores are computed transposed, keys by queries, so that the weights and dS feed dV and dK straight from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.key_source import KeyRings
from tilewise._kernels.gluon.rings import (
    Ring,
    acquire,
    alongside,
    as_matrix,
    await_full,
    held,
    publish,
    read_cell,
    release,
    release_if,
    slot_of,
)
from tilewise._kernels.gluon.scoring import (
    Fetched,
    Rows,
    fetch,
    finished,
    score_block,
    times_slope,
    where_kept,
)
from tilewise._kernels.gluon.staged_bias import staged_rows
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.walks import Block
from tilewise._kernels.sm90.backward import addends, dq_exchange
from tilewise._kernels.sm90.backward.dq_exchange import Exchange
from tilewise._kernels.sm90.backward.gradients import await_gradient
from tilewise._kernels.sm90.backward.key_loader import Stream
from tilewise._kernels.sm90.baton import pass_baton, take_baton
from tilewise._kernels.sm90.products import ROWS, as_operand, blank, start_output, start_scores


class Sweep(NamedTuple):
    """What stays the same for all steps of a tile."""

    held: KeyRings
    rows: Rows
    last_turn: Any
    stream: Stream
    exchange: Any


class Step(NamedTuple):
    """`ring` is the stream's, at this step's slot."""

    ring: Ring
    head: Any
    block: Block


@gluon.constexpr_function
def makes_dk(half: int, keys: int) -> bool:
    return keys > 64 or half == 1


@gluon.constexpr_function
def makes_dv(half: int, keys: int) -> bool:
    return keys > 64 or half == 0


@gluon.jit
def take_step(
    dk: gl.tuple,
    dv: gl.tuple,
    step: Step,
    behind: Step,
    sweep: Sweep,
    rule: Rule,
    HALF: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    """It also makes the dQ of the step `behind` it, if there is one."""
    MAKES_DK: gl.constexpr = makes_dk(HALF, config.keys)
    MAKES_DV: gl.constexpr = makes_dv(HALF, config.keys)
    rows = of_head(sweep.rows, step.head)
    bias = staged_rows(sweep.stream.bias, step.ring, HALF * ROWS % config.keys, ROWS, BY_KEYS=True)
    fetched = fetch(rule, rows, step.block, bias, blank(config.rows), config)
    d_out = acquire(step.ring)

    pending_products = _start_products(step, sweep, HALF, config)
    if MAKES_DK:
        pending_d_weights = _start_d_weights(d_out, step, sweep, HALF, config)
    if behind is not None:
        take_baton(HALF, config)
    careful = needs_care(sweep.stream, step.ring)
    # Those of the weights' gradient, which may still run.
    LATER_GROUPS: gl.constexpr = (2 if config.v_rest else 1) + (1 if config.adds_delta else 0) if MAKES_DK else 0
    products = warpgroup_mma_wait(LATER_GROUPS, deps=[pending_products])
    weights, slope = weights_of(products, careful, fetched, rows, step, sweep.stream, rule, config)
    if behind is not None:
        pass_baton(HALF, config)
    kept = dropout_factors(weights, step, sweep, rule, config)
    if behind is not None and rule.dropout is None:
        # Here the wait lies in the shadow of a product. Just ahead of dQ it is 1 to 2% slower.
        await_full(alongside(sweep.exchange.ring, behind.ring))
    if MAKES_DK:
        d_weights = await_d_weights_less_delta(pending_d_weights, kept, step, sweep.stream, config)
        d_products = as_operand(times_slope(weights, slope, config) * d_weights, dk[0], d_out.dtype)

    if MAKES_DV:
        weights = as_operand(weights * kept, dv[0], d_out.dtype)
        pending_dv = start_output(weights, d_out, dv)
    if behind is not None and rule.dropout is not None:
        # Any earlier, what dropout keeps would spill around the wait.
        await_full(alongside(sweep.exchange.ring, behind.ring))
    pending_dq = None if behind is None else start_dq(behind, step, sweep, HALF)
    if MAKES_DK:
        queries = as_matrix(sweep.stream.q_slots.index(ptx.pin_index(slot_of(step.ring))))
        pending_dk = start_output(d_products, queries, dk)
    release_if(sweep.held.v, step.ring.turn == sweep.last_turn)
    if given(sweep.exchange):
        _exchange(d_products, pending_dq, step, behind, sweep.exchange, rows, HALF)

    if MAKES_DK and MAKES_DV:
        both = await_gradient(pending_dk + pending_dv, (weights, d_products))
        dk, dv = both[: len(dk)], both[len(dk) :]
    elif MAKES_DK:
        dk = await_gradient(pending_dk, (d_products,))
    else:
        dv = await_gradient(pending_dv, (weights,))
    release(step.ring)
    return dk, dv


@gluon.jit
def start_dq(of: Step, during: Step, sweep: Sweep, HALF: gl.constexpr) -> gl.base_value:
    ring = sweep.exchange.ring
    ring = Ring(ring.slots, ring.full, ring.empty, ptx.pin_index(of.ring.turn))
    return dq_exchange.start(ring, _held(sweep.held.k, during), HALF)


@gluon.jit
def of_head(rows: Rows, head: gl.tensor) -> Rows:
    return Rows(rows.sequence, head, rows.kv_head, rows.span, rows.band, rows.first, rows.factor)


@gluon.jit
def dropout_factors(like: gl.tensor, step: Step, sweep: Sweep, rule: Rule, config: gl.constexpr) -> gl.tensor:
    kept = 1.0
    if rule.dropout is not None:
        kept = where_kept(rule.dropout.keep_scale, like, rule, of_head(sweep.rows, step.head), step.block, config)
    return kept


@gluon.jit
def _held(ring: Ring, step: Step) -> gl.shared_memory_descriptor:
    return held(ring, ptx.pin_index(step.ring.turn))


@gluon.jit
def _own_half(ring: Ring, step: Step, HALF: gl.constexpr, config: gl.constexpr) -> gl.shared_memory_descriptor:
    return _held(ring, step).slice(HALF * ROWS % config.keys, ROWS)


@gluon.jit
def _start_products(step: Step, sweep: Sweep, HALF: gl.constexpr, config: gl.constexpr) -> gl.base_value:
    stream, slot = sweep.stream, slot_of(step.ring)
    queries = as_matrix(stream.q_slots.index(slot))
    pending = start_scores(_own_half(sweep.held.k, step, HALF, config), queries, config.qk_first, config.qk_rest)
    if config.adds_lse:
        pending = addends.start_adding(stream.addends, slot, addends.TO_SCORES, pending)
    return pending


@gluon.jit
def _start_d_weights(
    d_out: gl.shared_memory_descriptor, step: Step, sweep: Sweep, HALF: gl.constexpr, config: gl.constexpr
) -> gl.base_value:
    pending = start_scores(_own_half(sweep.held.v, step, HALF, config), d_out, config.v_first, config.v_rest)
    if config.adds_delta:
        pending = addends.start_adding(sweep.stream.addends, slot_of(step.ring), addends.TO_D_WEIGHTS, pending)
    return pending


@gluon.jit
def _minus_stat(stream: Stream, step: Step, PLANE: gl.constexpr, like: gl.tensor) -> gl.tensor:
    """Planes 0 and 1 are the log-sum-exp and its remainder, and 2 is delta."""
    return stream.stat_slots.index(slot_of(step.ring) * 3 + PLANE).load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def needs_care(stream: Stream, ring: Ring) -> gl.tensor:
    return ptx.uniform(read_cell(stream.careful, slot_of(ring), 4)) != 0


@gluon.jit
def weights_of(
    products: gl.tensor,
    careful: gl.tensor,
    fetched: Fetched,
    rows: Rows,
    step: Step,
    stream: Stream,
    rule: Rule,
    config: gl.constexpr,
) -> tuple:
    scores = score_block(products, fetched, rule, rows, careful, config)
    if careful:
        tile = finished(scores, fetched, rule, rows, masked=True, config=config)
        lowered = ptx.pin(tile + _minus_stat(stream, step, 0, products))
        weights = gl.exp2(lowered + _minus_stat(stream, step, 1, products))
    elif config.adds_lse:
        weights = gl.exp2(scores.tile * scores.factor)
    else:
        weights = gl.exp2(gl.fma(scores.tile, scores.factor, _minus_stat(stream, step, 0, products)))
    return weights, scores.slope


@gluon.jit
def await_d_weights_less_delta(
    pending: gl.base_value, kept: gl.tensor, step: Step, stream: Stream, config: gl.constexpr
) -> gl.tensor:
    d_weights = warpgroup_mma_wait(0, deps=[pending])
    if not config.adds_delta:
        d_weights = gl.fma(d_weights, kept, _minus_stat(stream, step, 2, d_weights))
    return d_weights


@gluon.jit
def _exchange(
    d_products: gl.tensor,
    pending_dq: gl.base_value,
    step: Step,
    behind: Step,
    exchange: Exchange,
    rows: Rows,
    HALF: gl.constexpr,
) -> None:
    """Shares this step's dS with the other warpgroup, and sends off the dQ of the step behind, under one fence."""
    ring = alongside(exchange.ring, step.ring)
    dq_exchange.share(ring, d_products, HALF)
    if behind is not None:
        dq_exchange.stage(exchange, warpgroup_mma_wait(1, deps=[pending_dq]), HALF)
    fence_async_shared()
    publish(ring)
    if behind is not None:
        dq_exchange.add_staged(exchange, rows.span, behind.head, behind.block.number, HALF)
