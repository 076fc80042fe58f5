"""Attention to keys that each query chooses by index. A program's rows are one query's heads of one group."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise._kernels.portable.key_source import Chosen
from tilewise._kernels.portable.scoring import Queries
from tilewise._kernels.portable.softmax import Extras, attend, load_queries, load_second_queries
from tilewise._kernels.portable.tiles import Config, configure_chosen
from tilewise._kernels.shared.buffers import outline_of
from tilewise._kernels.shared.extents import Shape, Span, shape_of
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import store_rows
from tilewise._kernels.shared.rule import Rule, in_base_2, plan_rule
from tilewise._kernels.shared.sequences import Ragged, plan_ragged, sequence_of, span_of
from tilewise._kernels.shared.sources import Indices, KeySource, plan_indices, plan_key_source, plan_second_queries
from tilewise._kernels.shared.statistics import Fill, Stats, close_rows, row_index, store_stats
from tilewise._kernels.shared.views import View, address, strides_of
from tilewise._kernels.shared.walks import Walk
from tilewise._problem import Problem, Tensors


class Task(NamedTuple):
    """One program's query, which is `token` of its tensor's row, and its heads, of which the `real` ones exist."""

    queries: Queries
    kv_head: Any
    token: Any
    heads: Any
    real: Any
    chosen: Chosen
    walk: Walk


def chosen_summary(problem: Problem, tensors: Tensors) -> str:
    return "portable kernel that gathers each query's keys"


def count_programs(problem: Problem, tensors: Tensors, config: Config) -> int:
    return tensors.q.shape[0] * problem.q_length * problem.kv_heads * triton.cdiv(problem.group, config.rows)


def plan_chosen(problem: Problem, tensors: Tensors, few: int) -> Fill:
    config, options = configure_chosen("forward", problem, tensors)
    launch, programs = Launch(chosen_kernel, problem.device, **options), count_programs(problem, tensors, config)
    q_strides, out_strides = strides_of(tensors.q), strides_of(outline_of(tensors.q, problem.v_dim, problem.out_dtype))
    second, indices = plan_second_queries(problem, tensors), plan_indices(tensors)
    source, ragged = plan_key_source(problem, tensors), plan_ragged(problem, tensors)
    shape, rule = shape_of(problem), plan_rule(problem, tensors)

    def fill(t: Tensors, out: Tensor, stats: Stats) -> None:
        inputs = View(t.q, *q_strides), second(t), indices(t), source(t)
        launch(programs, *inputs, View(out, *out_strides), stats, shape, ragged(t), rule(t), config)

    return fill


@triton.jit
def chosen_kernel(
    q: View,
    second_q: View,
    indices: Indices,
    source: KeySource,
    out: View,
    stats: Stats,
    shape: Shape,
    ragged: Ragged,
    rule: Rule,
    config: tl.constexpr,
) -> None:
    queries, kv_head, token, heads, real, chosen, walk = task_of_program(indices, ragged, shape, config)
    span = queries.span
    q_tile = load_queries(q, address(q, span.q_row, heads, token), real, config)
    extras = Extras(load_second_queries(second_q, span.q_row, heads, token, real, config), (chosen,), ())
    running = attend(q_tile, extras, queries, kv_head, source, walk, rule, rule.factor, shape, config)

    sink = None if rule.sinks is None else in_base_2(rule.sinks, queries.sequence, heads)
    inverse, row_max, row_sum = close_rows(running.row_max, running.row_sum, sink)
    store_rows(out, address(out, span.q_row, heads, token), real, running.out * inverse[:, None], config.v_dim)
    store_stats(stats, row_index(shape, span, heads, chosen.row), real, row_max, row_sum)


@triton.jit
def task_of_program(indices: Indices, ragged: Ragged, shape: Shape, config: tl.constexpr) -> Task:
    """The programs of one query lie side by side, so those that share its keys find them in L2."""
    tiles, kv_heads = tl.cdiv(shape.group, config.rows), shape.heads // shape.group
    unit, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    sequence, token, kv_head = unit // kv_heads // shape.q_length, unit // kv_heads % shape.q_length, unit % kv_heads
    if ragged.q_offsets is not None:
        sequence = sequence_of(ragged.q_offsets, shape.sequences, token)
    span = span_of(ragged, shape, sequence)
    row = token - span.q_start
    # A packed token outside all sequences sees nothing.
    keys = tl.where((row >= 0) & (row < span.q_length), span.k_length, 0)
    span = Span(span.q_row, span.q_start, span.q_length, span.kv_row, span.k_start, keys, span.diagonal, span.skipped)

    in_group = tile * config.rows + tl.arange(0, config.rows)
    heads = kv_head * shape.group + tl.minimum(in_group, shape.group - 1)
    queries = Queries(sequence, span, heads[:, None], row + tl.zeros([config.rows, 1], tl.int32))
    chosen = Chosen(address(indices.view, span.q_row, kv_head, token), indices.view.column_stride, indices.count, row)
    walk = Walk(row * 0, row * 0, row * 0, tl.cdiv(indices.count, config.keys), ())
    return Task(queries, kv_head, token, heads, in_group < shape.group, chosen, walk)
