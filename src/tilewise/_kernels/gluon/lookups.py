"""Finds the rows of a block of keys, wherever each lies. A key that is not to be read gets no offset."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.shared.band import band_of_keys, in_band
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.integers import clamp, quotient
from tilewise._kernels.shared.pieces import Piece, packed_rows
from tilewise._kernels.shared.sequences import page_entry
from tilewise._kernels.shared.views import View, address

# The offset of a row that is not to be read. As a multiple of 16, it keeps the copies wide.
ABSENT = gl.constexpr(-16)


class Finder(NamedTuple):
    """What says where a key lies. `pages` and `indices` may be None."""

    shape: Shape
    pages: Any
    indices: Any


class Lookup(NamedTuple):
    """The `keys` of a block, one for each thread, and the block table's `entries` for them, as they were loaded.

    A walk goes down. What it reads from memory is asked for a step before it is used, and so `chosen`, the indices that
    lead to the next entries, two steps before. A key that is not to be read is the sequence's length.
    """

    block: Any
    keys: Any
    entries: Any
    chosen: Any


@gluon.constexpr_function
def one_each() -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [4], [0])


@gluon.jit
def first_lookup(finder: Finder, piece: Piece, config: gl.constexpr) -> Lookup:
    chosen = _chosen(finder, piece, piece.walk.stop - 1, config)
    return next_lookup(Lookup(piece.walk.stop, chosen, chosen, chosen), finder, piece, config)


@gluon.jit
def next_lookup(lookup: Lookup, finder: Finder, piece: Piece, config: gl.constexpr) -> Lookup:
    span, block = piece.span, lookup.block - 1
    if config.chosen:
        keys = gl.maximum(lookup.chosen, -1) - span.skipped
        wanted = in_band(band_of_keys(finder.shape, span), quotient(piece.first_row, finder.shape.group), keys)
    else:
        keys = block * config.keys + gl.arange(0, config.keys, one_each())
        wanted = keys < span.k_length
    wanted &= keys >= 0
    entries = gl.zeros_like(keys) + span.kv_row
    if config.page_size:
        entries = page_entry(finder.pages, span.kv_row, (span.k_start + keys).to(gl.uint32), wanted, config.page_size)
    return Lookup(block, gl.where(wanted, keys, span.k_length), entries, _chosen(finder, piece, block - 1, config))


@gluon.jit
def _chosen(finder: Finder, piece: Piece, block: gl.tensor, config: gl.constexpr) -> gl.tensor:
    chosen = gl.zeros([config.keys], gl.int32, one_each())
    if config.chosen:
        view, count = finder.indices
        token = piece.span.q_start + quotient(piece.first_row, finder.shape.group)
        entries = block * config.keys + gl.arange(0, config.keys, one_each())
        pointers = address(view, piece.span.q_row, piece.kv_head, token) + entries * view.column_stride
        chosen = gl.load(pointers, (entries >= 0) & (entries < count), -1)
    return chosen


@gluon.jit
def offsets_of_keys(view: View, lookup: Lookup, finder: Finder, piece: Piece, config: gl.constexpr) -> gl.tensor:
    """How far each key's row lies from the start of the view."""
    outer, row = lookup.entries, (piece.span.k_start + lookup.keys).to(gl.uint32)
    if config.page_size:
        outer, row = clamp(outer, 0, finder.pages.total - 1), row % config.page_size
    return offsets_of(view, outer, piece.kv_head, row, lookup.keys < piece.span.k_length)


@gluon.jit
def offsets_of(view: View, outer: gl.tensor, head: gl.tensor, row: gl.tensor, real: gl.tensor) -> gl.tensor:
    outer, head, row = outer.to(gl.uint32).to(gl.int64), head.to(gl.uint32).to(gl.int64), row.to(gl.uint32).to(gl.int64)
    return gl.where(real, outer * view.outer_stride + head * view.head_stride + row * view.row_stride, ABSENT)


@gluon.jit
def offsets_of_queries(view: View, piece: Piece, shape: Shape, first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    rows = packed_rows(piece, first + gl.arange(0, COUNT, one_each()), shape)
    return offsets_of(view, piece.span.q_row, rows.head, piece.span.q_start + rows.query, rows.real)
