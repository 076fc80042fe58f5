"""Picks runs of tokens out of a tensor. The host knows where they lie, so nothing here waits for the device."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Runs(NamedTuple):
    """Laid end to end, run i reaches from `offsets[i]` to `offsets[i + 1]`. In its tensor it lies `shifts[i]` later."""

    offsets: tuple[int, ...]
    shifts: tuple[int, ...]

    @classmethod
    def of(cls, runs: Sequence[range]) -> "Runs":
        offsets = (0, *itertools.accumulate(map(len, runs)))
        return cls(offsets, tuple(run.start - offset for run, offset in zip(runs, offsets, strict=False)))

    @classmethod
    def single(cls, start: int, stop: int) -> "Runs":
        return cls((0, stop - start), (start,))

    def indices(self, device: torch.device) -> Tensor:
        count, lengths = self.offsets[-1], on_device(self.offsets, device).diff()
        shifts = on_device(self.shifts, device).repeat_interleave(lengths, output_size=count)
        return torch.arange(count, device=device) + shifts

    def places(self, device: torch.device) -> slice | Tensor:
        """A slice where one will do, since that copies nothing."""
        shift = self.shifts[0]
        if self.shifts[1:] == self.shifts[:-1]:
            return slice(shift, shift + self.offsets[-1])
        return self.indices(device)


def on_device(numbers: Sequence[int], device: torch.device) -> Tensor:
    """A copy from memory that is not pinned may wait for the stream."""
    on_host = torch.tensor(numbers, dtype=torch.int32, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host.to(device)


def take(x: Tensor, places: slice | Tensor) -> Tensor:
    """Tokens of a (batch, heads, tokens, dim) tensor. A copy has the memory order of a packed one."""
    if isinstance(places, slice):
        return x[:, :, places]
    return x.transpose(1, 2).index_select(1, places).transpose(1, 2)


def add_at(total: Tensor, places: slice | Tensor, part: Tensor) -> None:
    if isinstance(places, slice):
        total[:, :, places].add_(part)
    else:
        total.index_add_(2, places, part.to(total.dtype))
