"""The hash of `dropout_mask.py`, for the kernels of both GPU backends."""

import triton
import triton.language as tl

from tilewise._kernels.shared import dropout_mask
from tilewise._kernels.shared.rule import Dropout

_FIRST_MULTIPLIER = tl.constexpr(dropout_mask.FIRST_MULTIPLIER)
_SECOND_MULTIPLIER = tl.constexpr(dropout_mask.SECOND_MULTIPLIER)
_FIXED_BITS, _SEEDED_BITS = tl.constexpr(dropout_mask.FIXED_BITS), tl.constexpr(~dropout_mask.FIXED_BITS)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 15)) * _SECOND_MULTIPLIER
    return (x ^ (x >> 16)).to(tl.int32)


@triton.jit
def draw(
    rate: Dropout, BY_KEY: tl.constexpr, sequence: tl.tensor, head: tl.tensor, first: tl.tensor, offsets: tl.tensor
) -> tl.tensor:
    """The odd number of each query, or each key. `first`, a multiple of 64, is kept apart from the constants."""
    SIDE: tl.constexpr = 1 if BY_KEY else 0
    stream = _mix(_mix(sequence ^ tl.load(rate.seed + SIDE).to(tl.int32)) + head)
    seeded = _mix((first + (offsets & _SEEDED_BITS)) ^ stream)
    return (seeded | 1) * (_mix((offsets & _FIXED_BITS) + (64 << SIDE)) | 1)


@triton.jit
def is_kept(rate: Dropout, sequence: tl.tensor, head: tl.tensor, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    return draw(rate, False, sequence, head, 0, rows) * draw(rate, True, sequence, head, 0, keys) >= rate.threshold
