"""The forward kernel for short sequences: one warpgroup takes 64 queries, and loads for itself.

With few keys, what runs once for each tile sets the speed. In the persistent kernel that is long, and each warpgroup
fetches a copy of its own. Here it is short, and the several programs on an SM share it and hide each other's waits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from tilewise._kernels.gluon import softmax
from tilewise._kernels.gluon.descriptors import Port, load_tile
from tilewise._kernels.gluon.fragments import row_numbers
from tilewise._kernels.gluon.key_source import KeyPlace, KeyRings, KeySource, both_moved, fill_together
from tilewise._kernels.gluon.rings import Ring, acquire, as_matrix, slot_of, tile_buffers, unreleased_ring
from tilewise._kernels.gluon.scoring import Rows, factor_of_queries, fetch, finished, score_block, where_kept
from tilewise._kernels.shared.band import band_of_keys
from tilewise._kernels.shared.extents import Shape, dense_span
from tilewise._kernels.shared.integers import block_of, quotient
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.statistics import Stats, row_index, store_stats
from tilewise._kernels.shared.versions import sync_partition
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import band_walk, block_at, block_count, cursor_at, step_up
from tilewise._kernels.sm90.products import (
    ROWS,
    as_operand,
    blank,
    finish_output,
    new_output,
    scaled_output,
    start_output,
    start_scores,
    with_rows_like,
)
from tilewise._kernels.sm90.stores import store_rows


@gluon.jit
def short_kernel(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    out_view: View,
    stats: Stats,
    shape: Shape,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    rows = _own_rows(shape, rule)
    walk = band_walk(rows.band, rows.first, rows.first + ROWS - 1, config.keys)
    source, place = KeySource(Port(k, None), Port(v, None), None), KeyPlace(rows.span, rows.kv_head)

    # A slot's keys and values arrive together, and the first slot's with the queries.
    queries = tile_buffers(q, 1, ROWS, config.qk_width).index(0)
    keys = unreleased_ring(tile_buffers(k, config.key_slots, config.keys, config.qk_width), config.key_slots, 1)
    values = Ring(tile_buffers(v, config.key_slots, config.keys, config.v_width), keys.full, keys.empty, keys.turn)
    rings = KeyRings(keys, values)
    fence_async_shared()
    if block_count(walk) > 0:
        full = fill_together(rings, source, place, block_at(walk, walk.start), q.block_type.nbytes)
        load_tile(q, (rows.sequence, rows.head, rows.first), 0, full, queries)
    for ahead in range(1, gl.minimum(block_count(walk), config.key_slots)):
        fill_together(both_moved(rings, ahead), source, place, block_at(walk, walk.start + ahead), 0)

    out, like = new_output(config.v_first, config.v_rest), blank(config.keys, q.dtype.primitive_bitwidth)
    row_max, lane_sums = softmax.before_any_block(like)
    cursor = cursor_at(walk, walk.start)
    for step in range(block_count(walk)):
        cursor, block = step_up(cursor)
        pending = start_scores(as_matrix(queries), acquire(rings.k), config.qk_first, config.qk_rest)
        fetched = fetch(rule, rows, block, (), like, config)
        unfinished = score_block(warpgroup_mma_wait(0, deps=[pending]), fetched, rule, rows, block.masked, config)
        scores = finished(unfinished, fetched, rule, rows, config.has_masks or block.masked, config)
        row_max, lane_sums, correction = softmax.raise_maximum(scores, row_max, lane_sums)
        state, _ = softmax.optimistic_step(scores, 1.0, row_max, lane_sums)
        lane_sums, out = state.lane_sums, scaled_output(out, correction)
        weights = as_operand(where_kept(state.weights, scores, rule, rows, block, config), out[0], v.dtype)
        out = finish_output(start_output(weights, as_matrix(values.slots.index(slot_of(rings.v))), out))
        if step + config.key_slots < block_count(walk):
            sync_partition()
            fill_together(rings, source, place, block_at(walk, block.place + config.key_slots), 0)
        rings = both_moved(rings, 1)

    out, row_max, row_sum = with_rows_like(out, row_max, gl.sum(lane_sums, 1))
    inverse, row_max, row_sum = softmax.finish_rows(row_max, row_sum, rule, rows.sequence, rows.head)
    out, positions = scaled_output(out, inverse), rows.first + row_numbers(out[0])
    wanted = positions < shape.q_length
    for index in gl.static_range(len(out)):
        store_rows(
            out_view, rows.sequence, rows.head, rows.first, wanted, out[index], config.v_dim, index * config.v_first
        )
    store_stats(stats, row_index(shape, rows.span, rows.head, positions), wanted, row_max, row_sum)


@gluon.jit
def _own_rows(shape: Shape, rule: Rule) -> Rows:
    """A head's last tile, the dearest under a causal mask, goes first."""
    tiles = block_of(shape.q_length + (ROWS - 1), ROWS)
    flat_head = quotient(gl.program_id(0), tiles)
    sequence, rank = quotient(flat_head, shape.heads), gl.program_id(0) - flat_head * tiles
    head, first, span = flat_head - sequence * shape.heads, (tiles - 1 - rank) * ROWS, dense_span(shape, sequence)
    factor = factor_of_queries(rule, sequence, head, first)
    return Rows(sequence, head, quotient(head, shape.group), span, band_of_keys(shape, span), first, factor)
