"""A tile of queries, as the kernels that hold one while keys stream past divide it: forward and dQ.

The loading warp walks the blocks that any row sees, from the last to the first. Each warpgroup takes 64 rows, and
passes over the blocks that only another one sees.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon.key_source import KeyRings, both_moved
from tilewise._kernels.gluon.mailbox import Letter, Work
from tilewise._kernels.gluon.rings import await_full, release
from tilewise._kernels.gluon.scoring import Rows, factor_of_queries
from tilewise._kernels.shared.band import band_of_keys
from tilewise._kernels.shared.integers import block_of
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Tile
from tilewise._kernels.shared.walks import Walk, band_walk, block_count, list_number, list_walk, narrowed
from tilewise._kernels.sm90.baton import pass_baton, take_baton
from tilewise._kernels.sm90.products import ROWS


class Share(NamedTuple):
    """One warpgroup's part of a tile. Of the `loaded` blocks, `before` come ahead of its own walk."""

    rows: Rows
    walk: Walk
    before: Any
    loaded: Any


@gluon.jit
def first_row_of(work: Work, tile: Tile, config: gl.constexpr) -> gl.tensor:
    """Along the band, tiles are counted back from a sequence's end, so that the ragged one is the cheapest.

    Its first row is then negative if its rows do not fill every warpgroup. Listed tiles start where a mask's blocks do.
    """
    UNIT: gl.constexpr = ROWS if work.lists is None else config.tile_rows
    return block_of(tile.span.q_length + (UNIT - 1), UNIT) * UNIT - (tile.rank + 1) * config.tile_rows


@gluon.jit
def list_of(work: Work, tile: Tile, config: gl.constexpr) -> gl.tensor:
    number = tile.rank * 0
    if work.lists is not None:
        index = block_of(first_row_of(work, tile, config), config.tile_rows)
        number = list_number(work.lists, tile.sequence, tile.head, index)
    return number


@gluon.jit
def loaded_walk(work: Work, letter: Letter, config: gl.constexpr) -> Walk:
    if work.lists is None:
        band, first_row = band_of_keys(work.shape, letter.tile.span), first_row_of(work, letter.tile, config)
        walk = band_walk(band, gl.maximum(first_row, 0), first_row + config.tile_rows - 1, config.keys)
    else:
        walk = list_walk(work.lists, list_of(work, letter.tile, config), letter.counts)
    return walk


@gluon.jit
def share_of(work: Work, letter: Letter, rule: Rule, GROUP: gl.constexpr, config: gl.constexpr) -> Share:
    tile, loaded = letter.tile, loaded_walk(work, letter, config)
    band, first = band_of_keys(work.shape, tile.span), first_row_of(work, tile, config) + GROUP * ROWS
    walk = loaded
    if work.lists is None:
        walk = band_walk(band, first, first + ROWS - 1, config.keys)
        walk = narrowed(walk, loaded.start, gl.where(first < 0, loaded.start, loaded.stop))
    kv_head, factor = tile.head // work.shape.group, factor_of_queries(rule, tile.sequence, tile.head, first)
    rows = Rows(tile.sequence, tile.head, kv_head, tile.span, band, first, factor)
    return Share(rows, walk, loaded.stop - walk.stop, block_count(loaded))


@gluon.jit
def pass_over_first(rings: KeyRings, share: Share, GROUP: gl.constexpr, config: gl.constexpr) -> KeyRings:
    """From the rings at the tile's first block, those at the warpgroup's first."""
    _pass_over(rings, share.before, GROUP, config)
    return both_moved(rings, share.before)


@gluon.jit
def pass_over_rest(rings: KeyRings, share: Share, GROUP: gl.constexpr, config: gl.constexpr) -> KeyRings:
    """From the rings at the tile's first block, those at the next tile's."""
    done = share.before + block_count(share.walk)
    _pass_over(both_moved(rings, done), share.loaded - done, GROUP, config)
    return both_moved(rings, share.loaded)


@gluon.jit
def _pass_over(rings: KeyRings, blocks: gl.tensor, GROUP: gl.constexpr, config: gl.constexpr) -> None:
    for _ in range(blocks):
        take_baton(GROUP, config)
        pass_baton(GROUP, config)
        await_full(rings.k)
        release(rings.k)
        await_full(rings.v)
        release(rings.v)
        rings = both_moved(rings, 1)
