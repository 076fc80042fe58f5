"""The orthogonal matrix that spreads outliers before q and k are quantised."""

import functools

import torch
from torch import Tensor

# Fixed signs, so that a constant vector does not collapse into one element. Stored keys depend on them.
SIGN_MULTIPLIER = 0x2C9277B5
MAX_WIDTH = 128


def rotation_width(dim: int) -> int:
    """Elements are mixed in runs of this many: the largest power of two that divides the head dim, up to a limit."""
    return min(dim & -dim, MAX_WIDTH)


def rotation_matrix(width: int, device: torch.device) -> Tensor:
    """A Hadamard matrix with some rows negated. Its entries are ±1, so the caller divides by sqrt(width)."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device=device)
    hadamard = functools.reduce(torch.kron, [pair] * (width.bit_length() - 1))
    rows = torch.arange(width, device=device)
    return hadamard * (1 - 2 * ((rows * rows * SIGN_MULTIPLIER >> 20) & 1))[:, None]
