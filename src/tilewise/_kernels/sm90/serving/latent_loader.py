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
from tilewise._kernels.gluon.rings import Ring, alongside, await_empty, current, moved, publish, slot_of
from tilewise._kernels.shared.pieces import Piece, read_piece
from tilewise._kernels.shared.sources import Indices, KeySource
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import block_count
from tilewise._kernels.sm90.products import ROWS
from tilewise._kernels.sm90.serving.dealing import Step, deal, first_hand

HALF, ROTARY = gl.constexpr(256), gl.constexpr(64)
# One more than the right ring's, since a staged block's flags are written a turn early.
PRESENT_SLOTS = gl.constexpr(4)


class Blocks(NamedTuple):
    """The two halves of a block's values. Its `rotary` columns, and which keys are `present`, go with the right one."""

    left: Ring
    right: Ring
    rotary: Any
    present: Any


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
def load_pieces(
    step: Step,
    q: View,
    qv: View,
    source: KeySource,
    indices: Indices,
    mailbox: Ring,
    blocks: Blocks,
    config: gl.constexpr,
) -> None:
    finder, hand = Finder(step.shape, source.pages, indices), first_hand(step, mailbox)
    queries = Latent(q if config.first_rotary else qv, q)
    keys = Latent(source.k if config.first_rotary else source.v, source.k)
    if config.staged_blocks:
        GROUPS: gl.constexpr = (config.v_groups + 1) // 2
        left = gather.new_staging(keys.front, HALF, GROUPS, config)
        right = gather.new_staging(keys.front, HALF, GROUPS, config)
        stagings = left, right, gather.new_staging(keys.rotary, ROTARY, 0, config)
    while hand.piece < hand.total:
        piece = read_piece(step.table, hand.piece, config.packed)
        lookup = first_lookup(finder, piece, config)
        if config.staged_blocks:
            blocks = _stage_and_widen(piece, lookup, finder, queries, keys, source.v_scales, blocks, stagings, config)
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
        if config.prefetches and upcoming.block >= piece.walk.start:
            offsets = offsets_of_keys(keys.front, upcoming, finder, piece, config)
            gather.prefetch_rows(
                keys.front, offsets, 2 * HALF + (config.rotary_dim if config.first_rotary else 0), config.prefetches
            )
    return blocks


@gluon.jit
def _say_which_are_present(piece: Piece, lookup: Lookup, blocks: Blocks, config: gl.constexpr) -> None:
    if config.chosen:
        present_in(blocks).store((lookup.keys < piece.span.k_length).to(gl.int8))


@gluon.jit
def _stage_and_widen(
    piece: Piece,
    lookup: Lookup,
    finder: Finder,
    queries: Latent,
    keys: Latent,
    scales: View,
    blocks: Blocks,
    stagings: gl.tuple,
    config: gl.constexpr,
) -> Blocks:
    """Each step widens a block and stages the next, half by half. The first only stages, and then loads the queries."""
    gl.static_assert(config.staged_blocks == 1)
    count = ptx.uniform(block_count(piece.walk))
    for index in range(count + 1):
        if index > 0:
            gather.await_oldest_stage(config)
            await_empty(blocks.right)
            gather.widen(rotary_of(blocks), stagings[2], index, config)
            gather.widen(current(blocks.right), stagings[1], index, config)
            publish(blocks.right)
        if index < count:
            offsets = offsets_of_keys(keys.rotary, lookup, finder, piece, config)
            gather.stage_rows(stagings[2], index, keys.rotary, offsets, config.first_rotary, config.rotary_dim)
            _stage_half(stagings[1], index, keys.front, scales, lookup, finder, piece, 1, config)
            _say_which_are_present(piece, lookup, advanced(blocks, 1), config)
        gather.end_stage()
        if index > 0:
            gather.widen_into(blocks.left, stagings[0], index, config)
            blocks = advanced(blocks, 1)
        if index < count:
            _stage_half(stagings[0], index, keys.front, scales, lookup, finder, piece, 0, config)
        gather.end_stage()
        lookup = next_lookup(lookup, finder, piece, config)
        if index == 0:
            blocks = _load_queries(piece, finder, queries, blocks, config)
    return blocks


@gluon.jit
def _stage_half(
    staging: gather.Staging,
    index: gl.tensor,
    front: View,
    scales: View,
    lookup: Lookup,
    finder: Finder,
    piece: Piece,
    SIDE: gl.constexpr,
    config: gl.constexpr,
) -> None:
    gather.stage_rows(staging, index, front, offsets_of_keys(front, lookup, finder, piece, config), SIDE * HALF, HALF)
    if config.v_groups:
        offsets = offsets_of_keys(scales, lookup, finder, piece, config)
        gather.stage_scales(staging, index, scales, offsets, SIDE * config.v_groups // 2)
