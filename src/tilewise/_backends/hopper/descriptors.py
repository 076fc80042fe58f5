"""TMA descriptors of (batch, heads, seq, dim) tensors, and the coordinates of a sequence's rows in them.

TMA clips at a tensor's edge, but a packed or cached sequence ends inside its tensor, next to rows that may hold NaN or
belong to another. A ragged descriptor therefore starts one tensor length early, and its outer coordinate slides the
tensor until the sequence ends exactly at the edge. The idea comes from Triton's `ragged_tma`.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._backends.common.launch import TYPE_NAMES

_STRIDE_UNIT = 16


class Slide(NamedTuple):
    """How far the outer coordinate moves for one step of the outer index, and for one row."""

    per_outer: Any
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
        self.slide, self.shift = None, 0
        if ragged:
            outer_stride = steps[0] if tensor.shape[0] > 1 else 0
            self.strides[0] = math.gcd(outer_stride, steps[2]) or unit
            self.slide = Slide(outer_stride // self.strides[0], steps[2] // self.strides[0])
            self.shape[0] = (tensor.shape[0] - 1) * self.slide.per_outer + tensor.shape[2] * self.slide.per_row + 1
            self.shift = -tensor.shape[2] * steps[2] * tensor.element_size()
        self.kernel_type = _kernel_type(tensor.dtype, rows, columns)

    @property
    def fits(self) -> bool:
        return max(self.shape) < 1 << 31 and max(self.strides) < 1 << 38

    def of(self, tensor: Tensor) -> "Descriptor":
        return Descriptor(self, tensor)


class Descriptor:
    """What Triton's launcher reads of a descriptor. Its own class repeats checks on each call that a plan made once."""

    __slots__ = ("geometry", "shape", "strides", "tensor")
    padding, round_f32_to_tf32 = "zero", False

    def __init__(self, geometry: Geometry, tensor: Tensor) -> None:
        self.geometry, self.tensor, self.shape, self.strides = geometry, tensor, geometry.shape, geometry.strides

    @property
    def base(self) -> "Descriptor":
        return self

    @property
    def kernel_type(self) -> str:
        return self.geometry.kernel_type

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() + self.geometry.shift


@functools.cache
def _kernel_type(dtype: torch.dtype, rows: int, columns: int) -> str:
    block = [1, 1, rows, columns]
    layout = gl.NVMMASharedLayout.get_default_for(block, gl.dtype(TYPE_NAMES[dtype]))
    return f"tensordesc<{TYPE_NAMES[dtype]}{block},{layout!r}>"


@gluon.jit
def origin(port: Port, outer: gl.tensor, start: gl.tensor, length: gl.tensor) -> tuple:
    """The outer coordinate of the `length` rows from `start`, and the row coordinate of the first of them."""
    if port.slide is None:
        row = start
    else:
        outer = outer * port.slide.per_outer + (start + length) * port.slide.per_row
        row = port.descriptor.shape[2] - length
    return outer, row
