"""The forward kernel: a program holds a tile of queries, and keys stream past it.

Keys and values have one buffer each. Values arrive while keys are multiplied, and the next keys while values are.
Triton places the barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tilewise._kernels.gluon import softmax
from tilewise._kernels.gluon.fragments import lane_sums_of, row_numbers
from tilewise._kernels.gluon.lazy_softmax import raise_lazily
from tilewise._kernels.gluon.scoring import fetch, hide_unseen, score_block, where_kept
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, ticket_count
from tilewise._kernels.shared.statistics import Stats, row_index, store_stats
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import cursor_at, upcoming_block
from tilewise._kernels.sm80.copies import new_tile, start_copy, store_tile
from tilewise._kernels.sm80.products import as_left_operand, plus_product, product_layout, transposed
from tilewise._kernels.sm80.query_tiles import own_queries, start_block

# Weights stay under 2^8, far below the largest float16.
_TOLERANCE = gl.constexpr(8.0)


@gluon.jit
def sm80_forward_kernel(
    q: View,
    k: View,
    v: View,
    out_view: View,
    stats: Stats,
    shape: Shape,
    schedule: Schedule,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    if gl.program_id(0) >= ticket_count(schedule, shape, config.rows, BY_KEYS=False):
        return
    rows, walk = own_queries(schedule, shape, rule, config)
    corner, count = (rows.span.q_row, rows.head, rows.span.q_start + rows.first), rows.span.q_length - rows.first
    LAYOUT: gl.constexpr = product_layout(gl.num_warps(), gl.num_warps())
    no_products = gl.zeros([config.rows, config.keys], gl.float32, LAYOUT)
    queries = new_tile(q, config.rows, config.qk_width)
    start_copy(queries, q, corner, count, config.qk_dim)
    keys = new_tile(k, config.keys, config.qk_width)
    start_block(keys, k, rows, walk, walk.start, config.qk_dim)
    if config.in_registers:
        async_copy.wait_group(0)
        queries = as_left_operand(queries, no_products)
    values = new_tile(v, config.keys, config.v_width)

    out = gl.zeros([config.rows, config.v_width], gl.float32, LAYOUT)
    row_max, lane_sums = softmax.before_any_block(no_products)
    for place in range(walk.start, walk.stop):
        block = upcoming_block(cursor_at(walk, place))
        async_copy.wait_group(0)
        start_block(values, v, rows, walk, place, config.v_dim)
        products = plus_product(no_products, queries, transposed(keys), config.qk_dim)
        async_copy.wait_group(0)
        start_block(keys, k, rows, walk, place + 1, config.qk_dim)

        fetched = fetch(rule, rows, block, (), products, config)
        tile, factor, _ = score_block(products, fetched, rule, rows, block.masked, config)
        if block.masked:
            tile = hide_unseen(tile, fetched, rule, rows, config)
        tile, factors, row_max, lane_sums, correction, rose = raise_lazily(
            tile, gl.zeros_like(row_max) + factor, row_max, lane_sums, _TOLERANCE, config.rows // (8 * gl.num_warps())
        )
        if rose:
            out *= correction[:, None]
        weights = gl.exp2(gl.fma(tile, factors[:, None], -row_max[:, None]))
        lane_sums += lane_sums_of(weights)
        weights = where_kept(weights, weights, rule, rows, block, config).to(values.dtype)
        out = plus_product(out, weights, values, config.keys)
    async_copy.wait_group(0)

    row_sum = gl.convert_layout(gl.sum(lane_sums, 1), row_max.type.layout, assert_trivial=True)
    inverse, row_max, row_sum = softmax.finish_rows(row_max, row_sum, rule, rows.sequence, rows.head)
    store_tile(out_view, corner, count, out * inverse[:, None], config.v_dim)
    index = row_index(shape, rows.span, rows.head, rows.first + row_numbers(out))
    store_stats(stats, index, row_numbers(out) < count, row_max, row_sum)
