"""Checks of indices, and index arithmetic on packed sequences. Both stay on the device."""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import integer, required_tensor

# Offsets are int32.
_MAX_COUNT = 2**31 - 1


def token_count(name: str, value: Any) -> int:
    count = integer(name, value)
    if not 0 <= count <= _MAX_COUNT:
        raise ValueError(f"{name} is {count}; it must lie between 0 and {_MAX_COUNT}")
    return count


def check_beside(name: str, tensor: Any, owner_name: str, owner: Tensor) -> None:
    if required_tensor(name, tensor).device != owner.device:
        raise ValueError(f"{name} is on {tensor.device} but {owner_name} is on {owner.device}; move them to one device")


def check_indices(name: str, indices: Any, owner_name: str, owner: Tensor, count: int | None = None) -> None:
    check_beside(name, indices, owner_name, owner)
    if indices.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {indices.dtype}; cast it to torch.int32")
    if indices.ndim != 1 or (count is not None and indices.shape[0] != count):
        wanted = "have one dimension" if count is None else f"be ({count},), to match {owner_name}"
        raise ValueError(f"{name} has shape {tuple(indices.shape)}; it must {wanted}")


def count_sequences(name: str, x: Tensor, offsets_name: str, offsets: Tensor | None) -> int:
    """The sequences in x, which is a batch, or packed by these offsets."""
    if offsets is None:
        return x.shape[0]
    check_indices(offsets_name, offsets, name, x)
    if offsets.shape[0] < (2 if x.shape[0] else 1):
        raise ValueError(f"{offsets_name} holds no sequence; it must be (sequences + 1,), starting with 0")
    return offsets.shape[0] - 1


def offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def equal_offsets(sequences: int, length: int, device: torch.device) -> Tensor:
    return torch.arange(sequences + 1, dtype=torch.int32, device=device) * length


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
