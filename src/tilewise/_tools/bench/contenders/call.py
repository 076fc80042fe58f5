"""What a contender makes of a workload: a function, and its tensors in the layout that it likes best."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._api.arguments import as_batch_of_one, as_packed
from tilewise._tools.bench.inputs import Inputs


class Unsupported(Exception):
    """A contender cannot run this workload. The message says why."""


class Layout(NamedTuple):
    """From (batch, heads, seq, dim) to a contender's own layout, and back."""

    to_own: Callable[[Tensor], Tensor]
    from_own: Callable[[Tensor], Tensor]


def _laid_out(x: Tensor) -> Tensor:
    """Unlike `contiguous`, it also gives an axis of one the stride that a peer's own tensors would have."""
    return x.clone(memory_format=torch.contiguous_format)


HEADS_FIRST = Layout(lambda x: x, lambda x: x)
TOKENS_FIRST = Layout(lambda x: _laid_out(x.transpose(1, 2)), lambda x: x.transpose(1, 2))
PACKED = Layout(lambda x: _laid_out(as_packed(x)), as_batch_of_one)


@dataclass(frozen=True)
class Call:
    """`tensors` are q, k and v, or q and a latent cache.

    `fp8` says that the inputs are rounded to FP8 on the way, and `backend` which of ours takes the call.
    """

    function: Callable[..., Tensor]
    tensors: tuple[Tensor, ...]
    layout: Layout = HEADS_FIRST
    fp8: bool = False
    backend: str | None = None


def refuse_if(condition: object, reason: str) -> None:
    if condition:
        raise Unsupported(reason)


def refuse_uneven_and_fp8(inputs: Inputs) -> None:
    refuse_if(inputs.workload.lengths and inputs.mask is None, "it takes no length for each sequence")
    refuse_if(inputs.workload.dtype == "fp8", "it has no FP8")


def refuse_pattern(inputs: Inputs) -> None:
    refuse_if(inputs.workload.pattern, "the benchmark gives it no mask or score function")


def dense_mask(inputs: Inputs) -> Tensor:
    """The workload's pattern, for a contender that takes a mask only as a tensor."""
    refuse_if(inputs.pattern.score_mod, "it takes no score function")
    return torch.stack([inputs.seen_by(head) for head in range(inputs.mask_heads)])[None]
