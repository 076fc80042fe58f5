"""Makes a map of which blocks a mask hides, shows in part or shows in full: from a BlockMask's lists, or by looking."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise._kernels import Survey
from tilewise._kernels.shared.buffers import plan_buffer
from tilewise._kernels.shared.integers import padded
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.masks import FULL, HIDDEN, NO_MASKS, PARTIAL, Kinds, Masks, MaskTraits, passes_masks
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import View, address, plain_strides_of
from tilewise._mods.emit import kernel_functions
from tilewise._mods.program import parse
from tilewise._problem import BlockLists

_AT_ONCE = tl.constexpr(256)
_LARGEST_PIECE = 128


class Grid(NamedTuple):
    """A map's shape."""

    sequences: Any
    heads: Any
    query_blocks: Any
    key_blocks: Any


class ListLayout(NamedTuple):
    """The strides of the counts and the blocks of one kind, and the room that a list has."""

    of_counts: Any
    of_blocks: Any
    room: Any


class Listed(NamedTuple):
    """A BlockMask's lists. It may have none of `full` blocks."""

    lists: BlockLists
    partial: ListLayout
    full: Any
    key_blocks: Any


@dataclass(frozen=True)
class _Piece(MaskTraits):
    """`in_words` says that the mask is dense, and that its rows and blocks start on 16 bytes."""

    in_words: bool = False


def grid_of(sizes: Sequence[int], block_size: tuple[int, int]) -> Grid:
    return Grid(sizes[0], sizes[1], triton.cdiv(sizes[2], block_size[0]), triton.cdiv(sizes[3], block_size[1]))


def plan_kinds_argument(grid: Grid, block_size: tuple[int, int]) -> Callable[[Tensor], Kinds]:
    strides = plain_strides_of(torch.empty(tuple(grid), device="meta"))
    return lambda kinds: Kinds(View(kinds, *strides), *block_size)


def plan_listed(lists: BlockLists, grid: Grid) -> Callable[[BlockLists], Listed]:
    def layout(counts: Tensor | None, blocks: Tensor | None) -> Any:
        if counts is None or blocks is None:
            return None
        return ListLayout(plain_strides_of(counts), plain_strides_of(blocks), blocks.shape[3])

    partial, full = layout(*lists[:2]), layout(*lists[2:])
    return lambda lists: Listed(lists, partial, full, grid.key_blocks)


def plan_spread(grid: Grid, device: torch.device) -> Callable[[Listed], Tensor]:
    """The map that a BlockMask's lists stand for."""
    launch, new_kinds = Launch(spread_kernel, device), plan_buffer(grid, torch.uint8, device)

    def run(listed: Listed) -> Tensor:
        kinds = new_kinds()
        launch(grid.sequences * grid.heads * grid.query_blocks, kinds, listed, grid)
        return kinds

    return run


