"""What a model carries to its layers in place of a mask."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor

from tilewise._api.arguments import Window

# The attribute of a full mask that holds a Visibility. A user's own mask has none, and is never split at a restart.
UNPADDED_CAUSAL = "_tilewise_unpadded_causal"

_NOT_A_TENSOR = "with tilewise it is not a tensor, and this model needs one; use attn_implementation='eager'"


@dataclass
class Visibility:
    """Which keys each query sees, in memory that is linear in the length.

    Attributes:
        shape: That of the mask which this stands for, (batch, 1, queries, key slots).
        filled: How many of the slots hold keys, if not all. `causal` and `window` align to the last of those.
        chunk: Counted from each row's first key, or from each packed sequence's.
        spans: Each row's first key, and the slot after its last: int32, (batch,).
        key_mask: (batch, 1, 1, filled slots), for padding that spans cannot describe.
        offsets: The bounds of packed sequences, counted through the whole batch.
        in_training: A faster stand-in, which differs only in the outputs at padding positions.
        dropped: How many queries the model has sliced off the front of each row. `offsets` still counts them.
        read_positions: The position_ids that a layer last searched for restarts, so that the next need not.
        read_offsets: What it found.
        apart: The FunctionMask that a layer last made to keep samples apart, after the two tensors that marked them.
    """

    shape: tuple[int, int, int, int]
    causal: bool = False
    window: Window | None = None
    filled: int | None = None
    chunk: int | None = None
    spans: tuple[Tensor, Tensor] | None = None
    key_mask: Tensor | None = None
    offsets: Tensor | None = None
    in_training: "Visibility | None" = None
    dropped: int = 0
    read_positions: Tensor | None = None
    read_offsets: Tensor | None = None
    apart: tuple[Tensor, Tensor, Any] | None = None

    # Models reshape masks of a lower rank, and pass those of rank 4 along.
    ndim: ClassVar[int] = 4

    def dim(self) -> int:
        return self.ndim

    @property
    def keys_are_queries(self) -> bool:
        return self.dropped + self.shape[2] == (self.shape[3] if self.filled is None else self.filled)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"attention_mask has no {name}: {_NOT_A_TENSOR}")

    def __getitem__(self, index: Any) -> "Visibility":
        """The diagonal is aligned to the last queries already."""
        batch, heads, queries, slots = self.shape
        kept = last_queries(index, queries)
        if kept is None:
            raise TypeError(f"attention_mask cannot be indexed: {_NOT_A_TENSOR}")
        if kept == queries:
            return self
        return replace(
            self,
            shape=(batch, heads, kept, slots),
            dropped=self.dropped + queries - kept,
            in_training=None if self.in_training is None else self.in_training[index],
            apart=None,
        )


def last_queries(index: Any, queries: int) -> int | None:
    """How many queries are left by `[:, :, -n:, :]`, as Gemma 4 slices its mask. None for any other index."""
    all_slices = isinstance(index, tuple) and all(isinstance(x, slice) for x in index)
    bounds = [(x.start, x.stop, x.step) for x in index] if all_slices else []
    start, whole = bounds[2][0] if len(bounds) == 4 else None, (None, None, None)
    if start is None or start > 0 or bounds != [whole, whole, (start, None, None), whole]:
        return None
    return queries if start == 0 else min(-start, queries)


def spans_as_mask(spans: tuple[Tensor, Tensor], slots: int) -> Tensor:
    starts, ends = spans
    every = torch.arange(slots, device=starts.device)
    return ((every >= starts[:, None]) & (every < ends[:, None]))[:, None, None]
