"""Turns a ticket, the index of a piece of work, into the tile that it stands for.

Tiles go head by head, so that those that run together stream the same tensors from L2. Only the last few heads are
mixed, dearest tiles first, so that the last to finish are short: mixing all that fit L2 is up to 40% slower at 512
tokens. For ragged calls a small kernel first writes a table of the tiles, so no length is needed on the host.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewise._kernels.shared.buffers import plan_buffer
from tilewise._kernels.shared.extents import Shape, Span, dense_span, plain_span, shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import clamp, quotient
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.masks import Patch, is_masked
from tilewise._kernels.shared.sequences import Ragged, plan_ragged, span_of
from tilewise._problem import UNLIMITED, Problem, Tensors

# An entry holds a sequence, its first entry, and as much of its span as does not follow from the rest.
_PLAIN_FIELDS, _CACHED_FIELDS = tl.constexpr(8), tl.constexpr(16)
_SORTED_TOGETHER = tl.constexpr(64)
_L2_SHARE = 0.64
# Tiles of mixed heads, for each processor. Under a causal mask the dearest tile is twice the mean.
_TAIL = 2


class Schedule(NamedTuple):
    """`table` starts with its count of entries, and has one for each tile of a head. It is None for a dense call.

    The heads of the last `tail` tiles are mixed, as far as their streams fit in L2. `cached` is None or 1.
    """

    table: Any
    cached: Any
    heads: Any
    heads_per_stream: Any
    tokens_in_l2: Any
    tail: Any


class Tile(NamedTuple):
    """`rank` counts a sequence's tiles from the dearest."""

    sequence: Any
    head: Any
    rank: Any
    span: Span


def plan_schedule(
    problem: Problem, tensors: Tensors, patch: Patch, heads: int, token_bytes: int, few: int = 0
) -> tuple[int, Callable[[Tensors], Schedule]]:
    """The most tickets that there can be, and a function that makes a call's schedule.

    `token_bytes` is what a tile reads for each token that streams past it. Sequences of `few` queries or fewer get
    no tiles: the decode kernel has them.
    """
    gpu, equally_dear = (
        required_gpu(problem.device),
        problem.left == problem.right == UNLIMITED and problem.chunk is None and not is_masked(tensors),
    )
    tokens_in_l2, tail = int(gpu.l2_bytes * _L2_SHARE) // token_bytes, 0 if equally_dear else _TAIL * gpu.processors
    tiling = Patch(patch.tile_rows, 0, patch.by_keys)
    rest = (1 if problem.cached else None, heads, 1 if tiling.by_keys else problem.group, tokens_in_l2, tail)
    length = problem.k_length if tiling.by_keys else problem.q_length
    if problem.packed:
        entries = length // tiling.tile_rows + min(problem.sequences + 2, length)
    else:
        entries = problem.sequences * triton.cdiv(length, tiling.tile_rows)
    if not problem.ragged:
        dense = Schedule(None, *rest)
        return entries * heads, lambda tensors: dense
    launch, shape, ragged = Launch(table_kernel, problem.device), shape_of(problem), plan_ragged(problem, tensors)

    size = (entries + 1) * (_CACHED_FIELDS if problem.cached else _PLAIN_FIELDS).value
    new_table = plan_buffer([size], torch.int32, problem.device)

    def make(tensors: Tensors) -> Schedule:
        table = new_table()
        launch(1, table, entries, shape, ragged(tensors), few, tiling)
        return Schedule(table, *rest)

    return entries * heads, make


