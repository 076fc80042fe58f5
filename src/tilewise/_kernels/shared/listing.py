"""Turns a call's mask into what one kernel walks: a list of blocks for each tile, and bits for the partial blocks.

Both are made anew for each call, on the GPU, so a captured graph serves any values in the mask. With bits, an attention
kernel is the same for every mask, and heads that share a mask share the work of evaluating it.
"""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewise._kernels.shared.band import Band, band_of_keys, band_of_queries, first_seen, last_seen
from tilewise._kernels.shared.buffers import plan_buffer
from tilewise._kernels.shared.extents import Shape, dense_span, shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import clamp, quotient
from tilewise._kernels.shared.kinds import (
    Grid,
    Listed,
    grid_of,
    plan_kinds_argument,
    plan_listed,
    plan_looking,
    plan_spread,
    spread_row,
)
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.masks import (
    FULL,
    HIDDEN,
    NO_MASKS,
    WORDS_PER_ROW,
    Kinds,
    Masks,
    MaskTraits,
    Patch,
    is_masked,
    passes_masks,
    words_of,
)
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import Stride, View, address, strides_of, varies_by_row
from tilewise._kernels.shared.walks import (
    LIST_EXTRA,
    LIST_HEADER,
    Block,
    Lists,
    Walk,
    band_walk,
    block_in_run,
    list_entries,
    list_walk,
    run_length,
)
from tilewise._mods.emit import kernel_functions
from tilewise._mods.program import parse
from tilewise._problem import UNLIMITED, Problem, Tensors

_AT_ONCE = tl.constexpr(128)
# Bits have room for every block to be partial. Past this and q's own size, the kernel evaluates the mask itself.
_BYTES_FOR_BITS = 32 << 20
_PROGRAMS_PER_PROCESSOR = 8
_ROWS_AT_ONCE = tl.constexpr(64)


class PlannedMasks(NamedTuple):
    make: Callable[[Tensors], Masks]
    traits: MaskTraits
    listed: bool = False
    lists_by_head: bool = False


class ListGrid(NamedTuple):
    """There is a list for each of `tiles` in each of `heads`, which stands for `heads_together` query heads."""

    heads: Any
    heads_together: Any
    tiles: Any


def plan_masks(
    problem: Problem, tensors: Tensors, patch: Patch, *, lists_dense: bool, reads_bits: bool, heads_together: int = 1
) -> PlannedMasks:
    """Unless a kernel `lists_dense` masks, it walks the band under one, and asks it in every block.

    `heads_together` is the count of heads whose rows share a tile.
    """
    if not is_masked(tensors):
        return PlannedMasks(lambda tensors: NO_MASKS, MaskTraits(**asdict(patch)))
    source = (
        _dense_source(problem, tensors, patch) if tensors.mask is not None else _block_source(problem, tensors, patch)
    )
    if not lists_dense and tensors.mask is not None:
        return PlannedMasks(source.masks, source.traits)

    held, streamed = (problem.k_length, problem.q_length) if patch.by_keys else (problem.q_length, problem.k_length)
    tiles, capacity = triton.cdiv(held, patch.tile_rows), triton.cdiv(streamed, patch.block_columns)
    words_per_head = tiles * capacity * patch.tile_rows * WORDS_PER_ROW.value
    sequences, heads = source.distinct
    with_bits = reads_bits and _has_room_for_bits(sequences * heads * words_per_head, tensors.q)
    if not with_bits:
        sequences, heads = source.grid[:2]
    grid = ListGrid(triton.cdiv(heads, heads_together), heads_together if heads > 1 else 1, tiles)
    count, strides = sequences * grid.heads * tiles, (grid.heads * tiles * (sequences > 1), tiles * (grid.heads > 1))
    enough = required_gpu(problem.device).processors * _PROGRAMS_PER_PROCESSOR
    pieces = patch.tile_rows // min(patch.tile_rows, _ROWS_AT_ONCE.value)
    programs_per_list = min(triton.cdiv(enough, count), capacity * pieces) if with_bits else 1
    list_words = triton.cdiv(count * (capacity + LIST_EXTRA.value), 64) * 64
    new_lists = plan_buffer([list_words + with_bits * sequences * heads * words_per_head], torch.int32, problem.device)
    first_bit_word = Stride(list_words) if with_bits else None
    shape, launch, programs = shape_of(problem), Launch(list_kernel, problem.device), count * programs_per_list
    make_kinds = source.plan_kinds(programs if grid.heads_together == 1 else None)
    traits = source.traits if with_bits else MaskTraits(**asdict(patch))

    def make(tensors: Tensors) -> Masks:
        own = source.masks(tensors)
        (kinds, unspread), lists = make_kinds(tensors, own), Lists(new_lists(), capacity, *strides)
        masks = Masks(own.dense, kinds, own.reads, lists, first_bit_word)
        launch(programs, masks, unspread, grid, shape, programs_per_list, traits)
        return Masks(None, None, None, lists, first_bit_word) if with_bits else masks

    return PlannedMasks(make, MaskTraits(**asdict(patch)) if with_bits else source.traits, True, heads > 1)


