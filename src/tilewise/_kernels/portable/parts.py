"""How the decode kernel cuts keys into parts. The cut is made on the GPU, so a captured graph serves any lengths.

A part is a run of one sequence's key blocks. Each gets one program for every unit, which is a tile of the queries
that share a key head. Sequences are balanced against each other in cohorts, as many as one program can scan at once.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.band import band_of_keys
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import quotient
from tilewise._kernels.shared.walks import Walk, band_walk, block_count, narrowed
from tilewise._problem import UNLIMITED, Problem

# One warp scans a small cohort with no barrier. Idle programs scan too, so that saves 2 µs of 26 at batch 8.
_SMALL_COHORT, _COHORT = 32, 256
# Parts of uneven sequences do not end together. Finer ones keep the last from running alone for long.
_FINER_WHEN_UNEVEN = tl.constexpr(4)
_LEAST_KEYS = 64
# With batch_invariant, only a sequence's own length may decide its parts.
_INVARIANT_PARTS, _INVARIANT_LEAST_KEYS = 32, 1024


class Cut(NamedTuple):
    """A cohort is cut into about `target` parts, and has `room` for that many. No part has under `least_blocks`."""

    target: Any
    most_parts: Any
    least_blocks: Any
    room: Any
    row_tiles: Any
    units: Any
    few: Any


def cohort_of(problem: Problem) -> int:
    if not problem.cached or problem.sequences == 1:
        return 1
    return _SMALL_COHORT if problem.sequences <= _SMALL_COHORT else _COHORT


def plan_cut(problem: Problem, few: int, rows: int, keys: int, cohort: int, programs_per_processor: int) -> Cut:
    row_tiles = triton.cdiv(few * problem.group, rows)
    units, members = problem.kv_heads * row_tiles, min(cohort, problem.sequences)
    if problem.splits is not None:
        target, most_parts, least_keys = UNLIMITED, min(problem.splits, UNLIMITED), 1
    elif problem.batch_invariant:
        target, most_parts, least_keys = UNLIMITED, _INVARIANT_PARTS, _INVARIANT_LEAST_KEYS
    else:
        programs = required_gpu(problem.device).processors * programs_per_processor
        target = max(programs // (units * triton.cdiv(problem.sequences, cohort)), 1)
        most_parts, least_keys = UNLIMITED, _LEAST_KEYS
    least_blocks = triton.cdiv(least_keys, keys)
    blocks = triton.cdiv(problem.k_length, keys)
    balanced = target if members == 1 else target * _FINER_WHEN_UNEVEN.value + members
    room = min(balanced, members * min(most_parts, triton.cdiv(blocks, least_blocks)))
    return Cut(target, most_parts, least_blocks, room, row_tiles, units, few)


@triton.jit
def walk_of_sequence(span: Span, shape: Shape, KEYS: tl.constexpr) -> Walk:
    return band_walk(band_of_keys(shape, span), 0, span.q_length - 1, KEYS)


@triton.jit
def count_parts(sequences: tl.tensor, span: Span, cut: Cut, shape: Shape, KEYS: tl.constexpr) -> tl.tensor:
    """The parts of each sequence of a cohort. One without keys has one, and one that is not decoded has none."""
    decoded = (sequences < shape.sequences) & (span.q_length > 0) & (span.q_length <= cut.few)
    blocks = tl.where(decoded, block_count(walk_of_sequence(span, shape, KEYS)), 0)
    total = tl.sum(blocks)
    blocks_per_part = _divided_up(total, cut.target)
    if sequences.shape[0] > 1:
        uneven = tl.sum(tl.where(decoded, tl.max(blocks) - blocks, 0)) > total // 4
        blocks_per_part = tl.where(uneven, _divided_up(blocks_per_part, _FINER_WHEN_UNEVEN), blocks_per_part)
    blocks_per_part = tl.maximum(tl.maximum(blocks_per_part, cut.least_blocks), _divided_up(blocks, cut.most_parts))
    return tl.where(decoded, tl.maximum(_divided_up(blocks, blocks_per_part), 1), 0)


@triton.jit
def find_part(members: tl.tensor, spans: Span, cut: Cut, shape: Shape, KEYS: tl.constexpr) -> tuple:
    """This program's sequence among the `members` of its cohort, its part, and how many parts that sequence has.

    A program that is left over gets a part past the last.
    """
    turn = quotient(tl.program_id(0), cut.units)
    cohort = quotient(turn, cut.room)
    place, counts = turn - cohort * cut.room, count_parts(members, spans, cut, shape, KEYS)
    if members.shape[0] == 1:
        sequence, part, parts = cohort, place, tl.sum(counts)
    else:
        before = tl.cumsum(counts) <= place
        sequence = cohort * members.shape[0] + tl.sum(before.to(tl.int32))
        part = place - tl.sum(tl.where(before, counts, 0))
        parts = tl.sum(tl.where(members == sequence, counts, 0))
    return sequence, part, parts


@triton.jit
def members_of_cohort(cut: Cut, SIZE: tl.constexpr) -> tl.tensor:
    return quotient(quotient(tl.program_id(0), cut.units), cut.room) * SIZE + tl.arange(0, SIZE)


@triton.jit
def part_of_walk(walk: Walk, part: tl.tensor, parts: tl.tensor) -> Walk:
    share = tl.where(part < parts, _divided_up(block_count(walk), tl.maximum(parts, 1)), 0)
    return narrowed(walk, walk.start + part * share, walk.start + (part + 1) * share)


@triton.jit
def _divided_up(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return quotient(a + b - 1, tl.cast(b, tl.int32))
