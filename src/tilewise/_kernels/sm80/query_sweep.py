"""The query sweep: dQ for deterministic gradients. A program holds a tile of queries and dO, and owns its dQ."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tilewise._kernels.gluon.fragments import row_numbers
from tilewise._kernels.gluon.scoring import fetch, finished, score_block, times_slope, where_kept
from tilewise._kernels.shared.backward_inputs import Inputs
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, ticket_count
from tilewise._kernels.shared.statistics import load_stats, row_index
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import cursor_at, upcoming_block
from tilewise._kernels.sm80.copies import new_tile, start_copy, store_tile
from tilewise._kernels.sm80.products import as_left_operand, plus_product, product_layout, transposed
from tilewise._kernels.sm80.query_tiles import own_queries, start_block


@gluon.jit
def sm80_query_sweep_kernel(
    dq_view: View, inputs: Inputs, shape: Shape, schedule: Schedule, rule: Rule, config: gl.constexpr
) -> None:
    if gl.program_id(0) >= ticket_count(schedule, shape, config.rows, BY_KEYS=False):
        return
    rows, walk = own_queries(schedule, shape, rule, config)
    corner, count = (rows.span.q_row, rows.head, rows.span.q_start + rows.first), rows.span.q_length - rows.first
    LAYOUT: gl.constexpr = product_layout(gl.num_warps(), gl.num_warps())
    no_products = gl.zeros([config.rows, config.keys], gl.float32, LAYOUT)

    queries = new_tile(inputs.q, config.rows, config.qk_width)
    d_out = new_tile(inputs.d_out, config.rows, config.v_width)
    values = new_tile(inputs.v, config.keys, config.v_width)
    start_copy(queries, inputs.q, corner, count, config.qk_dim)
    start_copy(d_out, inputs.d_out, corner, count, config.v_dim)
    start_block(values, inputs.v, rows, walk, walk.start, config.v_dim)
    index = row_index(shape, rows.span, rows.head, rows.first + row_numbers(no_products))
    lse, remainder, delta = load_stats(inputs.stats, inputs.deltas, index, row_numbers(no_products) < count)
    if config.in_registers:
        async_copy.wait_group(0)
        queries, d_out = as_left_operand(queries, no_products), as_left_operand(d_out, no_products)
    keys = new_tile(inputs.k, config.keys, config.qk_width)

    dq = gl.zeros([config.rows, config.qk_width], gl.float32, LAYOUT)
    for place in range(walk.start, walk.stop):
        block = upcoming_block(cursor_at(walk, place))
        async_copy.wait_group(0)
        start_block(keys, inputs.k, rows, walk, place, config.qk_dim)
        d_weights = plus_product(no_products, d_out, transposed(values), config.v_dim)
        async_copy.wait_group(0)
        start_block(values, inputs.v, rows, walk, place + 1, config.v_dim)
        products = plus_product(no_products, queries, transposed(keys), config.qk_dim)

        fetched = fetch(rule, rows, block, (), products, config)
        scores = score_block(products, fetched, rule, rows, block.masked, config)
        tile = finished(scores, fetched, rule, rows, block.masked, config)
        weights = gl.exp2(tile - lse[:, None] - remainder[:, None])
        if rule.dropout is not None:
            d_weights *= where_kept(rule.dropout.keep_scale, weights, rule, rows, block, config)
        d_products = times_slope(weights, scores.slope, config) * (d_weights - delta[:, None])
        dq = plus_product(dq, d_products.to(keys.dtype), keys, config.keys)
    async_copy.wait_group(0)
    store_tile(dq_view, corner, count, dq * rule.scale, config.qk_dim)