@triton.jit
def table_kernel(
    table: tl.tensor, capacity: tl.tensor, shape: Shape, ragged: Ragged, few: tl.tensor, tiling: tl.constexpr
) -> None:
    """One program writes the whole table, so that no entry can mix two sequences, even if the offsets are wrong."""
    FIELDS: tl.constexpr = _PLAIN_FIELDS if ragged.cache_lengths is None else _CACHED_FIELDS
    lane, field = tl.arange(0, _SORTED_TOGETHER), tl.arange(0, FIELDS)[None, :]
    # Tokens outside all sequences form two more, with nothing to see, so that their rows are written as zeros.
    STRAYS: tl.constexpr = 0 if ragged.q_offsets is None else 1
    used = 0
    for first in range(-STRAYS, shape.sequences + STRAYS, _SORTED_TOGETHER):
        sequence = first + lane
        span = span_of(ragged, shape, sequence)
        real = (sequence >= 0) & (sequence < shape.sequences)
        q_length, k_length = span.q_length, span.k_length
        if tiling.by_keys:
            q_length = tl.where(real, q_length, 0)
            held, cost = k_length, q_length
        else:
            k_length = tl.where(real, k_length, 0)
            held, cost = tl.where(real & (q_length <= few), 0, q_length), k_length
        tiles = tl.where(sequence < shape.sequences + STRAYS, (held + (tiling.tile_rows - 1)) // tiling.tile_rows, 0)
        ahead = (cost[None, :] > cost[:, None]) | ((cost[None, :] == cost[:, None]) & (lane[None, :] < lane[:, None]))
        first_entry = used + tl.sum(tl.where(ahead, tiles[None, :], 0), 1)

        entry = tl.where(field == 0, clamp(sequence, 0, shape.sequences - 1)[:, None], first_entry[:, None])
        members = (span.q_row, span.q_start, q_length, span.kv_row, span.k_start, k_length, span.diagonal, span.skipped)
        for index in tl.static_range(6 if ragged.cache_lengths is None else 8):
            entry = tl.where(field == index + 2, members[index][:, None], entry)
        for rank in range(tl.max(tiles)):
            position = first_entry + rank
            wanted = (rank < tiles) & (position < capacity)
            tl.store(table + (position[:, None] + 1) * FIELDS + field, entry, wanted[:, None])
        used = tl.minimum(used + tl.sum(tiles), capacity)
    tl.store(table, used)


@triton.jit
def ticket_count(schedule: Schedule, shape: Shape, SIZE: tl.constexpr, BY_KEYS: tl.constexpr) -> tl.tensor:
    if schedule.table is None:
        entries = shape.sequences * (((shape.k_length if BY_KEYS else shape.q_length) + (SIZE - 1)) // SIZE)
    else:
        entries = tl.load(schedule.table)
    return entries * schedule.heads


@triton.jit
def tile_of(ticket: tl.tensor, schedule: Schedule, shape: Shape, SIZE: tl.constexpr, BY_KEYS: tl.constexpr) -> Tile:
    if schedule.table is None:
        head, rank = _ranked(ticket, schedule, shape.sequences, shape.q_length, shape.k_length, SIZE, BY_KEYS)
        sequence, head = head // schedule.heads, head % schedule.heads
        span = dense_span(shape, sequence)
    else:
        entry = schedule.table + (ticket // schedule.heads + 1) * (
            _PLAIN_FIELDS if schedule.cached is None else _CACHED_FIELDS
        )
        sequence, within = tl.load(entry), ticket - tl.load(entry + 1) * schedule.heads
        stored: tl.tuple = ()
        for index in tl.static_range(6 if schedule.cached is None else 8):
            stored += (tl.load(entry + 2 + index),)
        span = span_from(stored)
        head, rank = _ranked(within, schedule, 1, span.q_length, span.k_length, SIZE, BY_KEYS)
    return Tile(sequence, head, rank, span)


@triton.jit
def span_from(stored: tl.tuple) -> Span:
    """From the members that a table keeps: all for a cache, and otherwise the first six."""
    if len(stored) == 6:
        span = plain_span(stored)
    else:
        span = Span(stored[0], stored[1], stored[2], stored[3], stored[4], stored[5], stored[6], stored[7])
    return span


@triton.jit
def _ranked(
    index: tl.tensor,
    schedule: Schedule,
    sequences: tl.tensor,
    q_length: tl.tensor,
    k_length: tl.tensor,
    SIZE: tl.constexpr,
    BY_KEYS: tl.constexpr,
) -> tuple:
    """The head, counted over all these sequences, and the rank of the index-th tile."""
    heads = sequences * schedule.heads
    ranks = tl.maximum(((k_length if BY_KEYS else q_length) + (SIZE - 1)) // SIZE, 1)
    streams = tl.maximum(schedule.tokens_in_l2 // tl.maximum(q_length if BY_KEYS else k_length, 1), 1)
    mixed = tl.minimum(tl.minimum(streams * schedule.heads_per_stream, heads), (schedule.tail + ranks - 1) // ranks)
    in_tail = index >= (heads - mixed) * ranks
    within = tl.where(in_tail, index - (heads - mixed) * ranks, index)
    divisor = tl.where(in_tail, mixed, ranks)
    rounds = quotient(within, divisor)
    remainder = within - rounds * divisor
    return tl.where(in_tail, heads - mixed + remainder, rounds), tl.where(in_tail, rounds, remainder)
