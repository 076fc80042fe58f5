"""TMA descriptors of (batch, heads, seq, dim) tensors, and the coordinates of a sequence's rows in them.

TMA clips at a tensor's edge, but a packed or cached sequence ends inside its tensor, next to rows that may hold NaN or
belong to another. A ragged descriptor therefore claims 2^30 rows, and its second coordinate slides the tensor until the
sequence ends exactly at the last of them. The first coordinate takes those 2^30 rows off the address again, by
overflowing 64 bits. The idea comes from Triton's `ragged_tma`.

Starting the descriptor before the tensor would be simpler, but where that memory is not mapped, a box that is clipped
entirely faults.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.shared.extents import Span
from tilewise._kernels.shared.launch import TYPE_NAMES
from tilewise._kernels.shared.versions import tma_load
from tilewise._kernels.shared.views import is_aligned

_STRIDE_UNIT = 16
_RAGGED_ROWS = gl.constexpr(1 << 30)


class Slide(NamedTuple):
    """How far the second coordinate moves for one step of the outer index, for one head, and for one row."""

    per_outer: Any
    per_head: Any
    per_row: Any


class Port(NamedTuple):
    """A descriptor inside a kernel. `slide` is None unless it is ragged."""

    descriptor: Any
    slide: Any


class Geometry:
    """All of a descriptor but its address, which `of` adds."""

    def __init__(self, tensor: Tensor, rows: int, columns: int, ragged: bool) -> None:
        unit = _STRIDE_UNIT // tensor.element_size()
        steps = [stride if size > 1 else unit for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False)]
        self.shape, self.strides, self.block_shape = list(tensor.shape), [*steps, 1], [1, 1, rows, columns]
        self.slide = None
        if ragged:
            moving = [step if size > 1 else 0 for size, step in zip(tensor.shape[:2], steps, strict=False)] + steps[2:]
            step, claimed = math.gcd(*moving) or unit, _RAGGED_ROWS.value
            self.slide = Slide(*(stride // step for stride in moving))
            ends = (tensor.shape[0] - 1, tensor.shape[1] - 1, tensor.shape[2])
            farthest = sum(end * move for end, move in zip(ends, self.slide, strict=True))
            self.shape = [claimed + 1, farthest + 1, claimed, tensor.shape[3]]
            self.strides = [(1 << 64) // claimed - steps[2], step, steps[2], 1]
        self.kernel_type = _kernel_type(tensor.dtype, rows, columns)
        self.of = functools.partial(Descriptor, self)

    @property
    def fits(self) -> bool:
        return max(self.shape) < 1 << 31 and 0 <= min(self.strides) <= max(self.strides) < 1 << 38


class Descriptor:
    """What Triton's launcher reads of a descriptor. Its own class repeats checks on each call that a plan made once."""

    __slots__ = ("base", "geometry", "shape", "strides")
    padding, round_f32_to_tf32 = "zero", False

    def __init__(self, geometry: Geometry, tensor: Tensor | None) -> None:
        self.geometry, self.base, self.shape, self.strides = geometry, tensor, geometry.shape, geometry.strides

    @property
    def kernel_type(self) -> str:
        return self.geometry.kernel_type


def is_addressable(tensor: Tensor, ragged: bool) -> bool:
    return is_aligned(tensor) and Geometry(tensor, 64, 64, ragged).fits


@functools.cache
def _kernel_type(dtype: torch.dtype, rows: int, columns: int) -> str:
    block = [1, 1, rows, columns]
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.dtype(TYPE_NAMES[dtype]))
    return f"tensordesc<{TYPE_NAMES[dtype]}{block},{layout!r}>"


@gluon.jit
def origin(port: Port, outer: gl.tensor, head: gl.tensor, start: gl.tensor, length: gl.tensor) -> tuple:
    """The first three coordinates of the first of the `length` rows from `start`."""
    if port.slide is None:
        corner = outer, head, start
    else:
        slid = outer * port.slide.per_outer + head * port.slide.per_head + (start + length) * port.slide.per_row
        corner = gl.to_tensor(_RAGGED_ROWS), slid, _RAGGED_ROWS - length
    return corner


@gluon.jit
def query_origin(port: Port, span: Span, head: gl.tensor) -> tuple:
    """The same for a sequence's rows of q, or of a tensor that is laid out like it."""
    return origin(port, span.q_row, head, span.q_start, span.q_length)


@gluon.jit
def load_tile(
    descriptor: gl.base_value,
    corner: gl.tuple,
    row: gl.tensor,
    full: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
    column: gl.tensor = 0,
) -> None:
    """`row` counts from the `corner` that `origin` gave."""
    tma_load(descriptor, [corner[0], corner[1], corner[2] + row, column], full, target)
