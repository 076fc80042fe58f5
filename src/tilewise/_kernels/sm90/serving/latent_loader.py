"""The loading warpgroup of the latent kernel. A piece's queries go through the rings first, as if they were a block."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import gather, ptx
from tilewise._kernels.gluon.lookups import (
    Finder,
    Lookup,
    first_lookup,
    next_lookup,
    offsets_of_keys,
    offsets_of_queries,
)
from tilewise._kernels.gluon.rings import (
    Ring,
    alongside,
    await_empty,
    await_full,
    current,
    moved,
    new_ring,
    publish,
    release,
    slot_of,
)
from tilewise._kernels.shared.pieces import Piece, read_piece
from tilewise._kernels.shared.sources import Indices, KeySource
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import block_count
from tilewise._kernels.sm90.products import ROWS
from tilewise._kernels.sm90.serving.dealing import Hand, Step, deal, first_hand

# One product of 256 columns would need more registers than a warpgroup of this kernel can have.
HALF, QUARTER, ROTARY = gl.constexpr(256), gl.constexpr(128), gl.constexpr(64)
# One more than the right ring's, since a block's flags are written before its slot is free.
PRESENT_SLOTS = gl.constexpr(4)


class Blocks(NamedTuple):
    """The two halves of a block's values. Its `rotary` columns, and which keys are `present`, go with the right one."""

    left: Ring
    right: Ring
    rotary: Any
    present: Any


class Quarters(NamedTuple):
    """Half a block of FP8 values, on its way to the warpgroup that widens and sums it. Each quarter has a slot."""

    ring: Ring
    staging: gather.Staging


class Latent(NamedTuple):
    """Queries or keys. The rotary columns lie behind the 512 of the `front`, or for `qv` in a tensor of their own."""

    front: View
    rotary: View


@gluon.jit
def advanced(blocks: Blocks, turns: gl.tensor) -> Blocks:
    left = moved(blocks.left, turns)
    return Blocks(left, alongside(blocks.right, left), blocks.rotary, blocks.present)


@gluon.jit
def rotary_of(blocks: Blocks) -> gl.shared_memory_descriptor:
    return blocks.rotary.index(slot_of(blocks.right))


@gluon.jit
def present_in(blocks: Blocks) -> gl.shared_memory_descriptor:
    return blocks.present.index(blocks.right.turn & (PRESENT_SLOTS - 1))


@gluon.jit
def new_quarters(values: View, config: gl.constexpr) -> Quarters:
    staging = gather.new_staging(values, 2, QUARTER, min(config.v_groups, 1), config)
    return Quarters(new_ring(staging.rows, 2, 1, 1), staging)


@gluon.jit
def widen_half(target: Ring, quarters: Quarters, earlier: gl.tensor, config: gl.constexpr) -> None:
    await_empty(target)
    for quarter in gl.static_range(2):
        staged = moved(quarters.ring, 2 * earlier + quarter)
        await_full(staged)
        gather.widen(current(target).slice(quarter * QUARTER, QUARTER, dim=1), quarters.staging, staged.turn, config)
        release(staged)
    publish(target)


@gluon.jit
def load_pieces(
    step: Step,
    q: View,
    qv: View,
    source: KeySource,
    indices: Indices,
    mailbox: Ring,
    blocks: Blocks,
    halves: gl.tuple,
    config: gl.constexpr,
) -> None:
    finder, hand = Finder(step.shape, source.pages, indices), first_hand(step, mailbox)
    queries = Latent(q if config.first_rotary else qv, q)
    keys = Latent(source.k if config.first_rotary else source.v, source.k)
    if config.staged_blocks:
        stagings = halves[0], halves[1], gather.new_staging(keys.rotary, 1, ROTARY, 0, config)
    while hand.piece < hand.total:
        piece = read_piece(step.table, hand.piece, config.packed)
        lookup = first_lookup(finder, piece, config)
        if config.staged_blocks:
            blocks = _stage_keys(piece, lookup, finder, hand, queries, keys, source.v_scales, blocks, stagings, config)
        else:
            blocks = _load_queries(piece, finder, queries, blocks, config)
            blocks = _copy_keys(piece, lookup, finder, keys, blocks, config)
        hand = deal(hand, step)


