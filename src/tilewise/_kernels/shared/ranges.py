"""Brings bfloat16 queries into float16's range. FP8 widens to that in one instruction, and to bfloat16 in several."""

import triton
import triton.language as tl

EXPONENT_BITS = tl.constexpr(0x7F800000)


@triton.jit
def as_float16(q_tile: tl.tensor) -> tuple:
    """The rows, and the power of two that each has been divided by."""
    wide = q_tile.to(tl.float32)
    exponent_bits = tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) & EXPONENT_BITS
    unit = tl.maximum(exponent_bits - (14 << 23), 1 << 23).to(tl.float32, bitcast=True)
    return (wide * (1.0 / unit)[:, None]).to(tl.float16), unit
