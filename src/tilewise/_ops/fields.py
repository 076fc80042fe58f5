"""The tensors of a call as a flat list, and where each one has its batch and its heads."""

from collections.abc import Sequence
from typing import Any

from tilewise._problem import BlockLists, Captured, Tensors

# How many tensors the score function and the mask function read, or None in a call without functions.
Counts = tuple[int, int] | None

NAMES = Tensors._fields[:-1]
BY_KV_HEAD = ("k", "v", "k_scale", "v_scale", "indices")
_FULL_RANKS = {"q": 4, "k": 4, "v": 4, "bias": 4, "mask": 4, "qv": 4, "indices": 4, "sinks": 2, "alibi_slopes": 2}
_SCALES = ("q_scale", "k_scale", "v_scale")


def every_tensor(tensors: Tensors) -> tuple[Any, ...]:
    """The fields, with None for an absent one, and then all that the functions read."""
    if tensors.captured is None:
        return tensors[:-1]
    by_score, by_mask, lists = tensors.captured
    return (*tensors[:-1], *by_score, *by_mask, *(lists or ()))


def counts_of(tensors: Tensors) -> Counts:
    return None if tensors.captured is None else (len(tensors.captured.by_score), len(tensors.captured.by_mask))


def rebuilt(every: Sequence[Any], counts: Counts) -> Tensors:
    """The inverse of `every_tensor`."""
    tensors, read = Tensors(*every[: len(NAMES)]), tuple(every[len(NAMES) :])
    if counts is None:
        return tensors
    scored, both = counts[0], sum(counts)
    lists = BlockLists(*read[both:]) if read[both:] else None
    return tensors._replace(captured=Captured(read[:scored], read[scored:both], lists))


def full_rank(name: str, rank: int) -> int | None:
    """The rank at which a field of a dense call starts with (batch, heads). With fewer axes, it lacks the first."""
    return max(rank, 2) if name in _SCALES else _FULL_RANKS.get(name)
