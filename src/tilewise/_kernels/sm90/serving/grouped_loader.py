"""The loading warpgroup of the kernel for grouped heads."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import gather, ptx
from tilewise._kernels.gluon.key_source import KeyRings, both_moved
from tilewise._kernels.gluon.lookups import (
    Finder,
    Lookup,
    first_lookup,
    next_lookup,
    offsets_of_keys,
    offsets_of_queries,
)
from tilewise._kernels.gluon.rings import Ring, moved
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.pieces import Piece, read_piece
from tilewise._kernels.shared.sources import KeySource
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import block_count
from tilewise._kernels.sm90.products import ROWS
from tilewise._kernels.sm90.serving.dealing import Hand, Step, deal, first_hand


class Feeds(NamedTuple):
    """`queries` has a ring for each of the two warpgroups that compute.

    `key_scales` is empty, or has each key's scale, in slots beside the keys'. Scaled keys would round in 16 bits.
    """

    mailbox: Ring
    queries: Any
    rings: KeyRings
    key_scales: Any


class Queries(NamedTuple):
    """Where they come from, their two `rings`, and the row of the piece with which each of those starts."""

    view: View
    rings: Any
    first_rows: Any


@gluon.jit
def first_row_for(hand: Hand, GROUP: gl.constexpr) -> gl.tensor:
    """The warpgroups swap halves with each piece. So if pieces have few rows, one starts while the other finishes."""
    return ((hand.mailbox.turn + GROUP) & 1) * ROWS


@gluon.jit
def load_pieces(step: Step, q: View, source: KeySource, feeds: Feeds, config: gl.constexpr) -> None:
    finder, hand = Finder(step.shape, source.pages, None), first_hand(step, feeds.mailbox)
    first, second, rings = feeds.queries[0], feeds.queries[1], feeds.rings
    if config.staged_blocks:
        k_staging = gather.new_staging(source.k, config.staged_blocks, config.qk_width, config.k_groups, config)
        v_staging = gather.new_staging(source.v, config.staged_blocks, config.v_width, config.v_groups, config)
        stagings = k_staging, v_staging, feeds.key_scales
    while hand.piece < hand.total:
        piece = read_piece(step.table, hand.piece, config.packed)
        first_rows = first_row_for(hand, 0), first_row_for(hand, 1)
        if config.staged_blocks:
            rings = _stage_and_widen(
                piece, finder, Queries(q, (first, second), first_rows), source, rings, stagings, config
            )
        else:
            rings = _copy(piece, finder, Queries(q, (first, second), first_rows), source, rings, config)
        first = moved(first, (first_rows[0] < piece.rows).to(gl.int32))
        second = moved(second, (first_rows[1] < piece.rows).to(gl.int32))
        hand = deal(hand, step)


@gluon.jit
def _load_queries(piece: Piece, shape: Shape, queries: Queries, config: gl.constexpr) -> None:
    for group in gl.static_range(2):
        if queries.first_rows[group] < piece.rows:
            offsets = offsets_of_queries(queries.view, piece, shape, queries.first_rows[group], ROWS)
            gather.gather_into(queries.rings[group], queries.view, offsets, 0, config.qk_dim)


@gluon.jit
def _copy(
    piece: Piece, finder: Finder, queries: Queries, source: KeySource, rings: KeyRings, config: gl.constexpr
) -> KeyRings:
    upcoming, blocks = first_lookup(finder, piece, config), ptx.uniform(block_count(piece.walk))
    # Both warpgroups' slots for queries are free only when the last piece ends, so the keys that fit go before them.
    with_queries = gl.where((piece.rows > ROWS) & (rings.k.turn > 0), gl.minimum(blocks, config.key_slots) - 1, 0)
    for index in range(blocks):
        lookup, upcoming = upcoming, next_lookup(upcoming, finder, piece, config)
        k_offsets = offsets_of_keys(source.k, lookup, finder, piece, config)
        gather.gather_into(rings.k, source.k, k_offsets, 0, config.qk_dim)
        if index == with_queries:
            _load_queries(piece, finder.shape, queries, config)
        gather.gather_into(rings.v, source.v, offsets_of_keys(source.v, lookup, finder, piece, config), 0, config.v_dim)
        rings = both_moved(rings, 1)
    return rings


@gluon.jit
def _stage_and_widen(
    piece: Piece,
    finder: Finder,
    queries: Queries,
    source: KeySource,
    rings: KeyRings,
    stagings: gl.tuple,
    config: gl.constexpr,
) -> KeyRings:
    """A staging slot is filled again as soon as it has been widened."""
    lookup, blocks = first_lookup(finder, piece, config), ptx.uniform(block_count(piece.walk))
    for index in range(blocks + config.staged_blocks):
        widens = index >= config.staged_blocks
        if index == config.staged_blocks:
            _load_queries(piece, finder.shape, queries, config)
        if widens:
            gather.widen_into(rings.k, stagings[0], index, stagings[2], config)
        if index < blocks:
            _stage(stagings[0], index, source.k, source.k_scales, lookup, finder, piece, config.qk_dim, config)
        gather.end_stage()
        if widens:
            gather.widen_into(rings.v, stagings[1], index, (), config)
            rings = both_moved(rings, 1)
        if index < blocks:
            _stage(stagings[1], index, source.v, source.v_scales, lookup, finder, piece, config.v_dim, config)
        gather.end_stage()
        lookup = next_lookup(lookup, finder, piece, config)
    return rings


@gluon.jit
def _stage(
    staging: gather.Staging,
    index: gl.tensor,
    view: View,
    scales: View,
    lookup: Lookup,
    finder: Finder,
    piece: Piece,
    DIM: gl.constexpr,
    config: gl.constexpr,
) -> None:
    gather.stage_rows(staging, index, view, offsets_of_keys(view, lookup, finder, piece, config), 0, DIM)
    if len(staging.scales) > 0:
        gather.stage_scales(staging, index, scales, offsets_of_keys(scales, lookup, finder, piece, config), 0)
