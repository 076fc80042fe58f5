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
from tilewise._kernels.shared.sequences import Ragged, span_of
from tilewise._kernels.shared.walks import Walk, band_walk, block_count
from tilewise._problem import UNLIMITED, Problem

COHORT = 256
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
def count_parts(sequences: tl.tensor, cut: Cut, ragged: Ragged, shape: Shape, KEYS: tl.constexpr) -> tl.tensor:
    """The parts of each sequence of a cohort. One without keys has one, and one that is not decoded has none."""
    span = span_of(ragged, shape, sequences)
    decoded = (sequences < shape.sequences) & (span.q_length > 0) & (span.q_length <= cut.few)
    blocks = tl.where(decoded, block_count(walk_of_sequence(span, shape, KEYS)), 0)
    total = tl.sum(blocks)
    blocks_per_part = tl.cdiv(total, cut.target)
    if sequences.shape[0] > 1:
        uneven = tl.sum(tl.where(decoded, tl.max(blocks) - blocks, 0)) > total // 4
        blocks_per_part = tl.where(uneven, tl.cdiv(blocks_per_part, _FINER_WHEN_UNEVEN), blocks_per_part)
    blocks_per_part = tl.maximum(tl.maximum(blocks_per_part, cut.least_blocks), tl.cdiv(blocks, cut.most_parts))
    return tl.where(decoded, tl.maximum(tl.cdiv(blocks, blocks_per_part), 1), 0)
