"""The key sweep: a program holds a tile of keys and values, and queries and dO stream past it.

It owns its dK and dV. Given a `dq_sum`, it also adds its share of dQ, so each score is made once. Scores are
transposed, keys by queries. Where each warp has keys of its own, they then feed dV and dK straight from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.scoring import FUSED_LIMIT, Rows, fetch, finished, score_block, times_slope, where_kept
from tilewise._kernels.shared.backward_inputs import Inputs
from tilewise._kernels.shared.band import band_of_queries
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.integers import quotient
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, ticket_count, tile_of
from tilewise._kernels.shared.statistics import LOWEST, row_index
from tilewise._kernels.shared.versions import copy_async, given
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import Block, Walk, band_walk, block_count, cursor_at, upcoming_block
from tilewise._kernels.sm80.copies import new_tile, start_copy, store_tile
from tilewise._kernels.sm80.dq_sum import add_to_sum
from tilewise._kernels.sm80.products import plus_product, product_layout, transposed

_LSE, _REMAINDER, _DELTA = map(gl.constexpr, range(3))


class Stream(NamedTuple):
    """A block of queries in shared memory. The next arrives while dQ is made, and a second buffer gains nothing.

    `stats` holds the log-sum-exp, its remainder and delta.
    """

    q: Any
    d_out: Any
    stats: Any


class Step(NamedTuple):
    """A block of queries in one head."""

    head: Any
    place: Any


@gluon.jit
def sm80_key_sweep_kernel(
    dq_sum: View,
    dk_view: View,
    dv_view: View,
    inputs: Inputs,
    shape: Shape,
    schedule: Schedule,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    if gl.program_id(0) >= ticket_count(schedule, shape, config.keys, BY_KEYS=True):
        return
    sequence, share, rank, span = tile_of(gl.program_id(0), schedule, shape, config.keys, BY_KEYS=True)
    heads, first = quotient(shape.heads, schedule.heads), rank * config.keys
    kv_head, band, count = quotient(share * heads, shape.group), band_of_queries(shape, span), span.k_length - first
    walk = band_walk(band, first, first + gl.minimum(count, config.keys) - 1, config.rows)
    # Keys past the end must be masked in every block.
    walk = Walk(walk.start, walk.whole_start, gl.where(count < config.keys, 0, walk.whole_stop), walk.stop, ())
    steps = heads * block_count(walk)

    keys, values = new_tile(inputs.k, config.keys, config.qk_width), new_tile(inputs.v, config.keys, config.v_width)
    start_copy(keys, inputs.k, (span.kv_row, kv_head, span.k_start + first), count, config.qk_dim)
    start_copy(values, inputs.v, (span.kv_row, kv_head, span.k_start + first), count, config.v_dim)
    stream, step = _new_stream(inputs, config), Step(share * heads, walk.start)
    _start_step(stream, inputs, shape, span, step, steps > 0, config)

    no_products = gl.zeros([config.keys, config.rows], gl.float32, product_layout(config.score_warps, gl.num_warps()))
    SUMS: gl.constexpr = product_layout(config.sum_warps, gl.num_warps())
    dk = gl.zeros([config.keys, config.qk_width], gl.float32, SUMS)
    dv = gl.zeros([config.keys, config.v_width], gl.float32, SUMS)
    shared_d_products = new_tile(inputs.q, config.keys, config.rows)
    for index in range(steps):
        rows = Rows(sequence, step.head, kv_head, span, band, first, rule.factor)
        block = upcoming_block(cursor_at(walk, step.place))
        async_copy.wait_group(0)
        products = plus_product(no_products, keys, transposed(stream.q), config.qk_dim)
        weights, slope = _weights(products, stream, block, rows, rule, config)
        d_weights = plus_product(no_products, values, transposed(stream.d_out), config.v_dim)
        dropped = weights
        if rule.dropout is not None:
            kept = where_kept(rule.dropout.keep_scale, weights, rule, rows, block, config)
            dropped, d_weights = weights * kept, d_weights * kept
        d_products = times_slope(weights, slope, config) * (d_weights - _stat(stream, _DELTA, products))
        dropped, d_products = dropped.to(keys.dtype), d_products.to(keys.dtype)

        if given(dq_sum) or config.sum_warps < gl.num_warps():
            shared_d_products.store(d_products)
        if config.sum_warps < gl.num_warps():
            shared_weights = new_tile(inputs.q, config.keys, config.rows)
            shared_weights.store(dropped)
            dropped, d_products = shared_weights, shared_d_products
        dv = plus_product(dv, dropped, stream.d_out, config.rows)
        dk = plus_product(dk, d_products, stream.q, config.rows)
        ahead = _after(step, walk)
        _start_step(stream, inputs, shape, span, ahead, index + 1 < steps, config)
        if given(dq_sum):
            add_to_sum(dq_sum, span, step.head, step.place * config.rows, keys, shared_d_products, config)
        step = ahead
    async_copy.wait_group(0)

    corner = span.kv_row, share, span.k_start + first
    store_tile(dk_view, corner, count, dk * rule.scale, config.qk_dim)
    store_tile(dv_view, corner, count, dv, config.v_dim)


@gluon.jit
def _after(step: Step, walk: Walk) -> Step:
    last = step.place + 1 == walk.stop
    return Step(step.head + last.to(gl.int32), gl.where(last, walk.start, step.place + 1))


@gluon.jit
def _new_stream(inputs: Inputs, config: gl.constexpr) -> Stream:
    stats: gl.tuple = ()
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    for _ in gl.static_range(3):
        stats += (gl.allocate_shared_memory(gl.float32, [config.rows], PLAIN),)
    queries = new_tile(inputs.q, config.rows, config.qk_width)
    return Stream(queries, new_tile(inputs.d_out, config.rows, config.v_width), stats)


@gluon.jit
def _start_step(
    stream: Stream, inputs: Inputs, shape: Shape, span: Span, step: Step, exists: gl.tensor, config: gl.constexpr
) -> None:
    first = step.place * config.rows
    corner, count = (span.q_row, step.head, span.q_start + first), gl.where(exists, span.q_length - first, 0)
    start_copy(stream.q, inputs.q, corner, count, config.qk_dim)
    start_copy(stream.d_out, inputs.d_out, corner, count, config.v_dim)
    rows = gl.arange(0, config.rows, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    index, stats = row_index(shape, span, step.head, first), inputs.stats
    planes = stats.base + stats.plane_stride, stats.base + 2 * stats.plane_stride, inputs.deltas
    for plane in gl.static_range(3):
        copy_async(stream.stats[plane], planes[plane] + index + rows, rows < count)
    async_copy.commit_group()


@gluon.jit
def _stat(stream: Stream, PLANE: gl.constexpr, like: gl.tensor) -> gl.tensor:
    return stream.stats[PLANE].load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _weights(products: gl.tensor, stream: Stream, block: Block, rows: Rows, rule: Rule, config: gl.constexpr) -> tuple:
    """The weights, and the scores' slope. A whole block of moderate scores takes one instruction ahead of exp2."""
    IN_A_LANE: gl.constexpr = max(config.rows // 32, 1)
    every_lse = stream.stats[_LSE].load(gl.BlockedLayout([IN_A_LANE], [32], [gl.num_warps()], [0]))
    huge = ptx.any_in_warp(gl.abs(every_lse) >= FUSED_LIMIT, IN_A_LANE)
    fetched = fetch(rule, rows, block, (), products, config)
    scores = score_block(products, fetched, rule, rows, block.masked, config)
    tile, factor, lse = scores.tile, gl.to_tensor(scores.factor), _stat(stream, _LSE, products)
    if block.masked | huge:
        tile = finished(scores, fetched, rule, rows, masked=True, config=config)
        # A row without keys has -inf, as have all its scores.
        tile -= gl.maximum(lse, LOWEST)
        factor, lse = gl.to_tensor(1.0), _stat(stream, _REMAINDER, products)
    return gl.exp2(gl.fma(tile, factor, -lse)), scores.slope
