"""The backward kernels. Each recomputes the weights from the row statistics, and owns the gradient that it writes.

No two programs add to one place, so the gradients are the same on every run.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.portable.memory import load_keys, load_rows, run_of_rows, store_rows
from tilewise._kernels.portable.scoring import Queries, hides_all, scores_of, without_masked_ends
from tilewise._kernels.portable.softmax import block_at, plus_product, step_count
from tilewise._kernels.shared.blocks import Blocks, Shape, band_of_keys, band_of_queries, visible_blocks
from tilewise._kernels.shared.dropping import is_kept
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, ticket_count, tile_of
from tilewise._kernels.shared.sequences import Span
from tilewise._kernels.shared.statistics import Stats, load_stats, row_index
from tilewise._kernels.shared.views import View, across, address


class Inputs(NamedTuple):
    q: View
    k: View
    v: View
    d_out: View
    stats: Stats
    deltas: Any


class Sizes(NamedTuple):
    """The bias's own sizes. An axis along which it is broadcast has 1."""

    sequences: Any
    heads: Any
    rows: Any
    keys: Any


@triton.jit
def _load_queries(
    inputs: Inputs,
    shape: Shape,
    span: Span,
    head: tl.tensor,
    first_row: tl.tensor,
    EDGE: tl.constexpr,
    config: tl.constexpr,
) -> tuple:
    """A tile of q, the same of dO, and their rows' statistics."""
    rows = first_row + tl.arange(0, config.rows)
    real = rows < span.q_length
    q_rows = run_of_rows(inputs.q, span.q_row, head, span.q_start + first_row, config.rows)
    d_out_rows = run_of_rows(inputs.d_out, span.q_row, head, span.q_start + first_row, config.rows)
    q_tile = load_rows(inputs.q, q_rows, real if EDGE else None, config.qk_dim, config.qk_width)
    d_out_tile = load_rows(inputs.d_out, d_out_rows, real if EDGE else None, config.v_dim, config.v_width)
    return q_tile, d_out_tile, load_stats(inputs.stats, inputs.deltas, row_index(shape, span, head, rows), real)


@triton.jit
def _load_keys(
    inputs: Inputs, span: Span, kv_head: tl.tensor, first_key: tl.tensor, EDGE: tl.constexpr, config: tl.constexpr
) -> tuple:
    k_tile = load_keys(inputs.k, None, span, kv_head, first_key, EDGE, config.qk_dim, config.qk_width, config)
    return k_tile, load_keys(inputs.v, None, span, kv_head, first_key, EDGE, config.v_dim, config.v_width, config)


@triton.jit
def _tile_gradients(
    query_side: tl.tuple,
    key_side: tl.tuple,
    queries: Queries,
    keys: tl.tensor,
    rule: Rule,
    shape: Shape,
    EDGE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    config: tl.constexpr,
) -> tuple:
    """The weights after dropout, the gradient of the scores, and that gradient carried back through the softcap."""
    q_tile, d_out_tile, stats = query_side
    k_tile, v_tile = key_side
    if TRANSPOSED:
        products = tl.dot(k_tile, q_tile.T, input_precision=config.precision)
        d_weights = tl.dot(v_tile, d_out_tile.T, input_precision=config.precision)
        rounded, remainder, delta = stats[0][None, :], stats[1][None, :], stats[2][None, :]
    else:
        products = tl.dot(q_tile, k_tile.T, input_precision=config.precision)
        d_weights = tl.dot(d_out_tile, v_tile.T, input_precision=config.precision)
        rounded, remainder, delta = stats[0][:, None], stats[1][:, None], stats[2][:, None]
    scores, cap_slope = scores_of(products * rule.factor, rule, shape, queries, keys, EDGE, config)
    weights = tl.exp2((scores - rounded) - remainder)
    dropped = weights
    if rule.dropout is not None:
        kept = is_kept(rule.dropout, queries.sequence, queries.head, queries.rows, keys)
        factors = tl.where(kept, rule.dropout.keep_scale, 0.0)
        dropped, d_weights = weights * factors, d_weights * factors
    d_scores = weights * (d_weights - delta)
    return dropped, d_scores, d_scores * cap_slope