def _has_room_for_bits(words: int, q: torch.Tensor) -> bool:
    return 4 * words <= max(_BYTES_FOR_BITS, q.nbytes)


# Gives the map, or room for it and the lists from which the list kernel is to fill it.
_MakeKinds = Callable[[Tensors, Masks], tuple[Kinds, Listed | None]]


class _Source(NamedTuple):
    """A call's own mask. `distinct` counts the sequences and the heads that differ in any pair, not just in kinds.

    `plan_kinds` takes the count of the list kernel's programs, or None if one serves several heads.
    """

    masks: Callable[[Tensors], Masks]
    plan_kinds: Callable[[int | None], _MakeKinds]
    grid: Grid
    distinct: tuple[int, int]
    traits: MaskTraits


def _dense_source(problem: Problem, tensors: Tensors, patch: Patch) -> _Source:
    assert tensors.mask is not None
    mask = tensors.mask.expand(problem.pairs_shape)
    strides, traits = strides_of(mask), MaskTraits(**asdict(patch), has_masks=True, mask_by_row=varies_by_row(mask))
    sizes = [size if stride else 1 for size, stride in zip(mask.shape[:3], strides, strict=False)] + [problem.k_length]
    queries, keys = (patch.block_columns, patch.tile_rows) if patch.by_keys else (patch.tile_rows, patch.block_columns)
    block_size = (queries if traits.mask_by_row else UNLIMITED, keys)
    # Triton 3.6 cannot compile the words of a single row.
    in_words = strides[3] is None and traits.mask_by_row
    grid, look = grid_of(sizes, block_size), plan_looking(sizes, block_size, traits, problem.device, in_words)
    argument = plan_kinds_argument(grid, block_size)

    def masks(tensors: Tensors) -> Masks:
        return Masks(View(tensors.mask, *strides), None, None, None, None)

    def kinds(tensors: Tensors, masks: Masks) -> tuple[Kinds, None]:
        return argument(look(masks)), None

    return _Source(masks, lambda programs: kinds, grid, (grid.sequences, grid.heads), traits)


