"""Finds the sequences of a packed or cached call, and gathers those of one shape into a batch.

This reads offsets and lengths on the host, so on an accelerator it waits for them.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._problem import Problem, Tensors


class Places(NamedTuple):
    """Where tokens lie in a (batch, heads, seq, dim) tensor: two indices that broadcast to (sequences, tokens)."""

    outer: Tensor
    inner: Tensor

    def take(self, tensor: Tensor) -> Tensor:
        return tensor[self.outer, :, self.inner].transpose(1, 2)

    def put(self, tensor: Tensor, values: Tensor) -> None:
        tensor[self.outer, :, self.inner] = values.transpose(1, 2).to(tensor.dtype)


class Cohort(NamedTuple):
    """Sequences with the same query and key counts, whose first query lies on the key `diagonal`."""

    sequences: Tensor
    queries: Places
    keys: Places
    diagonal: int


def packed_ranges(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Starts and lengths, clamped so that wrong offsets stay inside the tensor."""
    offsets = offsets.long().clamp(0, tokens)
    return offsets[:-1], offsets.diff().clamp(min=0)


def cache_rows(problem: Problem, tensors: Tensors) -> Tensor:
    every = torch.arange(problem.sequences, device=problem.device)
    return every if tensors.cache_rows is None else tensors.cache_rows.long()


def cache_places(problem: Problem, tensors: Tensors, rows: Tensor, slots: Tensor) -> tuple[Places, Tensor]:
    """Where these slots of these rows lie, clamped into the cache, and which of them needed no clamping."""
    table = tensors.block_table
    safe_rows = rows.clamp(0, (tensors.k if table is None else table).shape[0] - 1)
    safe_slots = slots.clamp(0, problem.k_length - 1)
    valid = (rows == safe_rows) & (slots == safe_slots)
    if table is None:
        return Places(safe_rows, safe_slots), valid
    page_size = tensors.k.shape[2]
    pages = table[safe_rows, safe_slots // page_size].long()
    safe_pages = pages.clamp(0, tensors.k.shape[0] - 1)
    return Places(safe_pages, safe_slots % page_size), valid & (pages == safe_pages)


def cohorts(problem: Problem, tensors: Tensors) -> Iterator[Cohort]:
    every = torch.arange(problem.sequences, device=problem.device)
    zeros = torch.zeros_like(every)
    if tensors.q_offsets is None:
        q_rows, q_starts, q_lengths = every, zeros, zeros + problem.q_length
    else:
        q_rows, (q_starts, q_lengths) = zeros, packed_ranges(tensors.q_offsets, problem.q_length)
    if tensors.cache_lengths is None:
        assert tensors.k_offsets is not None
        k_starts, k_lengths = packed_ranges(tensors.k_offsets, problem.k_length)
        diagonals = k_lengths - q_lengths
    else:
        added = q_lengths if problem.packed and problem.appended else problem.appended
        ends = tensors.cache_lengths.long().clamp(0, problem.k_length) + added
        k_starts = zeros if tensors.left_padding is None else tensors.left_padding.long().clamp(min=0)
        # New tokens that do not fit are dropped, and the queries stay where they are.
        k_lengths, diagonals = (ends.clamp(max=problem.k_length) - k_starts).clamp(min=0), ends - k_starts - q_lengths

    by_shape = defaultdict(list)
    for sequence, shape in enumerate(zip(q_lengths.tolist(), k_lengths.tolist(), diagonals.tolist(), strict=True)):
        # A product's rounding can depend on how many are batched with it.
        by_shape[(*shape, sequence if problem.batch_invariant else 0)].append(sequence)
    for (q_length, k_length, diagonal, _), members in by_shape.items():
        if q_length == 0 or k_length == 0:
            continue
        chosen = torch.tensor(members, device=problem.device)
        queries = Places(q_rows[chosen, None], q_starts[chosen, None] + torch.arange(q_length, device=problem.device))
        slots = k_starts[chosen, None] + torch.arange(k_length, device=problem.device)
        if problem.cached:
            keys, _ = cache_places(problem, tensors, cache_rows(problem, tensors)[chosen, None], slots)
        else:
            keys = Places(zeros[chosen, None], slots)
        yield Cohort(chosen, queries, keys, diagonal)
