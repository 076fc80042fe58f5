"""The serving kernel for latent attention: a loading warpgroup, one that scores, and two that each sum half the output.

The scorer holds 320 columns of its queries in registers, which leaves shared memory room for two and a half blocks. It
puts a block's weights where that block's rotary columns were. A block's right half is scored first and summed last, so
it has the third slot. From an FP8 cache, each summer also widens its half, a block ahead.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.gather import await_widened
from tilewise._kernels.gluon.lazy_softmax import lazy_step
from tilewise._kernels.gluon.rings import (
    Ring,
    acquire,
    await_empty,
    await_full,
    current,
    held_at,
    matrices,
    moved,
    new_ring,
    publish,
    publish_if,
    release,
    unreleased_ring,
    vectors,
)
from tilewise._kernels.gluon.softmax import before_any_block
from tilewise._kernels.shared.pieces import Outputs, read_piece
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.sources import Indices, KeySource
from tilewise._kernels.shared.versions import sync_partition
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import block_count
from tilewise._kernels.sm90.products import ROWS, accumulator_layout, blank, finish_output, new_output, scaled_output
from tilewise._kernels.sm90.serving.dealing import Step, first_hand, new_mailbox, next_hand
from tilewise._kernels.sm90.serving.latent_loader import (
    HALF,
    PRESENT_SLOTS,
    QUARTER,
    ROTARY,
    Blocks,
    advanced,
    blocks_before,
    load_pieces,
    new_quarters,
    present_in,
    rotary_of,
    widen_half,
)
from tilewise._kernels.sm90.serving.results import close_piece, store_output
from tilewise._kernels.sm90.serving.scoring import score_block, score_chosen, sight_of


class Handover(NamedTuple):
    """From the scorer to the others: each block's corrections, and at a piece's end the rows' `closing` factors.

    Both sides read the same corrections, but the right one may be told later. Its product then runs during the next
    block's softmax, when the tensor cores would be idle.
    """

    left: Ring
    right: Ring
    closing: Ring


@gluon.jit
def latent_kernel(
    step: Step,
    q: View,
    qv: View,
    source: KeySource,
    indices: Indices,
    outputs: Outputs,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = q.base.dtype.element_ty
    SLOTS: gl.constexpr = config.key_slots
    left = new_ring(matrices(DTYPE, config.value_slots, config.keys, HALF), config.value_slots, 1, 1)
    right = new_ring(matrices(DTYPE, SLOTS, config.keys, HALF), SLOTS, 2 if config.staged_blocks else 1, 2)
    present = vectors(gl.int8, PRESENT_SLOTS, config.keys)
    blocks = Blocks(left, right, matrices(DTYPE, SLOTS, config.keys, ROTARY), present)
    corrections, closing = vectors(gl.float32, SLOTS, ROWS), new_ring(vectors(gl.float32, 1, ROWS), 1, 1, 2)
    handover = Handover(unreleased_ring(corrections, SLOTS, 1), unreleased_ring(corrections, SLOTS, 1), closing)
    mailbox, left_queries = new_mailbox(3), matrices(DTYPE, 1, ROWS, HALF)
    halves = (new_quarters(source.v, config), new_quarters(source.v, config)) if config.staged_blocks else ()
    ptx.await_earlier_kernels()
    gl.warp_specialize(
        [
            (_scorer, (step, mailbox, blocks, left_queries, handover, outputs, rule, config)),
            (_summer, (step, mailbox, blocks, halves, handover.left, closing, outputs, 0, config)),
            (_summer, (step, mailbox, blocks, halves, handover.right, closing, outputs, 1, config)),
            (load_pieces, (step, q, qv, source, indices, mailbox, blocks, halves, config)),
        ],
        [4, 4, 4],
        [config.worker_registers, config.worker_registers, config.loader_registers],
    )


@gluon.jit
def _take_queries(blocks: Blocks, left_queries: gl.shared_memory_descriptor, config: gl.constexpr) -> tuple:
    """The summers pass over these slots, so the scorer lets go of them for both."""
    OPERAND: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(config.keys), 2)
    left_queries.index(0).store(acquire(blocks.left).load(OPERAND))
    fence_async_shared()
    release(blocks.left)
    right, rotary = acquire(blocks.right).load(OPERAND), rotary_of(blocks).load(OPERAND)
    right, rotary = ptx.pin_pairs(right), ptx.pin_pairs(rotary)
    release(blocks.right)
    release(blocks.right)
    return right, rotary


@gluon.jit
def _start_scores(
    queries: gl.tuple, left_queries: gl.shared_memory_descriptor, blocks: Blocks, config: gl.constexpr
) -> gl.base_value:
    await_widened((blocks.right, blocks.left), config)
    right = acquire(blocks.right).permute([1, 0])
    pending = warpgroup_mma(queries[0], right, blank(config.keys), use_acc=False, is_async=True)
    pending = warpgroup_mma(queries[1], rotary_of(blocks).permute([1, 0]), pending, is_async=True)
    return warpgroup_mma(left_queries, acquire(blocks.left).permute([1, 0]), pending, is_async=True)


@gluon.jit
def _scorer(
    step: Step,
    mailbox: Ring,
    blocks: Blocks,
    left_queries: gl.shared_memory_descriptor,
    handover: Handover,
    outputs: Outputs,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    hand, to_left, closing = first_hand(step, mailbox), handover.left, handover.closing
    while hand.piece < hand.total:
        piece = read_piece(step.table, hand.piece, config.packed)
        sight = sight_of(piece, step, rule, 1.0, blank(config.keys), 0)
        last, count = ptx.uniform(piece.walk.stop) - 1, ptx.uniform(block_count(piece.walk))
        queries = _take_queries(blocks, left_queries, config)
        blocks = advanced(blocks, 1)
        row_max, lane_sums = before_any_block(blank(config.keys))
        for index in range(count):
            pending = _start_scores(queries, held_at(left_queries, 0, index), blocks, config)
            if config.staggers:
                publish_if(moved(handover.right, to_left.turn - 1), index > 0)
            products = warpgroup_mma_wait(0, deps=[pending])
            if config.chosen:
                tile, factors = score_chosen(products, present_in(blocks), sight, rule)
            else:
                tile, factors = score_block(products, last - index, sight, rule, config)
            state, correction, _ = lazy_step(tile, factors, row_max, lane_sums, config.tolerance)
            row_max, lane_sums = state.row_max, state.lane_sums
            # Every warp's product must have read the rotary columns.
            sync_partition()
            rotary_of(blocks).store(state.weights.to(blocks.rotary.dtype))
            current(to_left).store(correction)
            fence_async_shared()
            publish(to_left)
            if not config.staggers:
                publish(moved(handover.right, to_left.turn))
            blocks, to_left = advanced(blocks, 1), moved(to_left, 1)
        if config.staggers:
            publish(moved(handover.right, to_left.turn - 1))

        piece = read_piece(step.table, hand.piece, config.packed)
        factors_left = close_piece(row_max, lane_sums, piece, outputs, step.shape, rule, 0, config)
        await_empty(closing)
        current(closing).store(factors_left)
        publish(closing)
        hand, closing = next_hand(hand), moved(closing, 1)


@gluon.jit
def _summer(
    step: Step,
    mailbox: Ring,
    blocks: Blocks,
    halves: gl.tuple,
    corrections: Ring,
    closing: Ring,
    outputs: Outputs,
    SIDE: gl.constexpr,
    config: gl.constexpr,
) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(QUARTER))
    hand = first_hand(step, mailbox)
    while hand.piece < hand.total:
        count = ptx.uniform(block_count(read_piece(step.table, hand.piece, config.packed).walk))
        blocks = advanced(blocks, 1)
        if config.staged_blocks:
            widen_half(blocks.right if SIDE else blocks.left, halves[SIDE], blocks_before(blocks, hand), config)
        out = new_output(QUARTER, QUARTER)
        for index in range(count):
            if config.staged_blocks and index + 1 < count:
                ahead = advanced(blocks, 1)
                widen_half(ahead.right if SIDE else ahead.left, halves[SIDE], blocks_before(ahead, hand), config)
            await_full(corrections)
            correction = current(corrections).load(BY_ROW)
            if ptx.any_in_warp(correction != 1.0):
                out = scaled_output(out, correction)
            weights, values = rotary_of(blocks), current(blocks.right if SIDE else blocks.left)
            first = warpgroup_mma(weights, values.slice(0, QUARTER, dim=1), out[0], is_async=True)
            second = warpgroup_mma(weights, values.slice(QUARTER, QUARTER, dim=1), out[1], is_async=True)
            out = finish_output((first, second))
            if SIDE == 0:
                release(blocks.left)
            release(blocks.right)
            blocks, corrections = advanced(blocks, 1), moved(corrections, 1)

        await_full(closing)
        factors = current(closing).load(BY_ROW)
        release(closing)
        piece = read_piece(step.table, hand.piece, config.packed)
        store_output(out, factors, piece, outputs, step.shape, 0, SIDE * HALF, config)
        hand, closing = next_hand(hand), moved(closing, 1)
