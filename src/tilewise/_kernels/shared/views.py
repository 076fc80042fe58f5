"""How a strided tensor travels into a kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Stride(int):
    """Passed in 64 bits, so that an index times a stride cannot overflow."""


class AlignedStride(Stride):
    """A stride of a tensor whose rows are contiguous and start on 16 bytes, so that loads can be that wide."""


class View(NamedTuple):
    """A (batch, heads, seq, dim) tensor. On the host `base` is the tensor, and in a kernel its pointer.

    A column stride known to be 1 is None: Triton 3.6 loses any other constant that lies in a nested tuple.
    """

    base: Any
    outer_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any


def is_aligned(tensor: Tensor) -> bool:
    steps = [stride * tensor.element_size() for stride in _moving_strides(tensor)[:3]]
    return (tensor.stride(3) == 1 or tensor.shape[3] == 1) and all(n % 16 == 0 for n in (tensor.data_ptr(), *steps))


def strides_of(tensor: Tensor) -> tuple[Any, ...]:
    """The rest of a View of this tensor, or of another with its signature."""
    if tensor.stride(3) == 1 and is_aligned(tensor):
        return (*map(AlignedStride, _moving_strides(tensor)[:3]), None)
    return plain_strides_of(tensor)


def plain_strides_of(tensor: Tensor) -> tuple[Any, ...]:
    """For small tensors, whose alignment is not worth a kernel variant. Missing axes come last, and broadcast."""
    return tuple(map(Stride, (*_moving_strides(tensor), 0, 0, 0)[:4]))


def varies_by_row(pairs: Tensor) -> bool:
    """Whether a mask or a bias differs between queries."""
    return pairs.ndim > 1 and pairs.shape[-2] > 1 and pairs.stride(-2) != 0


def optional_view(tensor: Tensor | None, strides: Sequence[Any]) -> View | None:
    return None if tensor is None or not strides else View(tensor, *strides)


def _moving_strides(tensor: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


@triton.jit
def address(view: View, outer: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Where a row starts. The indices broadcast."""
    outer, head, row = tl.cast(outer, tl.int64), tl.cast(head, tl.int64), tl.cast(row, tl.int64)
    return view.base + outer * view.outer_stride + head * view.head_stride + row * view.row_stride


@triton.jit
def across(view: View, columns: tl.tensor) -> tl.tensor:
    """How far these columns lie from the start of their row."""
    return columns if view.column_stride is None else columns * view.column_stride