def _block_source(problem: Problem, tensors: Tensors, patch: Patch) -> _Source:
    captured, program, block_size = tensors.captured, problem.functions.mask, problem.functions.block_size
    assert captured is not None and captured.lists is not None and block_size is not None
    functions = None if program is None else kernel_functions(program, captured.by_mask, problem.pairs_shape)
    read = frozenset() if program is None else parse(program)[-1].varies
    listed = [max(x.shape[axis] for x in captured.lists if x is not None) for axis in range(2)]
    grid = grid_of((*map(min, listed, problem.pairs_shape), *problem.pairs_shape[2:]), block_size)
    as_listed, argument = plan_listed(captured.lists, grid), plan_kinds_argument(grid, block_size)
    traits = MaskTraits(
        **asdict(patch),
        has_masks=True,
        mask_function=functions and functions.function,
        kinds_align=block_size[0 if patch.by_keys else 1] % patch.block_columns == 0,
    )

    def masks(tensors: Tensors) -> Masks:
        assert tensors.captured is not None
        return Masks(None, None, functions and functions.arguments(tensors.captured.by_mask), None, None)

    def plan_kinds(programs: int | None) -> _MakeKinds:
        """Where a tile is one block of queries, each program spreads a row for itself, which spares a launch."""
        by_programs = programs is not None and not patch.by_keys and patch.tile_rows == block_size[0]
        new_rows = plan_buffer([programs or 0, grid.key_blocks], torch.uint8, problem.device)
        spread = plan_spread(grid, problem.device)

        def kinds(tensors: Tensors, masks: Masks) -> tuple[Kinds, Listed | None]:
            assert tensors.captured is not None and tensors.captured.lists is not None
            listed = as_listed(tensors.captured.lists)
            return (argument(new_rows()), listed) if by_programs else (argument(spread(listed)), None)

        return kinds

    distinct = problem.sequences if "b" in read else grid.sequences, problem.heads if "h" in read else grid.heads
    return _Source(masks, plan_kinds, grid, distinct, traits)


class _Tile(NamedTuple):
    sequence: Any
    head: Any
    first_row: Any
    row_count: Any
    band: Band


@triton.jit
def _tile_of_list(number: tl.tensor, grid: ListGrid, shape: Shape, patch: tl.constexpr) -> _Tile:
    flat_head = number // grid.tiles
    sequence, head = flat_head // grid.heads, flat_head % grid.heads * grid.heads_together
    span = dense_span(shape, sequence)
    band = band_of_queries(shape, span) if patch.by_keys else band_of_keys(shape, span)
    row_count = shape.k_length if patch.by_keys else shape.q_length
    return _Tile(sequence, head, number % grid.tiles * patch.tile_rows, row_count, band)


