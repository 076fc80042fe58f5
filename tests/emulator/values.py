"""Registers and global memory, on NumPy."""

import operator
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl

from tests.emulator import narrow
from tilewise._problem import FP8_DTYPES

NUMPY_TYPES = {
    tl.int1: np.bool_,
    tl.uint8: np.uint8,
    tl.int8: np.int8,
    tl.int16: np.int16,
    tl.int32: np.int32,
    tl.uint32: np.uint32,
    tl.int64: np.int64,
    tl.float16: np.float16,
    tl.float32: np.float32,
    tl.float64: np.float64,
    tl.bfloat16: narrow.BFLOAT16,
    tl.float8e4nv: narrow.E4M3,
    tl.float8e5: narrow.E5M2,
}
KERNEL_TYPES = {np.dtype(numpy_type): kernel_type for kernel_type, numpy_type in NUMPY_TYPES.items()}


def raw(x):
    return x.data if isinstance(x, Value) else x


class Value:
    """A scalar or a tile. Unlike an array, `+=` leaves other names for it alone."""

    type = SimpleNamespace(layout=SimpleNamespace(instr_shape=[16, None, 16]))
    __array_ufunc__ = None

    def __init__(self, data):
        if type(data) is int:
            data = np.int32(data)
        data = np.asarray(raw(data))
        self.data = data.astype(np.float32) if data.dtype == np.float64 else data

    @property
    def shape(self):
        return self.data.shape

    @property
    def dtype(self):
        return KERNEL_TYPES[self.data.dtype]

    def to(self, dtype, bitcast=False):
        return Value(self.data.view(NUMPY_TYPES[dtype]) if bitcast else narrow.converted(self.data, NUMPY_TYPES[dtype]))

    def reshape(self, shape):
        return Value(self.data.reshape(shape))

    def permute(self, order):
        return Value(self.data.transpose(order))

    def __getitem__(self, index):
        return Value(self.data[index])

    def __bool__(self):
        return bool(self.data)

    def __index__(self):
        return int(self.data)

    def __neg__(self):
        return Value(-self.data)

    def __invert__(self):
        return Value(~self.data)


def _define(name, function):
    def forward(self, other):
        return NotImplemented if isinstance(other, Pointer) else Value(function(self.data, raw(other)))

    setattr(Value, f"__{name}__", forward)
    setattr(Value, f"__r{name}__", lambda self, other: Value(function(other, self.data)))


for _name in "add sub mul truediv and or xor lshift rshift lt le gt ge eq ne".split():
    _define(_name, getattr(operator, f"__{_name}__"))
# Kernels divide as C does, towards zero.
_define("mod", np.fmod)
_define("floordiv", lambda a, b: (a - np.fmod(a, b)) // b)


class Pointer:
    """Offsets into one tensor. Touching anything before its first element or after its last is an error."""

    type = Value.type

    def __init__(self, elements, offsets=0):
        self.elements, self.offsets = elements, np.asarray(offsets, np.int64)

    @classmethod
    def to_tensor(cls, tensor, keep_narrow=False):
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        elements = torch.as_strided(tensor.detach(), (extent if tensor.numel() else 0,), (1,))
        if keep_narrow and tensor.dtype in narrow.NARROW_TYPES:
            return cls(narrow.as_records(elements))
        # NumPy has no FP8, so a cache is read from a wider copy.
        return cls((elements.half() if tensor.dtype in FP8_DTYPES else elements).numpy())

    @property
    def dtype(self):
        return SimpleNamespace(element_ty=KERNEL_TYPES[self.elements.dtype])

    def __add__(self, other):
        return Pointer(self.elements, self.offsets + raw(other))

    def __sub__(self, other):
        return self + -other

    def __getitem__(self, index):
        return Pointer(self.elements, self.offsets[index])

    def _touched(self, mask):
        offsets, mask = np.broadcast_arrays(self.offsets, raw(mask))
        touched = offsets[mask]
        assert ((touched >= 0) & (touched < len(self.elements))).all(), "a kernel left the bounds of a tensor"
        return touched, mask

    def load(self, mask=True, other=0):
        touched, mask = self._touched(mask)
        loaded = np.full(mask.shape, raw(other), self.elements.dtype)
        loaded[mask] = self.elements[touched]
        return Value(loaded)

    def store(self, value, mask=True):
        touched, mask = self._touched(mask)
        self.elements[touched] = np.broadcast_to(raw(value), mask.shape)[mask]
