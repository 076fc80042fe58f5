"""The tiles of the kernel rungs, as (queries, keys). Rungs that are compared share one, and none is tuned."""

TENSOR_CORE_TILE = (128, 64)
DECODE_TILE = (16, 64)


def fp32_tile(dim: int) -> tuple[int, int]:
    """Without tensor cores the operands pass through registers, so wide heads need small tiles."""
    return (64, 32) if dim <= 32 else (32, 32) if dim <= 64 else (32, 16) if dim <= 128 else (16, 16)


def padded(dim: int, least: int = 16) -> int:
    """A tile's sides are powers of two, and a product needs at least 16."""
    return max(least, 1 << (dim - 1).bit_length())
