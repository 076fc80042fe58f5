"""Where each sequence of a packed or cached call lies. Whatever the index tensors hold, the result is in bounds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.band import band_of_keys, first_seen
from tilewise._kernels.shared.extents import Shape, Span, plain_span
from tilewise._kernels.shared.integers import clamp, quotient
from tilewise._kernels.shared.views import View, address, plain_strides_of
from tilewise._problem import UNLIMITED, Problem, Tensors


class Ragged(NamedTuple):
    """The index tensors of a call. Those that it lacks are None, and cost no instruction.

    `skip_unit` is None unless a window or a chunk leaves the start of a cache behind. Then it is a page's size, or 1.
    """

    q_offsets: Any
    k_offsets: Any
    cache_lengths: Any
    cache_rows: Any
    left_padding: Any
    row_count: Any
    appended: Any
    skip_unit: Any


class Pages(NamedTuple):
    table: View
    total: Any


def plan_ragged(problem: Problem, tensors: Tensors) -> Callable[[Tensors], Ragged]:
    row_count = (tensors.k if tensors.block_table is None else tensors.block_table).shape[0]
    skips = problem.cached and (problem.left != UNLIMITED or problem.chunk is not None)
    numbers = row_count, problem.appended, (problem.page_size or 1) if skips else None
    return lambda t: Ragged(t.q_offsets, t.k_offsets, t.cache_lengths, t.cache_rows, t.left_padding, *numbers)


def plan_pages(tensors: Tensors) -> Callable[[Tensors], Pages | None]:
    if tensors.block_table is None:
        return lambda tensors: None
    strides, count = plain_strides_of(tensors.block_table[:, None]), tensors.k.shape[0]
    return lambda tensors: Pages(View(tensors.block_table, *strides), count)


@triton.jit
def packed_range(offsets: tl.tensor, sequence: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tuple:
    """Sequences -1 and `sequences` are the tokens before the first offset and after the last."""
    start = clamp(tl.load(offsets + sequence, (sequence >= 0) & (sequence <= sequences), 0), 0, tokens)
    end = clamp(tl.load(offsets + sequence + 1, sequence < sequences, tokens), start, tokens)
    return start, end - start


@triton.jit
def sequence_of(offsets: tl.tensor, sequences: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The last sequence that starts at or before the token."""
    low, high = token * 0, sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        started = tl.load(offsets + middle) <= token
        low, high = tl.where(started, middle, low), tl.where(started, high, middle - 1)
    return low


@triton.jit
def cache_row_of(ragged: Ragged, sequence: tl.tensor) -> tl.tensor:
    """As the caller gave it, which may be out of range."""
    row = sequence
    if ragged.cache_rows is not None:
        row = tl.load(ragged.cache_rows + sequence)
    return row


@triton.jit
def span_of(ragged: Ragged, shape: Shape, sequence: tl.tensor) -> Span:
    """`sequence` is a scalar or a vector."""
    zero = sequence * 0
    real = clamp(sequence, 0, shape.sequences - 1)
    q_row, q_start, q_length = real, zero, zero + shape.q_length
    kv_row, k_start, k_length = real, zero, zero + shape.k_length
    added = zero + ragged.appended
    if ragged.q_offsets is not None:
        q_row = zero
        q_start, q_length = packed_range(ragged.q_offsets, sequence, shape.sequences, shape.q_length)
        added = tl.where(added > 0, q_length, 0)
    if ragged.k_offsets is not None:
        kv_row = zero
        k_start, k_length = packed_range(ragged.k_offsets, sequence, shape.sequences, shape.k_length)
    if ragged.cache_lengths is None:
        span = plain_span((q_row, q_start, q_length, kv_row, k_start, k_length))
    else:
        kv_row = clamp(cache_row_of(ragged, real), 0, ragged.row_count - 1)
        # New tokens that do not fit are dropped, and the queries stay where they are.
        end = clamp(tl.load(ragged.cache_lengths + real), 0, shape.k_length) + added
        stored_end = tl.minimum(end, shape.k_length)
        if ragged.left_padding is not None:
            k_start = clamp(tl.load(ragged.left_padding + real), 0, stored_end)
        span = Span(q_row, q_start, q_length, kv_row, k_start, stored_end - k_start, end - k_start - q_length, zero)
        if ragged.skip_unit is not None:
            span = _without_keys_left_behind(span, shape, ragged.skip_unit)
    return span


@triton.jit
def _without_keys_left_behind(span: Span, shape: Shape, unit: tl.tensor) -> Span:
    """An engine reuses the slots that no query sees any more. They may hold NaN, which a weight of 0 would pass on."""
    first_slot = span.k_start + clamp(first_seen(band_of_keys(shape, span), 0), 0, span.k_length)
    skipped = tl.maximum(quotient(first_slot, unit) * unit - span.k_start, 0)
    k_start, k_length, diagonal = span.k_start + skipped, span.k_length - skipped, span.diagonal - skipped
    return Span(span.q_row, span.q_start, span.q_length, span.kv_row, k_start, k_length, diagonal, skipped)


@triton.jit
def page_entry(pages: Pages, row: tl.tensor, slot: tl.tensor, used: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """The block table's entry for a slot, as the caller gave it. Slots that are not `used` read nothing, and get 0."""
    return tl.load(address(pages.table, row, 0, slot // PAGE_SIZE), used, 0)
