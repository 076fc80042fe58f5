"""The key source: how a block of keys or values gets into shared memory, from a contiguous tensor or from pages."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon.descriptors import Port, load_tile, origin
from tilewise._kernels.gluon.rings import Ring, alongside, await_empty, expect, fill, moved, slot_of
from tilewise._kernels.shared.extents import Span
from tilewise._kernels.shared.integers import clamp
from tilewise._kernels.shared.sequences import Pages, page_entry
from tilewise._kernels.shared.versions import reinterpret


class KeySource(NamedTuple):
    k: Port
    v: Port
    pages: Any


class KeyRings(NamedTuple):
    k: Ring
    v: Ring


class KeyPlace(NamedTuple):
    """Whose keys a tile reads."""

    span: Span
    kv_head: Any


@gluon.jit
def both_moved(rings: KeyRings, blocks: gl.tensor) -> KeyRings:
    keys = moved(rings.k, blocks)
    return KeyRings(keys, alongside(rings.v, keys))


@gluon.jit
def fill_keys(ring: Ring, source: KeySource, place: KeyPlace, block: gl.tensor, config: gl.constexpr) -> None:
    """Waits until the ring's slot is free, and starts the copy."""
    _fill(ring, source.k, source.pages, place, block * config.keys, config)


@gluon.jit
def fill_values(ring: Ring, source: KeySource, place: KeyPlace, block: gl.tensor, config: gl.constexpr) -> None:
    """A block is as many rows as a slot has. Those are its keys, unless v was transposed block by block."""
    _fill(ring, source.v, source.pages, place, block * ring.slots.shape[3], config)


@gluon.jit
def fill_together(
    rings: KeyRings, source: KeySource, place: KeyPlace, block: gl.tensor, OTHER_BYTES: gl.constexpr
) -> gl.shared_memory_descriptor:
    """For a program that loads for itself. Keys, values and some other bytes complete the keys' barrier."""
    gl.static_assert(source.pages is None, "pages need a loading warp")
    k, v, slot = source.k.descriptor, source.v.descriptor, slot_of(rings.k)
    full = expect(rings.k, k.block_type.nbytes + v.block_type.nbytes + OTHER_BYTES)
    load_tile(k, _origin(source.k, place), block * k.block_shape[2], full, rings.k.slots.index(slot))
    load_tile(v, _origin(source.v, place), block * v.block_shape[2], full, rings.v.slots.index(slot))
    return full


@gluon.jit
def _origin(port: Port, place: KeyPlace) -> tuple:
    return origin(port, place.span.kv_row, place.kv_head, place.span.k_start, place.span.k_length)


@gluon.jit
def _fill(ring: Ring, port: Port, pages: Pages, place: KeyPlace, first_key: gl.tensor, config: gl.constexpr) -> None:
    if pages is None:
        fill(ring, port.descriptor, _origin(port, place), first_key)
    else:
        _fill_from_pages(ring, port, pages, place, first_key, config)


@gluon.jit
def _fill_from_pages(
    ring: Ring, port: Port, pages: Pages, place: KeyPlace, first_key: gl.tensor, config: gl.constexpr
) -> None:
    """A block in pieces that each lie in one page. A swizzled tile lies in memory as strips of columns."""
    descriptor, span = port.descriptor, place.span
    HEIGHT: gl.constexpr = descriptor.block_shape[2]
    STRIP: gl.constexpr = descriptor.block_shape[3]
    PIECES: gl.constexpr = config.keys // HEIGHT
    STRIPS: gl.constexpr = ring.slots.shape[4] // STRIP
    SHAPE: gl.constexpr = [ring.slots.shape[0] * STRIPS * PIECES, 1, 1, HEIGHT, STRIP]
    pieces = reinterpret(ring.slots, descriptor.dtype, SHAPE, descriptor.layout)
    # Without left padding, a sequence starts at its first slot, or behind a window at a later page's.
    first_slot = span.k_start + first_key if config.windowed else first_key
    entries: gl.tuple = ()
    for piece in gl.static_range(PIECES):
        exists = first_key + piece * HEIGHT < span.k_length
        entries += (page_entry(pages, span.kv_row, first_slot + piece * HEIGHT, exists, config.page_size),)
    await_empty(ring)
    full = expect(ring, descriptor.block_type.nbytes * STRIPS * PIECES)
    for piece in gl.static_range(PIECES):
        key, page = first_key + piece * HEIGHT, clamp(entries[piece], 0, pages.total - 1)
        used = clamp(span.k_length - key, 0, HEIGHT)
        # An empty piece is the one after its page's first row, so that even its nearest row lies in the cache.
        corner = origin(port, page, place.kv_head, gl.where(used > 0, key % config.page_size, 1), used)
        for strip in gl.static_range(STRIPS):
            target = pieces.index((slot_of(ring) * STRIPS + strip) * PIECES + piece)
            load_tile(descriptor, corner, 0, full, target, strip * STRIP)
