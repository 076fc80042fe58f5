"""Which weights dropout keeps: a hash of the call's seed, the sequence, the head, the query and the key.

The mask depends on no tile size, so every pass and backend makes the same one. Each query and each key draws an odd
number, and a weight is kept if the product of the two, in 32 bits, reaches a threshold. So a weight costs one
multiplication. The mixer is Chris Wellons's "lowbias32".
"""

import torch
from torch import Tensor

FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x7FEB352D, 0x846CA68B
# The bits in which the columns that one lane holds of a 64-column tile differ. They choose a factor that no seed
# changes, so that a kernel knows it when it is compiled, and mixes once for 16 columns.
FIXED_BITS = 0b111001
_LOW_BITS = 0xFFFFFFFF


def drop_threshold(dropout_p: float) -> int:
    """A weight is dropped when its product, read as a signed number, is below this."""
    return min(round(dropout_p * (1 << 32)), _LOW_BITS) - (1 << 31)


def keep_scale(dropout_p: float) -> float:
    return 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)


def _mix(x: Tensor) -> Tensor:
    x = ((x ^ (x >> 16)) * FIRST_MULTIPLIER) & _LOW_BITS
    x = ((x ^ (x >> 15)) * SECOND_MULTIPLIER) & _LOW_BITS
    return x ^ (x >> 16)


def _draw(seed: Tensor, side: int, sequences: Tensor, heads: Tensor, positions: Tensor) -> Tensor:
    stream = _mix((_mix(sequences ^ seed[side]) + heads) & _LOW_BITS)
    return (_mix((positions & ~FIXED_BITS) ^ stream) | 1) * (_mix((positions & FIXED_BITS) + (64 << side)) | 1)


def every_place(*sizes: int, device: torch.device) -> list[Tensor]:
    """The indices that `kept` takes, for all of (sequences, heads, queries, keys)."""
    return [
        torch.arange(size, device=device).view([size if other == axis else 1 for other in range(4)])
        for axis, size in enumerate(sizes)
    ]


def kept(seed: Tensor, dropout_p: float, sequences: Tensor, heads: Tensor, rows: Tensor, keys: Tensor) -> Tensor:
    """The four int64 indices broadcast. `rows` and `keys` count from the start of their sequence."""
    product = _draw(seed, 0, sequences, heads, rows) * _draw(seed, 1, sequences, heads, keys)
    return product.to(torch.int32) >= drop_threshold(dropout_p)
