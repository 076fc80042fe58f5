"""Few queries against many keys: the keys are split over the processors, and the parts merged by their maxima.

The query heads that share a key head are the rows of one tile, so they share its loads. Credit for the idea goes to
Flash-Decoding (Dao, Haziza, Massa and Sizov, 2023).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewise._kernels.portable.parts import (
    Cut,
    cohort_of,
    count_parts,
    find_part,
    members_of_cohort,
    part_of_walk,
    plan_cut,
    walk_of_sequence,
)
from tilewise._kernels.portable.prefetch import can_prefetch, prefetch_first_block
from tilewise._kernels.portable.scoring import Queries, without_masked_ends
from tilewise._kernels.portable.softmax import Extras, Running, attend, load_queries, load_second_queries
from tilewise._kernels.portable.tiles import MOST_DECODED, configure_decode
from tilewise._kernels.shared.buffers import outline_of, plan_buffer
from tilewise._kernels.shared.counters import MOST_COUNTERS, zeroed_counters
from tilewise._kernels.shared.extents import Shape, Span, shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import store_rows
from tilewise._kernels.shared.rule import Rule, in_base_2, plan_rule
from tilewise._kernels.shared.sequences import Ragged, plan_ragged, span_of
from tilewise._kernels.shared.sources import KeySource, plan_key_source, plan_second_queries
from tilewise._kernels.shared.statistics import LOWEST, Fill, Stats, close_rows, row_index, store_stats
from tilewise._kernels.shared.trees import masking_drafts, plan_levels
from tilewise._kernels.shared.views import View, address, strides_of
from tilewise._kernels.shared.walks import stored_walk
from tilewise._problem import TRAINING_STATS, Problem, Tensors

_FEW_QUERIES = 16
# From this many keys on, more queries are split by keys too, if their tiles would leave most processors idle.
_MANY_KEYS = 4096
# A row of a part is stored as its output, then its maximum and sum, padded to keep rows on 16 bytes.
_EXTRA = tl.constexpr(4)
_ROWS_AT_ONCE = tl.constexpr(4)
# One program that merges waits for L2 in each round, while the merge kernel has a program for each row.
_MOST_ROUNDS = 2
# For one sequence, the merge kernel costs the host 5 µs and saves the GPU 0.6. Past this, the host is not waited for.
_HOST_BOUND_BYTES = 48 << 20


class Outputs(NamedTuple):
    out: View
    stats: Stats
    partials: Any
    rows_per_part: Any


class Arrivals(NamedTuple):
    """If they are `counted`, each unit of each sequence has a counter, and the last of its parts to end merges them."""

    counters: Any
    counted: Any


@dataclass(frozen=True)
class Merging:
    """`overlapped` starts each kernel before the one ahead of it has ended, which needs sm_90."""

    cohort: int
    overlapped: bool
    prefetches: bool
    keys: int
    v_dim: int
    v_width: int
    parts_at_once: int
    parts_of_rows_at_once: int


def has_few_queries(problem: Problem, tensors: Tensors) -> bool:
    """Whether this kernel is the better one for every sequence of the call."""
    if problem.packed or problem.stat_planes == TRAINING_STATS:
        return False
    if problem.q_length <= _FEW_QUERIES or tensors.parents is not None:
        return True
    idle = problem.sequences * problem.heads <= required_gpu(problem.device).processors // 3
    return problem.q_length <= MOST_DECODED and problem.k_length >= _MANY_KEYS and idle and not problem.batch_invariant


def decode_summary(problem: Problem, tensors: Tensors) -> str:
    return "split-key decode kernel"


def plan_decode(problem: Problem, tensors: Tensors, few: int) -> Fill:
    """Takes the sequences of at most `few` queries."""
    config, options, masks, programs_per_processor = configure_decode(problem, tensors, few)
    gpu, cohort = required_gpu(problem.device), cohort_of(problem)
    overlapped = gpu.capability >= 90
    prefetches = overlapped and programs_per_processor == 1 and not config.second_dim and can_prefetch(problem, tensors)
    at_once = min(4096 // config.v_width, 32), min(2048 // config.v_width, 16)
    merging = Merging(cohort, overlapped, prefetches, config.keys, config.v_dim, config.v_width, *at_once)
    cut = plan_cut(problem, few, config.rows, config.keys, cohort, programs_per_processor)
    programs = triton.cdiv(problem.sequences, cohort) * cut.room * cut.units
    rows_per_part = min(config.rows, few * problem.group)
    may_split = cut.room > min(cohort, problem.sequences)
    floats = programs * rows_per_part * (config.v_width + _EXTRA.value)
    new_partials = plan_buffer([floats], torch.float32, problem.device)
    counted = may_split and _last_part_merges(problem, tensors, cut, rows_per_part, merging)
    uncounted = Arrivals(torch.empty(0, dtype=torch.int32, device=problem.device), 0)

    # Two that share a processor leave another idle. And beside a program of the call before, one would prefetch so
    # early that L2 loses the block again.
    alone = prefetches and programs <= gpu.processors
    decode = Launch(decode_kernel, problem.device, alone=alone, launch_pdl=overlapped, **options)
    merge = Launch(merge_kernel, problem.device, num_warps=1, launch_pdl=overlapped)
    q_strides, second = strides_of(tensors.q), plan_second_queries(problem, tensors)
    out_strides = strides_of(outline_of(tensors.q, problem.v_dim, problem.out_dtype))
    shape, make_rule = shape_of(problem), plan_rule(problem, tensors, masks.make)
    make_ragged, source = plan_ragged(problem, tensors), plan_key_source(problem, tensors)
    levels = plan_levels(problem, tensors)

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        partials = new_partials() if may_split else stats.base
        outputs = Outputs(View(out, *out_strides), stats, partials, rows_per_part)
        inputs = View(tensors.q, *q_strides), second(tensors), levels(tensors), source(tensors)
        ragged, rule = make_ragged(tensors), make_rule(tensors)
        arrivals = Arrivals(zeroed_counters(problem.device, problem.sequences * cut.units), 1) if counted else uncounted
        decode(programs, *inputs, outputs, arrivals, shape, ragged, cut, rule, config, merging)
        if may_split and not counted:
            merge(problem.sequences * problem.heads * few, outputs, shape, ragged, cut, rule.sinks, merging)

    return fill


def _last_part_merges(problem: Problem, tensors: Tensors, cut: Cut, rows_per_part: int, merging: Merging) -> bool:
    """The two ways of merging round differently, so with batch_invariant the batch must not choose."""
    if problem.batch_invariant or problem.sequences * cut.units > MOST_COUNTERS:
        return False
    token_bytes = problem.kv_heads * (problem.qk_dim + problem.v_dim) * tensors.k.element_size()
    if problem.sequences == 1 and problem.k_length * token_bytes > _HOST_BOUND_BYTES:
        return False
    part_rounds = triton.cdiv(min(cut.target, cut.most_parts, cut.room), merging.parts_of_rows_at_once)
    return triton.cdiv(rows_per_part, _ROWS_AT_ONCE.value) * part_rounds <= _MOST_ROUNDS


@triton.jit
def decode_kernel(
    q: View,
    second_q: View,
    levels: tl.tensor,
    source: KeySource,
    outputs: Outputs,
    arrivals: Arrivals,
    shape: Shape,
    ragged: Ragged,
    cut: Cut,
    rule: Rule,
    config: tl.constexpr,
    merging: tl.constexpr,
) -> None:
    if merging.prefetches and arrivals.counted != 0:
        prefetch_first_block(source, shape, ragged, cut, config)
    if merging.overlapped:
        gdc_wait()
        gdc_launch_dependents()
    program, unit = tl.program_id(0), tl.program_id(0) % cut.units
    members = members_of_cohort(cut, merging.cohort)
    sequence, part, parts = find_part(members, span_of(ragged, shape, members), cut, shape, config.keys)
    if merging.cohort > 1 and part >= parts:
        return

    span, kv_head = span_of(ragged, shape, sequence), unit // cut.row_tiles
    lane = tl.arange(0, config.rows)
    packed_rows = unit % cut.row_tiles * config.rows + lane
    real = packed_rows < span.q_length * shape.group
    rows = tl.minimum(packed_rows // shape.group, span.q_length - 1)
    heads = kv_head * shape.group + packed_rows % shape.group
    positions = rows[:, None]
    rows_of_levels: tl.tuple = ()
    if levels is not None:
        rows_of_levels = (levels + (sequence.to(tl.int64) * shape.q_length + positions) * shape.q_length,)
        positions = tl.load(rows_of_levels[0] + positions).to(tl.int32)
    queries = Queries(sequence, span, heads[:, None], positions)
    q_tile = load_queries(q, address(q, span.q_row, heads, span.q_start + rows), real, config)
    extras = Extras(
        load_second_queries(second_q, span.q_row, heads, span.q_start + rows, real, config), (), rows_of_levels
    )

    # A program without a part gets no blocks. Had it returned above, the queries' load would wait for the lengths'.
    # Triton 3.9's interpreter cannot spread a scalar condition over a mask.
    real &= tl.full([config.rows], part, tl.int32) < parts
    if rule.masks.lists is None:
        walk = walk_of_sequence(span, shape, config.keys)
    else:
        walk = stored_walk(rule.masks.lists, sequence, kv_head, 0)
    if levels is not None:
        walk = masking_drafts(walk, span, config.keys)
    walk = without_masked_ends(part_of_walk(walk, part, parts), rule, queries, config)
    running = attend(q_tile, extras, queries, kv_head, source, walk, rule, rule.factor, shape, config)

    if parts == 1:
        _finish(running, Queries(sequence, span, heads, rows), real, outputs, shape, rule.sinks, config.v_dim)
    else:
        partial = _partial_rows(outputs, program, lane, config.v_width)
        tl.store(partial[:, None] + tl.arange(0, config.v_width)[None, :], running.out, real[:, None])
        tl.store(partial + config.v_width, running.row_max, real)
        tl.store(partial + config.v_width + 1, running.row_sum, real)
        if (arrivals.counted != 0) & (part < parts):
            if _arrives_last(arrivals.counters + sequence * cut.units + unit, parts):
                first_program = program - part * cut.units
                _merge_unit(outputs, first_program, parts, sequence, span, shape, cut, rule.sinks, merging)


@triton.jit
def _arrives_last(counter: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """One thread counts for all, so the barrier puts every thread's stores ahead of its release."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    tl.store(counter, 0, last)
    return last


