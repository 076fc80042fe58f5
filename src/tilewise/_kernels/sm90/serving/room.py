"""How a serving kernel tiles a step, and how much room the pieces of any step of these sizes can need."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
from triton.experimental.gluon import language as gl

from tilewise._kernels.shared.gpu import required_gpu
from tilewise._problem import Problem, Tensors

_SLOTS_PER_PROCESSOR = 3
# With batch_invariant, only a sequence's own lengths may decide its parts, and there must be room for all of them.
INVARIANT_PARTS, INVARIANT_LEAST_KEYS, _INVARIANT_ROWS = gl.constexpr(16), gl.constexpr(1024), 32


@dataclass(frozen=True)
class Tiling:
    """`merge_cost` is the time, in blocks, that it takes to store and merge a whole tile's part."""

    rows: int
    keys: int
    merge_cost: float
    invariant: bool
    chosen: bool
    tree: bool


class Room(NamedTuple):
    """The most pieces, and the slots for the parts of split units. `chosen_blocks` holds a query's indices."""

    entries: Any
    slots: Any
    rows_per_slot: Any
    processors: Any
    kv_heads: Any
    chosen_blocks: Any
    most_parts: Any


def room_for(problem: Problem, tensors: Tensors, tiling: Tiling) -> Room:
    processors, rows = required_gpu(problem.device).processors, problem.q_length * problem.group
    chosen_blocks = 0 if tensors.indices is None else max(triton.cdiv(tensors.indices.shape[3], tiling.keys), 1)
    if tiling.chosen:
        tiles = tensors.q.shape[0] * problem.q_length * triton.cdiv(problem.group, tiling.rows)
    elif problem.packed:
        tiles = rows // tiling.rows + min(problem.sequences + 2, problem.q_length)
    else:
        tiles = problem.sequences * triton.cdiv(rows, tiling.rows)
    units, blocks = tiles * problem.kv_heads, chosen_blocks or triton.cdiv(problem.k_length, tiling.keys)
    rows_per_slot = min(problem.group if tiling.chosen else rows, tiling.rows)
    if tiling.invariant:
        rows_per_slot = min(rows_per_slot, max(_INVARIANT_ROWS, problem.group))
        parts = min(triton.cdiv(blocks * tiling.keys, INVARIANT_LEAST_KEYS.value), INVARIANT_PARTS.value)
        # Offsets that overlap can give every sequence a query, however few tokens there are.
        decoded = problem.sequences * problem.kv_heads * triton.cdiv(problem.group, tiling.rows)
        slots = decoded * parts if parts > 1 else 0
    else:
        slots = min(units * blocks, _SLOTS_PER_PROCESSOR * processors)
    most_parts = min(problem.splits or blocks, blocks)
    slots = slots if most_parts > 1 else 0
    return Room(units + slots, slots, rows_per_slot, processors, problem.kv_heads, chosen_blocks, most_parts)