@triton.jit
def spread_kernel(kinds: tl.tensor, listed: Listed, grid: Grid) -> None:
    """One program for each block of queries."""
    flat_head, query_block = tl.program_id(0) // grid.query_blocks, tl.program_id(0) % grid.query_blocks
    spread_row(kinds, listed, (flat_head // grid.heads, flat_head % grid.heads, query_block))


@triton.jit
def spread_row(kinds: tl.tensor, listed: Listed, place: tl.tuple) -> tl.tensor:
    """Fills this program's row of `kinds` for the block of queries at `place`, and says where the row starts."""
    lists, key_blocks = listed.lists, listed.key_blocks
    row = kinds + tl.program_id(0).to(tl.int64) * key_blocks
    for first in range(0, key_blocks, _AT_ONCE):
        blocks = first + tl.arange(0, _AT_ONCE)
        tl.store(row + blocks, HIDDEN, blocks < key_blocks)
    _mark(row, key_blocks, lists.partial_counts, lists.partial_blocks, listed.partial, place, PARTIAL)
    if given(listed.full):
        _mark(row, key_blocks, lists.full_counts, lists.full_blocks, listed.full, place, FULL)
    return row


@triton.jit
def _mark(
    row: tl.tensor,
    key_blocks: tl.tensor,
    counts: tl.tensor,
    entries: tl.tensor,
    layout: ListLayout,
    place: tl.tuple,
    KIND: tl.constexpr,
) -> None:
    """Entries that name no block are passed over."""
    for axis in tl.static_range(3):
        counts += place[axis] * layout.of_counts[axis]
        entries += place[axis] * layout.of_blocks[axis]
    count = tl.minimum(tl.load(counts), layout.room)
    tl.debug_barrier()
    for first in range(0, count, _AT_ONCE):
        index = first + tl.arange(0, _AT_ONCE)
        blocks = tl.load(entries + index * layout.of_blocks[3], index < count, -1)
        tl.store(row + blocks, KIND, (blocks >= 0) & (blocks < key_blocks))


def plan_looking(
    sizes: Sequence[int], block_size: tuple[int, int], traits: MaskTraits, device: torch.device, in_words: bool = False
) -> Callable[[Masks], Tensor]:
    """The map of a dense mask, or of a mask function, over (batch, heads, queries, keys)."""
    grid, launch = grid_of(sizes, block_size), Launch(survey_kernel, device)
    if math.prod(grid) >= 1 << 31:
        raise ValueError(f"the mask has {math.prod(grid)} blocks, and the limit is 2^31; use a larger BLOCK_SIZE")
    rows, columns = (min(padded(size), _LARGEST_PIECE) for size in block_size)
    sides: dict[str, Any] = {"tile_rows": rows if traits.mask_by_row else 1, "block_columns": columns}
    piece, new_kinds = _Piece(**vars(traits) | sides, in_words=in_words), plan_buffer(grid, torch.uint8, device)

    def run(masks: Masks) -> Tensor:
        kinds = new_kinds()
        launch(math.prod(grid), kinds, masks, grid, block_size, (sizes[2], sizes[3]), piece)
        return kinds

    return run


def plan_survey(
    program: str, captured: Sequence[Tensor], sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> Survey:
    """The map of a mask function. Batch rows and heads that it cannot tell apart are looked at once."""
    functions, read = kernel_functions(program, captured, sizes), parse(program)[-1].varies
    traits = MaskTraits(0, 0, by_keys=False, mask_by_row=True, mask_function=functions.function)
    distinct = (sizes[0] if "b" in read else 1, sizes[1] if "h" in read else 1, *sizes[2:])
    look = plan_looking(distinct, (block_size[0], block_size[1]), traits, device)
    return lambda captured: look(NO_MASKS._replace(reads=functions.arguments(captured))).expand(*sizes[:2], -1, -1)


@triton.jit
def survey_kernel(
    kinds: tl.tensor, masks: Masks, grid: Grid, block_size: tl.tuple, lengths: tl.tuple, piece: tl.constexpr
) -> None:
    """One program for each block, which it looks at piece by piece."""
    program = tl.program_id(0)
    key_block, query_block = program % grid.key_blocks, program // grid.key_blocks % grid.query_blocks
    flat_head = program // grid.key_blocks // grid.query_blocks
    sequence, head = flat_head // grid.heads, flat_head % grid.heads
    query_end = tl.minimum((query_block + 1) * block_size[0], lengths[0])
    key_end = tl.minimum((key_block + 1) * block_size[1], lengths[1])
    lowest, highest = program * 0 + FULL, program * 0 + HIDDEN
    for first_query in range(query_block * block_size[0], query_end, piece.tile_rows):
        queries = tl.minimum(first_query + tl.arange(0, piece.tile_rows), query_end - 1)[:, None]
        for first_key in range(key_block * block_size[1], key_end, piece.block_columns):
            if piece.in_words and first_key + piece.block_columns <= key_end:
                kinds_met = _kinds_of_words(masks.dense, sequence, head, queries, first_key, piece.block_columns)
                low, high = tl.min(kinds_met), tl.max(kinds_met)
            else:
                keys = tl.minimum(first_key + tl.arange(0, piece.block_columns), key_end - 1)[None, :]
                seen = passes_masks(masks, sequence, head, queries, keys, 0, piece)
                pairs = tl.where(seen, FULL, HIDDEN) + tl.zeros([1, 1], tl.int32)
                low, high = tl.min(pairs), tl.max(pairs)
            lowest, highest = tl.minimum(lowest, low), tl.maximum(highest, high)
    tl.store(kinds + program, tl.where(lowest == highest, lowest, PARTIAL))


@triton.jit
def _kinds_of_words(
    mask: View, sequence: tl.tensor, head: tl.tensor, queries: tl.tensor, first_key: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """The kind of each four keys of a dense mask. Byte by byte, it would take three times as long as reading it."""
    starts = (address(mask, sequence, head, queries) + first_key // 16 * 16).to(tl.pointer_type(tl.int32))
    words = tl.load(tl.multiple_of(starts, [16, 16]) + tl.arange(0, KEYS // 4)[None, :])
    return tl.where(words == 0, HIDDEN, tl.where(words == 0x01010101, FULL, PARTIAL))
