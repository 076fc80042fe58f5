"""Which weights dropout keeps: a hash of the call's seed, the row and the key.

The mask depends on no tile size, so every pass and backend makes the same one. Rows and keys are hashed apart, and
a weight costs only the mixing of the two. The mixer is Chris Wellons's "lowbias32".
"""

import torch
from torch import Tensor

FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x7FEB352D, 0x846CA68B
_LOW_BITS = 0xFFFFFFFF


def drop_threshold(dropout_p: float) -> int:
    """A weight is dropped when the top 24 bits of its hash are below this."""
    return round(dropout_p * (1 << 24))


def keep_scale(dropout_p: float) -> float:
    return 0.0 if dropout_p == 1 else 1 / (1 - dropout_p)


def _scramble(x: Tensor) -> Tensor:
    x = (x * FIRST_MULTIPLIER) & _LOW_BITS
    return ((x ^ (x >> 15)) * SECOND_MULTIPLIER) & _LOW_BITS


def _mix(x: Tensor) -> Tensor:
    x = _scramble(x ^ (x >> 16))
    return x ^ (x >> 16)


def kept(seed: Tensor, dropout_p: float, rows: Tensor, keys: Tensor) -> Tensor:
    """`rows` index the flattened log-sum-exp, and `keys` count from the start of the sequence. They broadcast."""
    row_hash = _mix((_mix((rows & _LOW_BITS) ^ seed[0]) + (rows >> 32)) & _LOW_BITS)
    key_hash = _mix((_mix(keys.to(torch.int64) ^ seed[1]) + seed[0]) & _LOW_BITS)
    return _scramble(row_hash ^ key_hash) >> 8 >= drop_threshold(dropout_p)
