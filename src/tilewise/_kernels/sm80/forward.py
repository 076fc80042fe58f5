"""The forward kernel: a program holds a tile of queries, and keys stream past it.

Keys and values have one buffer each. Values arrive while keys are multiplied, and the next keys while values are.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from tilewise._kernels.gluon import softmax
from tilewise._kernels.gluon.fragments import lane_sums_of, row_numbers
from tilewise._kernels.gluon.lazy_softmax import raise_lazily
from tilewise._kernels.gluon.scoring import Rows, fetch, hide_unseen, score_block, where_kept
from tilewise._kernels.shared.band import band_of_keys
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.integers import block_of, quotient
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, ticket_count, tile_of
from tilewise._kernels.shared.statistics import Stats, row_index, store_stats
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import band_walk, cursor_at, upcoming_block
from tilewise._kernels.sm80.copies import new_tile, start_copy, store_tile
from tilewise._kernels.sm80.products import as_left_operand, plus_product, product_layout, transposed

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
    sequence, head, rank, span = tile_of(gl.program_id(0), schedule, shape, config.rows, BY_KEYS=False)
    first = (block_of(span.q_length - 1, config.rows) - rank) * config.rows
    rows = Rows(sequence, head, quotient(head, shape.group), span, band_of_keys(shape, span), first, rule.factor)
    walk = band_walk(rows.band, first, gl.minimum(first + config.rows, span.q_length) - 1, config.keys)
    corner, end = (span.q_row, head, span.q_start + first), gl.minimum(walk.stop * config.keys, span.k_length)

    LAYOUT: gl.constexpr = product_layout(gl.num_warps(), gl.num_warps())
    no_products = gl.zeros([config.rows, config.keys], gl.float32, LAYOUT)
    queries = new_tile(q, config.rows, config.qk_width)
    start_copy(queries, q, corner, span.q_length - first, config.qk_dim)
    keys = new_tile(k, config.keys, config.qk_width)
    _start_block(keys, k, rows, walk.start, end, config.qk_dim, config.pin)
    if config.in_registers:
        async_copy.wait_group(0)
        queries = as_left_operand(queries, no_products)
    values = new_tile(v, config.keys, config.v_width)

    out = gl.zeros([config.rows, config.v_width], gl.float32, LAYOUT)
    row_max, lane_sums = softmax.before_any_block(no_products)
    for place in range(walk.start, walk.stop):
        block = upcoming_block(cursor_at(walk, place))
        async_copy.wait_group(0)
        _start_block(values, v, rows, place, end, config.v_dim, config.pin)
        products = plus_product(no_products, queries, transposed(keys), config.qk_dim, config.step)
        if config.early:
            async_copy.wait_group(0)
            _start_block(keys, k, rows, place + 1, end, config.qk_dim, config.pin)

        fetched = fetch(rule, rows, block, (), products, config)
        tile, factor, _ = score_block(products, fetched, rule, rows, block.masked, config)
        if block.masked:
            tile = hide_unseen(tile, fetched, rule, rows, config)
        tile, factors, row_max, lane_sums, correction, rose = raise_lazily(
            tile, gl.zeros_like(row_max) + factor, row_max, lane_sums, _TOLERANCE, config.rows // (8 * gl.num_warps())
        )
        if rose:
            out *= correction[:, None]
        if not config.early:
            async_copy.wait_group(0)
            _start_block(keys, k, rows, place + 1, end, config.qk_dim, config.pin)
        weights = gl.exp2(gl.fma(tile, factors[:, None], -row_max[:, None]))
        lane_sums += lane_sums_of(weights)
        weights = where_kept(weights, weights, rule, rows, block, config).to(values.dtype)
        out = plus_product(out, weights, values, config.keys, config.step)
    async_copy.wait_group(0)
    keys._keep_alive()

    row_sum = gl.convert_layout(gl.sum(lane_sums, 1), row_max.type.layout, assert_trivial=True)
    inverse, row_max, row_sum = softmax.finish_rows(row_max, row_sum, rule, sequence, head)
    store_tile(out_view, corner, span.q_length - first, out * inverse[:, None], config.v_dim)
    positions = first + row_numbers(out)
    store_stats(stats, row_index(shape, span, head, positions), positions < span.q_length, row_max, row_sum)


@gluon.jit
def _start_block(
    target: gl.shared_memory_descriptor, view: View, rows: Rows, block: gl.tensor, end: gl.tensor, DIM: gl.constexpr, PIN: gl.constexpr
) -> None:
    """Of keys or values. None is read from `end` on."""
    first = block * target.shape[0]
    start_copy(target, view, (rows.span.kv_row, rows.kv_head, rows.span.k_start + first), end - first, DIM, PIN)
    async_copy.commit_group()
