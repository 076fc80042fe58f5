"""Index arithmetic on packed sequences. It stays on the device."""

import torch
from torch import Tensor


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def locate_tokens(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its index within it. Tokens past the last offset count on from the last sequence."""
    every = torch.arange(tokens, device=offsets.device)
    sequence = torch.searchsorted(offsets[1:-1].contiguous(), every, right=True)
    return sequence, every - offsets[sequence]


def used_first(offsets: Tensor, used: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """An order of the tokens that packs the first `used` of each sequence ahead of the rest, and their offsets."""
    used = torch.minimum(used.clamp(min=0), offsets.diff())
    sequence, step = locate_tokens(offsets, tokens)
    unused = (step < 0) | (step >= used[sequence])
    return unused.to(torch.uint8).argsort(stable=True), offsets_of(used)
