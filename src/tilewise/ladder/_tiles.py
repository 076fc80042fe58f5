"""The address arithmetic of the kernel rungs. Every grid is (block, head, batch)."""

import triton
import triton.language as tl
from torch import Tensor

from tilewise.ladder._interpreter import mend_interpreter

mend_interpreter()

# A tensor as a kernel receives it: the pointer, then (seq, dim), then the four strides.
Strided = tuple[Tensor, tuple[int, ...], tuple[int, ...]]


def strided(x: Tensor) -> Strided:
    return x, tuple(x.shape[2:]), x.stride()


@triton.jit
def _addresses(x: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    base, shape, strides = x
    head = base + tl.program_id(2).to(tl.int64) * strides[0] + tl.program_id(1).to(tl.int64) * strides[1]
    inside = (rows[:, None] < shape[0]) & (columns[None, :] < shape[1])
    return head + rows.to(tl.int64)[:, None] * strides[2] + columns.to(tl.int64)[None, :] * strides[3], inside


@triton.jit
def load_tile(x: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Part of this program's head, with zeros past its edges."""
    addresses, inside = _addresses(x, rows, columns)
    return tl.load(addresses, inside, other=0.0)


@triton.jit
def store_tile(x: tl.tuple, rows: tl.tensor, columns: tl.tensor, tile: tl.tensor) -> None:
    addresses, inside = _addresses(x, rows, columns)
    tl.store(addresses, tile, inside)


@triton.jit
def hide(scores: tl.tensor, rows: tl.tensor, keys: tl.tensor, lengths: tl.tuple, CAUSAL: tl.constexpr) -> tl.tensor:
    """Sets to -inf the scores of keys past the end, and with CAUSAL those past the diagonal."""
    query_count, key_count = lengths
    seen = keys[None, :] < key_count
    if CAUSAL:
        seen = seen & (keys[None, :] <= rows[:, None] + (key_count - query_count))
    return tl.where(seen, scores, -float("inf"))