@triton.jit
def _merge_unit(
    outputs: Outputs,
    first_program: tl.tensor,
    parts: tl.tensor,
    sequence: tl.tensor,
    span: Span,
    shape: Shape,
    cut: Cut,
    sinks: View,
    merging: tl.constexpr,
) -> None:
    unit = first_program % cut.units
    first_row = unit % cut.row_tiles * outputs.rows_per_part
    row_count = tl.minimum(span.q_length * shape.group - first_row, outputs.rows_per_part)
    for first_lane in range(0, row_count, _ROWS_AT_ONCE):
        lanes = first_lane + tl.arange(0, _ROWS_AT_ONCE)
        real = lanes < row_count
        running = _merged(
            outputs, first_program, parts, lanes, real, cut, merging.v_width, merging.parts_of_rows_at_once
        )
        heads = unit // cut.row_tiles * shape.group + (first_row + lanes) % shape.group
        queries = Queries(sequence, span, heads, (first_row + lanes) // shape.group)
        _finish(running, queries, real, outputs, shape, sinks, merging.v_dim)


@triton.jit
def merge_kernel(outputs: Outputs, shape: Shape, ragged: Ragged, cut: Cut, sinks: View, merging: tl.constexpr) -> None:
    """One program for each query of each head. It finds its parts while they are still being computed."""
    program = tl.program_id(0)
    head, row, sequence = program % shape.heads, program // shape.heads % cut.few, program // shape.heads // cut.few
    cohort = sequence // merging.cohort
    members = cohort * merging.cohort + tl.arange(0, merging.cohort)
    counts = count_parts(members, span_of(ragged, shape, members), cut, shape, merging.keys)
    first_place = cohort * cut.room + tl.sum(tl.where(members < sequence, counts, 0))
    parts = tl.sum(tl.where(members == sequence, counts, 0))
    span = span_of(ragged, shape, sequence)
    packed_row = row * shape.group + head % shape.group
    unit = head // shape.group * cut.row_tiles + packed_row // outputs.rows_per_part
    needed = (parts > 1) & (row < span.q_length)
    # The first program always waits, so that this kernel never ends before the parts do.
    if merging.overlapped and (needed | (program == 0)):
        gdc_wait()
    if not needed:
        return

    rows, lanes = row + tl.arange(0, 1), packed_row % outputs.rows_per_part + tl.arange(0, 1)
    first_program, real = first_place * cut.units + unit, rows < span.q_length
    running = _merged(outputs, first_program, parts, lanes, real, cut, merging.v_width, merging.parts_at_once)
    _finish(running, Queries(sequence, span, head, rows), real, outputs, shape, sinks, merging.v_dim)


@triton.jit
def _merged(
    outputs: Outputs,
    first_program: tl.tensor,
    parts: tl.tensor,
    lanes: tl.tensor,
    real: tl.tensor,
    cut: Cut,
    WIDTH: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> Running:
    """Some rows of a unit. The parts are taken in their own order, so the bits do not depend on which ended last."""
    out = tl.zeros([lanes.shape[0], WIDTH], tl.float32)
    row_max, row_sum = tl.full(lanes.shape, LOWEST, tl.float32), tl.zeros(lanes.shape, tl.float32)
    for first in range(0, parts, AT_ONCE):
        part = first + tl.arange(0, AT_ONCE)[None, :]
        partial = _partial_rows(outputs, first_program + part * cut.units, lanes[:, None], WIDTH)
        wanted = real[:, None] & (part < parts)
        outs = tl.load(partial[:, :, None] + tl.arange(0, WIDTH)[None, None, :], wanted[:, :, None], 0.0)
        maxima, sums = tl.load(partial + WIDTH, wanted, LOWEST), tl.load(partial + WIDTH + 1, wanted, 0.0)
        new_max = tl.maximum(row_max, tl.max(maxima, 1))
        weights, correction = tl.exp2(maxima - new_max[:, None]), tl.exp2(row_max - new_max)
        out = out * correction[:, None] + tl.sum(outs * weights[:, :, None], 1)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(sums * weights, 1)
    return Running(out, row_max, row_sum)


@triton.jit
def _partial_rows(outputs: Outputs, program: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    starts = outputs.partials + (program.to(tl.int64) * outputs.rows_per_part + row) * (WIDTH + _EXTRA)
    return tl.multiple_of(starts, [16, 16] if len(starts.shape) == 2 else 16)


@triton.jit
def _finish(
    running: Running, queries: Queries, real: tl.tensor, outputs: Outputs, shape: Shape, sinks: View, DIM: tl.constexpr
) -> None:
    span = queries.span
    sink = None if sinks is None else in_base_2(sinks, queries.sequence, queries.head)
    inverse, row_max, row_sum = close_rows(running.row_max, running.row_sum, sink)
    starts = address(outputs.out, span.q_row, queries.head, span.q_start + queries.rows)
    store_rows(outputs.out, starts, real, running.out * inverse[:, None], DIM)
    store_stats(outputs.stats, row_index(shape, span, queries.head, queries.rows), real, row_max, row_sum)
