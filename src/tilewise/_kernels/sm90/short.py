"""The forward kernel for short sequences: one warpgroup takes 64 queries, and loads for itself.

With few keys, what runs once for each tile sets the speed. In the persistent kernel that is long, and each warpgroup
fetches a copy of its own. Here it is short, and the several programs on an SM share it and hide each other's waits.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma_wait

from tilewise._kernels.shared.blocks import Shape, band_of_keys, block_of, visible_blocks
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.shared.schedule import Tile
from tilewise._kernels.shared.sequences import Span
from tilewise._kernels.shared.statistics import Stats, row_index, store_stats
from tilewise._kernels.shared.versions import sync_partition
from tilewise._kernels.shared.views import View
from tilewise._kernels.sm90 import ptx, softmax
from tilewise._kernels.sm90.pipeline import (
    ROWS,
    Ring,
    acquire,
    as_matrix,
    barriers,
    load_tile,
    slot_of,
    tile_buffers,
)
from tilewise._kernels.sm90.products import (
    finish_output,
    new_output,
    scaled_output,
    start_output,
    start_scores,
    with_rows_like,
)
from tilewise._kernels.sm90.scoring import Rows, capped, edge_scores, row_numbers, where_kept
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
    rows, kv_head = _own_rows(shape)
    sequence, head = rows.tile.sequence, rows.tile.head
    blocks = visible_blocks(rows.band, rows.first, rows.first + ROWS - 1, config.keys)
    count = blocks.stop - blocks.start

    queries = tile_buffers(q, 1, ROWS, config.qk_width).index(0)
    full = barriers(config.key_slots, 1)
    # A slot's keys and values arrive together, and the first slot's with the queries.
    keys = Ring(tile_buffers(k, config.key_slots, config.keys, config.qk_width), full, full)
    values = tile_buffers(v, config.key_slots, config.keys, config.v_width)
    fence_async_shared()
    corner = (sequence, kv_head, blocks.start * config.keys)
    if count > 0:
        _fill(keys, values, 0, k, v, corner, q.block_type.nbytes)
        load_tile(q, (sequence, head, rows.first), 0, full.index(0), queries)
    for turn in range(1, gl.minimum(count, config.key_slots)):
        _fill(keys, values, turn, k, v, corner, 0)

    out = new_output(config.v_first, config.v_rest)
    row_max, lane_sums = softmax.before_any_block(config.keys, q.dtype.primitive_bitwidth)
    q_factor = scaled_by(rule.factor, rule.q_scale, sequence, head, rows.first)
    for turn in range(count):
        block = blocks.start + turn
        pending = start_scores(as_matrix(queries), acquire(keys, turn), config.qk_first, config.qk_rest)
        factor = scaled_by(q_factor, rule.k_scale, sequence, kv_head, block * config.keys)
        products, factor, _ = capped(warpgroup_mma_wait(0, deps=[pending]), factor, rule)
        scores = products * factor
        if rule.slopes is not None or (block >= blocks.whole_stop) | (block < blocks.whole_start):
            scores = edge_scores(scores, rule, rows, block * config.keys, False, config.windowed)
        row_max, lane_sums, correction = softmax.raise_maximum(scores, row_max, lane_sums)
        state, _ = softmax.optimistic_step(scores, 1.0, row_max, lane_sums)
        lane_sums, out = state.lane_sums, scaled_output(out, correction)
        weights = where_kept(state.weights, scores, rule, rows, block * config.keys, False)
        weights = ptx.as_operand(weights, out[0], v.dtype)
        out = finish_output(start_output(weights, as_matrix(values.index(slot_of(keys, turn))), out))
        if turn + config.key_slots < count:
            sync_partition()
            _fill(keys, values, turn + config.key_slots, k, v, corner, 0)

    out, row_max, row_sum = with_rows_like(out, row_max, gl.sum(lane_sums, 1))
    inverse, row_max, row_sum = softmax.finish_rows(row_max, row_sum, rule, sequence, head)
    out, positions = scaled_output(out, inverse), rows.first + row_numbers(out[0])
    wanted = positions < shape.q_length
    for index in gl.static_range(len(out)):
        store_rows(out_view, sequence, head, rows.first, wanted, out[index], config.v_dim, index * config.v_first)
    store_stats(stats, row_index(shape, rows.tile.span, head, positions), wanted, row_max, row_sum)


@gluon.jit
def _own_rows(shape: Shape) -> tuple:
    """This program's queries, and their key head. A head's last tile, the dearest under a causal mask, goes first."""
    tiles = block_of(shape.q_length + (ROWS - 1), ROWS)
    flat_head = _quotient(gl.program_id(0), tiles)
    sequence, rank = _quotient(flat_head, shape.heads), gl.program_id(0) - flat_head * tiles
    head = flat_head - sequence * shape.heads
    span = Span(sequence, rank * 0, shape.q_length, sequence, rank * 0, shape.k_length)
    band = band_of_keys(shape, shape.q_length, shape.k_length)
    return Rows(Tile(sequence, head, rank, span), band, (tiles - 1 - rank) * ROWS), _quotient(head, shape.group)


@gluon.jit
def _quotient(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)


@gluon.jit
def _fill(
    keys: Ring,
    values: gl.shared_memory_descriptor,
    turn: gl.tensor,
    k: gl.base_value,
    v: gl.base_value,
    corner: gl.tuple,
    OTHER_BYTES: gl.constexpr,
) -> None:
    slot, first_key = slot_of(keys, gl.to_tensor(turn)), turn * k.block_shape[2]
    full = keys.full.index(slot)
    mbarrier.expect(full, k.block_type.nbytes + v.block_type.nbytes + OTHER_BYTES)
    load_tile(k, corner, first_key, full, keys.slots.index(slot))
    load_tile(v, corner, first_key, full, values.index(slot))
