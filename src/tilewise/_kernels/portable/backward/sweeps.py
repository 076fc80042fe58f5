"""The backward kernels. Each recomputes the weights from the row statistics, and owns the gradient that it writes.

No two programs add to one place, so the gradients are the same on every run.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.portable.key_source import load_keys
from tilewise._kernels.portable.scoring import Queries, hides_all, score_block, times_slope, walk_of_queries
from tilewise._kernels.portable.softmax import plus_product
from tilewise._kernels.shared.backward_inputs import Inputs
from tilewise._kernels.shared.band import band_of_queries
from tilewise._kernels.shared.dropout_draws import is_kept
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.rows import load_rows, run_of_rows, store_rows
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule, ticket_count, tile_of
from tilewise._kernels.shared.statistics import load_stats, row_index
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import Block, Walk, band_walk, block_in_run, run_length, stored_walk


class TileGradients(NamedTuple):
    """The products times the rule's factor, the weights after dropout, and the gradients of scores and products."""

    scaled: Any
    weights: Any
    d_scores: Any
    d_products: Any


@triton.jit
def load_query_side(
    inputs: Inputs,
    shape: Shape,
    span: Span,
    head: tl.tensor,
    first_row: tl.tensor,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple:
    """A tile of q, the same of dO, and their rows' statistics."""
    rows = first_row + tl.arange(0, config.rows)
    real = rows < span.q_length
    q_rows = run_of_rows(inputs.q, span.q_row, head, span.q_start + first_row, config.rows)
    d_out_rows = run_of_rows(inputs.d_out, span.q_row, head, span.q_start + first_row, config.rows)
    q_tile = load_rows(inputs.q, q_rows, real if MASKED else None, config.qk_dim, config.qk_width)
    d_out_tile = load_rows(inputs.d_out, d_out_rows, real if MASKED else None, config.v_dim, config.v_width)
    return q_tile, d_out_tile, load_stats(inputs.stats, inputs.deltas, row_index(shape, span, head, rows), real)


@triton.jit
def load_key_side(
    inputs: Inputs, span: Span, kv_head: tl.tensor, first_key: tl.tensor, config: tl.constexpr, MASKED: tl.constexpr
) -> tuple:
    k_tile = load_keys(inputs.k, None, span, kv_head, first_key, MASKED, config.qk_dim, config.qk_width, config)
    return k_tile, load_keys(inputs.v, None, span, kv_head, first_key, MASKED, config.v_dim, config.v_width, config)


@triton.jit
def tile_gradients(
    query_side: tl.tuple,
    key_side: tl.tuple,
    queries: Queries,
    keys: tl.tensor,
    block: Block,
    rule: Rule,
    shape: Shape,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> TileGradients:
    q_tile, d_out_tile, stats = query_side
    k_tile, v_tile = key_side
    if config.by_keys:
        products = tl.dot(k_tile, q_tile.T, input_precision=config.precision)
        d_weights = tl.dot(v_tile, d_out_tile.T, input_precision=config.precision)
        rounded, remainder, delta = stats[0][None, :], stats[1][None, :], stats[2][None, :]
    else:
        products = tl.dot(q_tile, k_tile.T, input_precision=config.precision)
        d_weights = tl.dot(d_out_tile, v_tile.T, input_precision=config.precision)
        rounded, remainder, delta = stats[0][:, None], stats[1][:, None], stats[2][:, None]
    scaled = products * rule.factor
    scores, slope = score_block(scaled, rule, shape, queries, keys, block, config, MASKED)
    weights = tl.exp2((scores - rounded) - remainder)
    dropped = weights
    if rule.dropout is not None:
        kept = is_kept(rule.dropout, queries.sequence, queries.head, queries.rows, keys)
        factors = tl.where(kept, rule.dropout.keep_scale, 0.0)
        dropped, d_weights = weights * factors, d_weights * factors
    d_scores = weights * (d_weights - delta)
    return TileGradients(scaled, dropped, d_scores, times_slope(d_scores, slope, config))


@triton.jit
def key_sweep_kernel(
    dk: View, dv: View, schedule: Schedule, inputs: Inputs, shape: Shape, rule: Rule, config: tl.constexpr
) -> None:
    """dK and dV of a tile of keys. Scores are transposed, so that they feed both products from registers."""
    if tl.program_id(0) >= ticket_count(schedule, shape, config.keys, BY_KEYS=True):
        return
    sequence, share, rank, span = tile_of(tl.program_id(0), schedule, shape, config.keys, BY_KEYS=True)
    heads_per_share, first_key = shape.heads // schedule.heads, rank * config.keys
    keys = first_key + tl.arange(0, config.keys)
    key_side = load_key_side(inputs, span, share * heads_per_share // shape.group, first_key, config, MASKED=True)
    if rule.masks.lists is None:
        last_key = tl.minimum(first_key + config.keys, span.k_length) - 1
        walk = band_walk(band_of_queries(shape, span), first_key, last_key, config.rows)
        # Keys past the end must be masked in every block.
        whole_stop = tl.where(first_key + config.keys > span.k_length, walk.whole_start, walk.whole_stop)
        walk = Walk(walk.start, walk.whole_start, whole_stop, walk.stop, walk.entries)
    else:
        walk = stored_walk(rule.masks.lists, sequence, share, rank)

    dk_tile = tl.zeros([config.keys, config.qk_width], tl.float32)
    dv_tile = tl.zeros([config.keys, config.v_width], tl.float32)
    for head in range(share * heads_per_share, (share + 1) * heads_per_share):
        hidden = hides_all(rule, Queries(sequence, span, head, first_key), keys, config)
        for MASKED in tl.static_range(2):
            for step in range(tl.where(hidden, 0, run_length(walk, MASKED))):
                block = block_in_run(walk, step, MASKED)
                first_row = block.number * config.rows
                queries = Queries(sequence, span, head, first_row + tl.arange(0, config.rows)[None, :])
                query_side = load_query_side(inputs, shape, span, head, first_row, config, MASKED)
                found = tile_gradients(query_side, key_side, queries, keys[:, None], block, rule, shape, config, MASKED)
                q_tile, d_out_tile = query_side[0], query_side[1]
                dv_tile = plus_product(dv_tile, found.weights.to(q_tile.dtype), d_out_tile, config)
                dk_tile = plus_product(dk_tile, found.d_products.to(q_tile.dtype), q_tile, config)
    real, first = keys < span.k_length, span.k_start + first_key
    store_rows(dk, run_of_rows(dk, span.kv_row, share, first, config.keys), real, dk_tile * rule.scale, config.qk_dim)
    store_rows(dv, run_of_rows(dv, span.kv_row, share, first, config.keys), real, dv_tile, config.v_dim)


@triton.jit
def query_sweep_kernel(
    dq: View, schedule: Schedule, inputs: Inputs, shape: Shape, rule: Rule, config: tl.constexpr
) -> None:
    """dQ of a tile of queries."""
    if tl.program_id(0) >= ticket_count(schedule, shape, config.rows, BY_KEYS=False):
        return
    sequence, head, rank, span = tile_of(tl.program_id(0), schedule, shape, config.rows, BY_KEYS=False)
    first_row = (tl.cdiv(span.q_length, config.rows) - 1 - rank) * config.rows
    rows = first_row + tl.arange(0, config.rows)
    queries = Queries(sequence, span, head, rows[:, None])
    query_side = load_query_side(inputs, shape, span, head, first_row, config, MASKED=True)
    walk = walk_of_queries(queries, first_row, rule, shape, config)

    dq_tile = tl.zeros([config.rows, config.qk_width], tl.float32)
    for MASKED in tl.static_range(2):
        for step in range(run_length(walk, MASKED)):
            block = block_in_run(walk, step, MASKED)
            first_key = block.number * config.keys
            keys = first_key + tl.arange(0, config.keys)[None, :]
            key_side = load_key_side(inputs, span, head // shape.group, first_key, config, MASKED)
            found = tile_gradients(query_side, key_side, queries, keys, block, rule, shape, config, MASKED)
            dq_tile = plus_product(dq_tile, found.d_products.to(key_side[0].dtype), key_side[0], config)
    dq_rows = run_of_rows(dq, span.q_row, head, span.q_start + first_row, config.rows)
    store_rows(dq, dq_rows, rows < span.q_length, dq_tile * rule.scale, config.qk_dim)
