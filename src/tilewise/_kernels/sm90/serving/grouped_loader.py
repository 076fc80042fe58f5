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
from tilewise._kernels.sm90.serving.dealing import Step, deal, first_hand


class Feeds(NamedTuple):
    """`queries` has a ring for each of the two warpgroups that compute."""

    mailbox: Ring
    queries: Any
    rings: KeyRings


@gluon.jit
def load_pieces(step: Step, q: View, source: KeySource, feeds: Feeds, config: gl.constexpr) -> None:
    finder, hand = Finder(step.shape, source.pages, None), first_hand(step, feeds.mailbox)
    queries, rings = feeds.queries, feeds.rings
    if config.staged_blocks:
        k_staging = gather.new_staging(source.k, config.qk_width, config.k_groups, config)
        stagings = k_staging, gather.new_staging(source.v, config.v_width, config.v_groups, config)
    while hand.piece < hand.total:
        piece = read_piece(step.table, hand.piece, config.packed)
        if config.staged_blocks:
            rings = _stage_and_widen(piece, finder, q, source, queries, rings, stagings, config)
        else:
            rings = _copy(piece, finder, q, source, queries, rings, config)
        queries = moved(queries[0], 1), moved(queries[1], (piece.rows > ROWS).to(gl.int32))
        hand = deal(hand, step)


@gluon.jit
def _load_queries(piece: Piece, shape: Shape, q: View, queries: gl.tuple, config: gl.constexpr) -> None:
    """Their slots come free later than any other, so the first keys are asked for before them."""
    for group in gl.static_range(2):
        if group == 0 or piece.rows > ROWS:
            offsets = offsets_of_queries(q, piece, shape, group * ROWS, ROWS)
            gather.gather_into(queries[group], q, offsets, 0, config.qk_dim)


@gluon.jit
def _copy(
    piece: Piece, finder: Finder, q: View, source: KeySource, queries: gl.tuple, rings: KeyRings, config: gl.constexpr
) -> KeyRings:
    upcoming = first_lookup(finder, piece, config)
    for index in range(ptx.uniform(block_count(piece.walk))):
        lookup, upcoming = upcoming, next_lookup(upcoming, finder, piece, config)
        gather.gather_into(
            rings.k, source.k, offsets_of_keys(source.k, lookup, finder, piece, config), 0, config.qk_dim
        )
        if index == 0:
            _load_queries(piece, finder.shape, q, queries, config)
        gather.gather_into(rings.v, source.v, offsets_of_keys(source.v, lookup, finder, piece, config), 0, config.v_dim)
        rings = both_moved(rings, 1)
    return rings


@gluon.jit
def _stage_and_widen(
    piece: Piece,
    finder: Finder,
    q: View,
    source: KeySource,
    queries: gl.tuple,
    rings: KeyRings,
    stagings: gl.tuple,
    config: gl.constexpr,
) -> KeyRings:
    """A staging slot is filled again as soon as it has been widened."""
    lookup, blocks = first_lookup(finder, piece, config), ptx.uniform(block_count(piece.walk))
    for index in range(blocks + config.staged_blocks):
        widens = index >= config.staged_blocks
        if index == config.staged_blocks:
            _load_queries(piece, finder.shape, q, queries, config)
        if widens:
            gather.widen_into(rings.k, stagings[0], index, config)
        if index < blocks:
            _stage(stagings[0], index, source.k, source.k_scales, lookup, finder, piece, config.qk_dim, config)
        gather.end_stage()
        if widens:
            gather.widen_into(rings.v, stagings[1], index, config)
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
