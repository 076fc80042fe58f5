"""The floats that NumPy lacks, as records of their bits, and the sums of the FP8 tensor cores."""

import numpy as np
import torch

E4M3, E5M2, BFLOAT16 = np.dtype([("e4m3", "u1")]), np.dtype([("e5m2", "u1")]), np.dtype([("bfloat16", "i2")])
NARROW_TYPES = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2, torch.bfloat16: BFLOAT16}
_TORCH_TYPES = {record: dtype for dtype, record in NARROW_TYPES.items()}
_TERMS_AT_ONCE, _KEPT_BITS = 32, 13


def as_records(tensor):
    record = NARROW_TYPES[tensor.dtype]
    return tensor.view(torch.uint8 if record.itemsize == 1 else torch.int16).numpy().view(record)


def converted(array, dtype):
    """Like the GPU's, a conversion to FP8 saturates."""
    if array.dtype in _TORCH_TYPES:
        array = torch.from_numpy(array.view(array.dtype[0]).copy()).view(_TORCH_TYPES[array.dtype]).float().numpy()
    if (narrow := _TORCH_TYPES.get(dtype)) is None:
        return array.astype(dtype)
    largest = torch.finfo(narrow).max if narrow.itemsize == 1 else torch.inf
    return as_records(torch.from_numpy(array.astype(np.float32)).clamp(-largest, largest).to(narrow))


def product_plus(a, b, start):
    """In FP8, 32 products and the sum so far are each cut off 13 bits below the first bit of the largest."""
    fp8, a, b = a.dtype in (E4M3, E5M2), converted(a, np.float32), converted(b, np.float32)
    if not fp8:
        return a @ b + start
    total = np.zeros((len(a), b.shape[1]), np.float32) + start
    for first in range(0, len(b), _TERMS_AT_ONCE):
        terms = a.T[first : first + _TERMS_AT_ONCE, :, None] * b[first : first + _TERMS_AT_ONCE, None]
        largest = np.maximum(np.maximum(terms.max(0), -terms.min(0)), np.abs(total))
        step = np.ldexp(np.float32(1), np.maximum(np.frexp(largest)[1] - 1 - _KEPT_BITS, -126))
        terms /= step
        total = (np.trunc(terms, out=terms).sum(0) + np.trunc(total / step)) * step
    return total


def round_codes(x):
    """The GPU's NaN has every bit set but the sign."""
    return np.where(np.isnan(x), np.int16(0x7FFF), np.where(x > 0, x, 0).astype(np.float16).view(np.int16))


def split_fma(a, b, c):
    total = (converted(a, np.float64) * b + c).astype(np.float32)
    leading = converted(total, BFLOAT16)
    return leading, total - converted(leading, np.float32)