@gluon.jit
def _copy(rows: Latent, offsets: gl.tensor, rotary_offsets: gl.tensor, blocks: Blocks, config: gl.constexpr) -> Blocks:
    gather.copy_rows(current(blocks.right), rows.front, offsets, HALF, HALF)
    gather.copy_rows(rotary_of(blocks), rows.rotary, rotary_offsets, config.first_rotary, config.rotary_dim)
    gather.publish_on_arrival(blocks.right)
    gather.gather_into(blocks.left, rows.front, offsets, 0, HALF)
    return advanced(blocks, 1)


@gluon.jit
def _load_queries(piece: Piece, finder: Finder, queries: Latent, blocks: Blocks, config: gl.constexpr) -> Blocks:
    offsets = offsets_of_queries(queries.front, piece, finder.shape, 0, ROWS)
    await_empty(blocks.right)
    # With FP8, this ring expects a second writer.
    if config.staged_blocks:
        publish(blocks.right)
    return _copy(queries, offsets, offsets_of_queries(queries.rotary, piece, finder.shape, 0, ROWS), blocks, config)


@gluon.jit
def _copy_keys(
    piece: Piece, upcoming: Lookup, finder: Finder, keys: Latent, blocks: Blocks, config: gl.constexpr
) -> Blocks:
    for _ in range(ptx.uniform(block_count(piece.walk))):
        lookup, upcoming = upcoming, next_lookup(upcoming, finder, piece, config)
        offsets = offsets_of_keys(keys.front, lookup, finder, piece, config)
        _say_which_are_present(piece, lookup, blocks, config)
        await_empty(blocks.right)
        blocks = _copy(keys, offsets, offsets_of_keys(keys.rotary, lookup, finder, piece, config), blocks, config)
    return blocks


@gluon.jit
def _say_which_are_present(piece: Piece, lookup: Lookup, blocks: Blocks, config: gl.constexpr) -> None:
    if config.chosen:
        present_in(blocks).store((lookup.keys < piece.span.k_length).to(gl.int8))


@gluon.jit
def blocks_before(blocks: Blocks, hand: Hand) -> gl.tensor:
    """How many blocks of keys came before the one at this turn. Each piece so far has spent a turn on its queries."""
    return blocks.left.turn - hand.mailbox.turn - 1


@gluon.jit
def _stage_keys(
    piece: Piece,
    upcoming: Lookup,
    finder: Finder,
    hand: Hand,
    queries: Latent,
    keys: Latent,
    scales: View,
    blocks: Blocks,
    stagings: gl.tuple,
    config: gl.constexpr,
) -> Blocks:
    """Widening is slow for one warpgroup, so this one does only the rotary columns."""
    blocks = _load_queries(piece, finder, queries, blocks, config)
    for index in range(ptx.uniform(block_count(piece.walk))):
        lookup, upcoming = upcoming, next_lookup(upcoming, finder, piece, config)
        rotary_offsets = offsets_of_keys(keys.rotary, lookup, finder, piece, config)
        gather.stage_rows(stagings[2], index, keys.rotary, rotary_offsets, config.first_rotary, config.rotary_dim)
        gather.end_stage()
        offsets = offsets_of_keys(keys.front, lookup, finder, piece, config)
        for quarter in gl.static_range(2):
            for side in gl.static_range(2):
                ring, staging = (
                    moved(stagings[side].ring, 2 * blocks_before(blocks, hand) + quarter),
                    stagings[side].staging,
                )
                await_empty(ring)
                gather.stage_rows(staging, ring.turn, keys.front, offsets, side * HALF + quarter * QUARTER, QUARTER)
                if config.v_groups:
                    scale_offsets = offsets_of_keys(scales, lookup, finder, piece, config)
                    gather.stage_scales(
                        staging, ring.turn, scales, scale_offsets, (2 * side + quarter) * config.v_groups // 4
                    )
                gather.publish_on_arrival(ring)
        _say_which_are_present(piece, lookup, blocks, config)
        gather.await_stages(0)
        await_empty(blocks.right)
        gather.widen(rotary_of(blocks), stagings[2], index, config)
        publish(blocks.right)
        blocks = advanced(blocks, 1)
    return blocks
