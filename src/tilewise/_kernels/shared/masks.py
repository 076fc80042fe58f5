"""What hides pairs besides the band: a dense mask, or a block mask with its function."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise import _problem
from tilewise._kernels.shared.integers import quotient
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import View, across, address
from tilewise._kernels.shared.walks import Block
from tilewise._problem import Tensors

HIDDEN, PARTIAL, FULL = map(tl.constexpr, (_problem.HIDDEN, _problem.PARTIAL, _problem.FULL))
# A row of a block's bits has a word for each of the four lanes that hold its scores.
WORDS_PER_ROW = tl.constexpr(4)


class Kinds(NamedTuple):
    """A (batch, heads, query blocks, key blocks) map of kinds, and the size of a block."""

    view: View
    queries: Any
    keys: Any


class Masks(NamedTuple):
    """Each may be None. `reads` is for the mask function.

    `bits` says where the bits start in the lists' tensor. With them, a kernel needs nothing else but the lists.
    """

    dense: Any
    kinds: Any
    reads: Any
    lists: Any
    bits: Any


NO_MASKS = Masks(None, None, None, None, None)


@dataclass(frozen=True)
class Patch:
    """A kernel holds a tile of rows, and streams blocks of columns. With `by_keys`, the rows are keys."""

    tile_rows: int
    block_columns: int
    by_keys: bool


@dataclass(frozen=True)
class MaskTraits(Patch):
    """What a kernel knows of its Masks when it is compiled.

    `has_masks` says that it must ask `passes_masks`. `kinds_align` says that a block's columns share their kind. A
    kernel that `tests_words` tests a lane's bits together, and turns a window into bits too.
    """

    has_masks: bool = False
    mask_by_row: bool = False
    mask_function: Any = None
    kinds_align: bool = False
    tests_words: bool = False


def is_masked(tensors: Tensors) -> bool:
    return tensors.mask is not None or (tensors.captured is not None and tensors.captured.lists is not None)


@triton.jit
def words_of(masks: Masks, block: Block, traits: tl.constexpr) -> tl.tensor:
    """Where the bits of a masked block start."""
    return masks.lists.base + masks.bits + block.patch * (traits.tile_rows * WORDS_PER_ROW)


@triton.jit
def passes_masks(
    masks: Masks,
    sequence: tl.tensor,
    head: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    first_column: tl.tensor,
    traits: tl.constexpr,
) -> tl.tensor:
    """The positions broadcast, and must exist. A call has a dense mask or a block mask, never both."""
    if given(masks.dense):
        row = address(masks.dense, sequence, head, queries if traits.mask_by_row else 0)
        seen = tl.load(row + across(masks.dense, keys)) != 0
    elif not given(masks.kinds):
        seen = traits.mask_function(sequence, head, queries, keys, masks.reads)
    else:
        query_block = quotient(first_column if traits.kinds_align and traits.by_keys else queries, masks.kinds.queries)
        key_block = quotient(first_column if traits.kinds_align and not traits.by_keys else keys, masks.kinds.keys)
        kind = tl.load(address(masks.kinds.view, sequence, head, query_block) + key_block)
        seen = kind != HIDDEN
        if given(traits.mask_function):
            seen &= (kind == FULL) | traits.mask_function(sequence, head, queries, keys, masks.reads)
    return seen
