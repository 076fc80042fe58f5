"""The serving kernel for ordinary head dims: a loading warpgroup, and two that compute 64 packed rows each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.gather import await_widened
from tilewise._kernels.gluon.key_source import KeyRings, both_moved
from tilewise._kernels.gluon.lazy_softmax import lazy_step
from tilewise._kernels.gluon.rings import (
    Ring,
    acquire,
    await_full,
    matrices,
    moved,
    new_ring,
    release,
    slot_of,
    vectors,
)
from tilewise._kernels.gluon.softmax import Softmax, before_any_block
from tilewise._kernels.shared.pieces import Outputs, Piece, read_piece
from tilewise._kernels.shared.ranges import as_float16
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.sources import KeySource
from tilewise._kernels.shared.versions import reinterpret, sync_partition
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import block_count
from tilewise._kernels.sm90.products import (
    ROWS,
    accumulator_layout,
    as_operand,
    blank,
    finish_output,
    new_output,
    scaled_output,
    start_output,
    start_scores,
)
from tilewise._kernels.sm90.serving.dealing import Step, first_hand, new_mailbox, next_hand
from tilewise._kernels.sm90.serving.grouped_loader import Feeds, first_row_for, load_pieces
from tilewise._kernels.sm90.serving.results import close_piece, store_output
from tilewise._kernels.sm90.serving.scoring import score_block, sight_of


@gluon.jit
def grouped_kernel(step: Step, q: View, source: KeySource, outputs: Outputs, rule: Rule, config: gl.constexpr) -> None:
    OF_QUERIES: gl.constexpr = q.base.dtype.element_ty
    OF_KEYS: gl.constexpr = gl.float16 if config.rescales_queries else OF_QUERIES
    first = new_ring(matrices(OF_QUERIES, 1, ROWS, config.qk_width), 1, 1, 1)
    second = new_ring(matrices(OF_QUERIES, 1, ROWS, config.qk_width), 1, 1, 1)
    keys = new_ring(matrices(OF_KEYS, config.key_slots, config.keys, config.qk_width), config.key_slots, 1, 2)
    values = new_ring(matrices(OF_KEYS, config.value_slots, config.keys, config.v_width), config.value_slots, 1, 2)
    key_scales = (vectors(gl.float32, config.key_slots, config.keys),) if config.k_groups else ()
    feeds = Feeds(new_mailbox(2), (first, second), KeyRings(keys, values), key_scales)
    ptx.await_earlier_kernels()
    gl.warp_specialize(
        [
            (_worker, (step, feeds, outputs, rule, 0, config)),
            (_worker, (step, feeds, outputs, rule, 1, config)),
            (load_pieces, (step, q, source, feeds, config)),
        ],
        [4, 4],
        [config.worker_registers, config.loader_registers],
    )


@gluon.jit
def _worker(step: Step, feeds: Feeds, outputs: Outputs, rule: Rule, GROUP: gl.constexpr, config: gl.constexpr) -> None:
    hand, queries, rings = first_hand(step, feeds.mailbox), feeds.queries[GROUP], feeds.rings
    while hand.piece < hand.total:
        piece = read_piece(step.table, hand.piece, config.packed)
        blocks = ptx.uniform(block_count(piece.walk))
        first_row = first_row_for(hand, GROUP)
        if first_row < ptx.uniform(piece.rows):
            out, state = _attend(piece, first_row, blocks, queries, rings, feeds.key_scales, step, rule, config)
            # Read again, so that it holds no registers meanwhile.
            piece = read_piece(step.table, hand.piece, config.packed)
            factors = close_piece(state.row_max, state.lane_sums, piece, outputs, step.shape, rule, first_row, config)
            store_output(out, factors, piece, outputs, step.shape, first_row, 0, config)
            queries = moved(queries, 1)
        else:
            _pass_over(rings, blocks)
        hand, rings = next_hand(hand), both_moved(rings, blocks)


@gluon.jit
def _pass_over(rings: KeyRings, blocks: gl.tensor) -> None:
    for _ in range(blocks):
        await_full(rings.k)
        release(rings.k)
        await_full(rings.v)
        release(rings.v)
        rings = both_moved(rings, 1)


@gluon.jit
def _take_queries(queries: Ring, config: gl.constexpr) -> tuple:
    """As the left operand of the scores, and what each row has been divided by."""
    SCORES: gl.constexpr = accumulator_layout(config.keys)
    tile, units = acquire(queries), 1.0
    if config.rescales_queries:
        loaded, units = as_float16(tile.load(gl.DotOperandLayout(0, SCORES, 2)))
        units = gl.convert_layout(units, gl.SliceLayout(1, SCORES), assert_trivial=True)
        tile = reinterpret(tile, gl.float16, tile.shape, tile.layout)
        tile.store(loaded)
        fence_async_shared()
        sync_partition()
    return tile, units


@gluon.jit
def _times_key_scales(products: gl.tensor, key_scales: gl.tuple, keys: Ring) -> gl.tensor:
    if len(key_scales) > 0:
        products *= key_scales[0].index(slot_of(keys)).load(gl.SliceLayout(0, products.type.layout))[None, :]
    return products


@gluon.jit
def _attend(
    piece: Piece,
    first_row: gl.tensor,
    blocks: gl.tensor,
    queries: Ring,
    rings: KeyRings,
    key_scales: gl.tuple,
    step: Step,
    rule: Rule,
    config: gl.constexpr,
) -> tuple:
    """From the last block down. Each block's product with V runs behind the next one's softmax."""
    query_tile, units = _take_queries(queries, config)
    sight = sight_of(piece, step, rule, units, blank(config.keys), first_row)
    last, out = ptx.uniform(piece.walk.stop) - 1, new_output(config.v_first, config.v_rest)

    await_widened((rings.k,), config)
    pending = start_scores(query_tile, acquire(rings.k), config.qk_first, config.qk_rest)
    products = _times_key_scales(warpgroup_mma_wait(0, deps=[pending]), key_scales, rings.k)
    release(rings.k)
    tile, factors = score_block(products, last, sight, rule, config)
    row_max, lane_sums = before_any_block(tile)
    state = lazy_step(tile, factors, row_max, lane_sums, config.tolerance)[0]
    weights = as_operand(state.weights, out[0], rings.v.slots.dtype)
    for index in range(1, blocks):
        keys, values = moved(rings.k, index), moved(rings.v, index - 1)
        await_widened((values, keys), config)
        pending = start_scores(query_tile, acquire(keys), config.qk_first, config.qk_rest)
        pending_out = start_output(weights, acquire(values), out)
        products = _times_key_scales(warpgroup_mma_wait(len(out), deps=[pending]), key_scales, keys)
        release(keys)
        tile, factors = score_block(products, last - index, sight, rule, config)
        state, correction, rose = lazy_step(tile, factors, state.row_max, state.lane_sums, config.tolerance)
        # ptxas hoists the wait for the output above the softmax unless a branch stands between them.
        state = Softmax(ptx.pin(state.weights), state.row_max, state.lane_sums)
        await_full(values)
        out = finish_output(pending_out)
        release(values)
        if rose:
            out = scaled_output(out, correction)
        weights = as_operand(state.weights, out[0], values.slots.dtype)

    values = moved(rings.v, blocks - 1)
    await_widened((values,), config)
    pending_out = start_output(weights, acquire(values), out)
    release(queries)
    out = finish_output(pending_out)
    release(values)
    return out, state
