"""What a model carries to its layers in place of a mask."""

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from tilewise._api.arguments import Window

_NOT_A_TENSOR = "with tilewise it is not a tensor, and this model needs one; use attn_implementation='sdpa' or 'eager'"


@dataclass
class Visibility:
    """Which keys each query sees, in memory that is linear in the length.

    Attributes:
        shape: That of the mask which this stands for, (batch, 1, queries, key slots).
        filled: How many of the slots hold keys, if not all. `causal` and `window` align to the last of those.
        spans: Each row's first key, and the slot after its last: int32, (batch,).
        key_mask: (batch, 1, 1, filled slots), for padding that spans cannot describe.
        offsets: The bounds of packed sequences, counted through the whole batch.
        in_training: A faster stand-in, which differs only in the outputs at padding positions.
    """

    shape: tuple[int, int, int, int]
    causal: bool = False
    window: Window | None = None
    filled: int | None = None
    spans: tuple[Tensor, Tensor] | None = None
    key_mask: Tensor | None = None
    offsets: Tensor | None = None
    in_training: "Visibility | None" = None

    # Models reshape masks of a lower rank, and pass those of rank 4 along.
    ndim: ClassVar[int] = 4

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"attention_mask has no {name}: {_NOT_A_TENSOR}")

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(f"attention_mask cannot be indexed: {_NOT_A_TENSOR}")


def spans_as_mask(spans: tuple[Tensor, Tensor], slots: int) -> Tensor:
    starts, ends = spans
    every = torch.arange(slots, device=starts.device)
    return ((every >= starts[:, None]) & (every < ends[:, None]))[:, None, None]