@triton.jit
def list_kernel(
    masks: Masks, unspread: Listed, grid: ListGrid, shape: Shape, programs_per_list: tl.tensor, traits: tl.constexpr
) -> None:
    """The programs that share a list's bits each write the same list first, which spares a launch.

    Without bits a list has one program, so the rows that they spread make up the map that the attention kernel reads.
    """
    number = tl.program_id(0) // programs_per_list
    tile = _tile_of_list(number, grid, shape, traits)
    if given(unspread):
        row = spread_row(masks.kinds.view.base, unspread, (tile.sequence, tile.head, number % grid.tiles))
        kinds = Kinds(View(row, 0, 0, 0, None), masks.kinds.queries, masks.kinds.keys)
        masks = Masks(None, kinds, masks.reads, masks.lists, masks.bits)
        tl.debug_barrier()
    walk = _write_list(masks.lists, number, tile, masks.kinds, grid, traits)
    if masks.bits is not None:
        tl.debug_barrier()
        ROWS: tl.constexpr = min(traits.tile_rows, _ROWS_AT_ONCE)
        PIECES: tl.constexpr = traits.tile_rows // ROWS
        for piece in range(
            tl.program_id(0) % programs_per_list, run_length(walk, MASKED=True) * PIECES, programs_per_list
        ):
            block = block_in_run(walk, piece // PIECES, MASKED=True)
            _write_bits(masks, tile, block, (tl.arange(0, ROWS)[:, None] + piece * ROWS) % traits.tile_rows, traits)


@triton.jit
def _write_list(
    lists: Lists, number: tl.tensor, tile: _Tile, kinds: Kinds, grid: ListGrid, patch: tl.constexpr
) -> Walk:
    """It has the blocks that both the band and the mask show, the whole ones first."""
    last_row = tl.minimum(tile.first_row + patch.tile_rows, tile.row_count) - 1
    walk = band_walk(tile.band, tile.first_row, last_row, patch.block_columns)
    # Keys past the end must be masked in every block.
    ragged = (tile.first_row + patch.tile_rows > tile.row_count) & patch.by_keys
    whole_stop = tl.where(ragged, walk.whole_start, walk.whole_stop)
    entries, used = list_entries(lists, number), 0
    counts: tl.tuple = ()
    for MASKED in tl.static_range(2):
        for first in range(walk.start, walk.stop, _AT_ONCE):
            blocks = first + tl.arange(0, _AT_ONCE)
            lowest, highest = _kinds_under(kinds, tile, last_row, tl.minimum(blocks, walk.stop - 1), grid, patch)
            whole = (lowest == FULL) & (blocks >= walk.whole_start) & (blocks < whole_stop)
            chosen = ((blocks < walk.stop) & (highest != HIDDEN) & ~whole if MASKED else whole).to(tl.int32)
            tl.store(entries + used + tl.cumsum(chosen) - 1, blocks, chosen != 0)
            used += tl.sum(chosen)
        tl.store(entries - LIST_HEADER + MASKED, used)
        counts += (used,)
    return list_walk(lists, number, counts)


@triton.jit
def _kinds_under(
    kinds: Kinds, tile: _Tile, last_row: tl.tensor, blocks: tl.tensor, grid: ListGrid, patch: tl.constexpr
) -> tuple:
    """The lowest and the highest kind among the mask's blocks that each of a kernel's blocks overlaps."""
    height, width = (kinds.keys, kinds.queries) if patch.by_keys else (kinds.queries, kinds.keys)
    first = quotient(blocks * patch.block_columns, width)
    last = quotient(tl.minimum((blocks + 1) * patch.block_columns, tile.band.columns) - 1, width)
    lowest, highest = tl.full(blocks.shape, FULL, tl.uint8), tl.full(blocks.shape, HIDDEN, tl.uint8)
    for head in range(tile.head, tile.head + grid.heads_together):
        for row in range(quotient(tile.first_row, height), quotient(last_row, height) + 1):
            for step in range(tl.max(last - first) + 1):
                column = tl.minimum(first + step, last)
                query_block, key_block = (column, row) if patch.by_keys else (row, column)
                kind = tl.load(address(kinds.view, tile.sequence, head, query_block) + key_block)
                lowest, highest = tl.minimum(lowest, kind), tl.maximum(highest, kind)
    return lowest, highest


@triton.jit
def _write_bits(masks: Masks, tile: _Tile, block: Block, rows: tl.tensor, traits: tl.constexpr) -> None:
    """Which pairs are seen, in these rows of the tile. Bit i of a word is the i-th column that its lane holds."""
    lane, first_column = tl.arange(0, 2 * WORDS_PER_ROW)[None, :], block.number * traits.block_columns
    real_rows = tl.minimum(tile.first_row + rows, tile.row_count - 1)
    by_column = tl.zeros([rows.shape[0], 2 * WORDS_PER_ROW], tl.int32)
    for run in tl.static_range(traits.block_columns // 8):
        columns = tl.minimum(first_column + 8 * run + lane, tile.band.columns - 1)
        queries, keys = (columns, real_rows) if traits.by_keys else (real_rows, columns)
        seen = passes_masks(masks, tile.sequence, tile.head, queries, keys, first_column, traits)
        by_column = tl.where(seen, by_column | 1 << 2 * run, by_column)
    end = tl.minimum(last_seen(tile.band, real_rows) + 1, tile.band.columns)
    before_band = _runs_below(tl.maximum(first_seen(tile.band, real_rows), 0) - first_column - lane)
    by_column &= _runs_below(tl.maximum(end, 0) - first_column - lane) & ~before_band
    if traits.by_keys:
        by_column = tl.where(tile.first_row + rows < tile.row_count, by_column, 0)
    words = tl.sum((by_column << (lane & 1)).reshape([rows.shape[0], WORDS_PER_ROW, 2]), 2)
    tl.store(words_of(masks, block, traits) + rows * WORDS_PER_ROW + tl.arange(0, WORDS_PER_ROW)[None, :], words)


@triton.jit
def _runs_below(column: tl.tensor) -> tl.tensor:
    """The two bits of each run of 8 that starts before this column."""
    runs = clamp((column + 7) >> 3, 0, 16)
    return (1 << runs << runs) - 1