@triton.jit
def key_sweep_kernel(
    inputs: Inputs, dk: View, dv: View, shape: Shape, schedule: Schedule, rule: Rule, config: tl.constexpr
) -> None:
    """dK and dV of a tile of keys. Scores are transposed, so that they feed both products from registers."""
    if tl.program_id(0) >= ticket_count(schedule, shape, config.keys, True):
        return
    sequence, share, rank, span = tile_of(tl.program_id(0), schedule, shape, config.keys, True)
    heads_per_share, first_key = shape.heads // schedule.heads, rank * config.keys
    keys = first_key + tl.arange(0, config.keys)
    key_side = _load_keys(inputs, span, share * heads_per_share // shape.group, first_key, True, config)
    band = band_of_queries(shape, span.q_length, span.k_length)
    blocks = visible_blocks(band, first_key, tl.minimum(first_key + config.keys, span.k_length) - 1, config.rows)
    # Keys past the end must be masked in every block.
    whole_stop = tl.where(first_key + config.keys > span.k_length, blocks.whole_start, blocks.whole_stop)
    blocks = Blocks(blocks.start, blocks.whole_start, whole_stop, blocks.stop)

    dk_tile = tl.zeros([config.keys, config.qk_width], tl.float32)
    dv_tile = tl.zeros([config.keys, config.v_width], tl.float32)
    for head in range(share * heads_per_share, (share + 1) * heads_per_share):
        hidden = hides_all(rule, Queries(sequence, span, head, first_key), keys, config)
        for EDGE in tl.static_range(2):
            for step in range(tl.where(hidden, 0, step_count(blocks, EDGE))):
                first_row = block_at(blocks, step, EDGE) * config.rows
                queries = Queries(sequence, span, head, first_row + tl.arange(0, config.rows)[None, :])
                query_side = _load_queries(inputs, shape, span, head, first_row, EDGE, config)
                weights, _, d_products = _tile_gradients(
                    query_side, key_side, queries, keys[:, None], rule, shape, EDGE, True, config
                )
                q_tile, d_out_tile = query_side[0], query_side[1]
                dv_tile = plus_product(dv_tile, weights.to(q_tile.dtype), d_out_tile, config)
                dk_tile = plus_product(dk_tile, d_products.to(q_tile.dtype), q_tile, config)
    real, first = keys < span.k_length, span.k_start + first_key
    store_rows(dk, run_of_rows(dk, span.kv_row, share, first, config.keys), real, dk_tile * rule.scale, config.qk_dim)
    store_rows(dv, run_of_rows(dv, span.kv_row, share, first, config.keys), real, dv_tile, config.v_dim)


@triton.jit
def query_sweep_kernel(
    inputs: Inputs, dq: View, shape: Shape, schedule: Schedule, rule: Rule, config: tl.constexpr
) -> None:
    """dQ of a tile of queries."""
    if tl.program_id(0) >= ticket_count(schedule, shape, config.rows, False):
        return
    sequence, head, rank, span = tile_of(tl.program_id(0), schedule, shape, config.rows, False)
    first_row = (tl.cdiv(span.q_length, config.rows) - 1 - rank) * config.rows
    rows = first_row + tl.arange(0, config.rows)
    queries = Queries(sequence, span, head, rows[:, None])
    query_side = _load_queries(inputs, shape, span, head, first_row, True, config)
    band = band_of_keys(shape, span.q_length, span.k_length)
    blocks = visible_blocks(band, first_row, tl.minimum(first_row + config.rows, span.q_length) - 1, config.keys)
    blocks = without_masked_ends(blocks, rule, queries, config)

    dq_tile = tl.zeros([config.rows, config.qk_width], tl.float32)
    for EDGE in tl.static_range(2):
        for step in range(step_count(blocks, EDGE)):
            first_key = block_at(blocks, step, EDGE) * config.keys
            keys = first_key + tl.arange(0, config.keys)[None, :]
            key_side = _load_keys(inputs, span, head // shape.group, first_key, EDGE, config)
            _, _, d_products = _tile_gradients(query_side, key_side, queries, keys, rule, shape, EDGE, False, config)
            dq_tile = plus_product(dq_tile, d_products.to(key_side[0].dtype), key_side[0], config)
    dq_rows = run_of_rows(dq, span.q_row, head, span.q_start + first_row, config.rows)
    store_rows(dq, dq_rows, rows < span.q_length, dq_tile * rule.scale, config.qk_dim)


@triton.jit
def bias_kernel(inputs: Inputs, d_bias: View, sizes: Sizes, shape: Shape, rule: Rule, config: tl.constexpr) -> None:
    """One tile of the bias's gradient, summed over every axis along which the bias is broadcast."""
    key_tiles, row_tiles = tl.cdiv(sizes.keys, config.keys), tl.cdiv(sizes.rows, config.rows)
    own_keys, own_rows = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles % row_tiles
    own_head = tl.program_id(0) // key_tiles // row_tiles % sizes.heads
    own_sequence = tl.program_id(0) // key_tiles // row_tiles // sizes.heads
    head_count = shape.heads // sizes.heads
    row_count = tl.where(sizes.rows == 1, tl.cdiv(shape.q_length, config.rows), 1)
    key_count = tl.where(sizes.keys == 1, tl.cdiv(shape.k_length, config.keys), 1)
    band = band_of_keys(shape, shape.q_length, shape.k_length)

    total = tl.zeros([config.rows, config.keys], tl.float32)
    for index in range(shape.sequences // sizes.sequences * head_count * row_count):
        first_row = (own_rows + index % row_count) * config.rows
        head, sequence = own_head + index // row_count % head_count, own_sequence + index // row_count // head_count
        span = Span(sequence, index * 0, shape.q_length, sequence, index * 0, shape.k_length)
        queries = Queries(sequence, span, head, first_row + tl.arange(0, config.rows)[:, None])
        blocks = visible_blocks(band, first_row, first_row + config.rows - 1, config.keys)
        for block in range(tl.maximum(blocks.start, own_keys), tl.minimum(blocks.stop, own_keys + key_count)):
            keys = block * config.keys + tl.arange(0, config.keys)[None, :]
            query_side = _load_queries(inputs, shape, span, head, first_row, True, config)
            key_side = _load_keys(inputs, span, head // shape.group, block * config.keys, True, config)
            _, d_scores, _ = _tile_gradients(query_side, key_side, queries, keys, rule, shape, True, False, config)
            total += d_scores
    if sizes.rows == 1:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], total.shape)
    if sizes.keys == 1:
        total = tl.broadcast_to(tl.sum(total, 1)[:, None], total.shape)
    rows = own_rows * config.rows + tl.arange(0, config.rows)[:, None]
    columns = own_keys * config.keys + tl.arange(0, config.keys)[None, :]
    pointers = address(d_bias, own_sequence, own_head, rows) + across(d_bias, columns)
    tl.store(pointers, total.to(d_bias.base.dtype.element_ty), (rows < sizes.rows) & (columns < sizes.keys))
