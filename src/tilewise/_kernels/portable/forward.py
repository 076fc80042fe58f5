"""The forward kernel: a program holds a tile of queries, and keys stream past it."""

import triton
import triton.language as tl
from torch import Tensor

from tilewise._kernels.portable.scoring import Queries, walk_of_queries
from tilewise._kernels.portable.softmax import Extras, attend, load_queries, load_second_queries
from tilewise._kernels.portable.tiles import configure, tile_for
from tilewise._kernels.shared.buffers import outline_of
from tilewise._kernels.shared.extents import Shape, shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import table_width
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import run_of_rows, store_rows
from tilewise._kernels.shared.rule import Rule, in_base_2, plan_rule, scaled_by
from tilewise._kernels.shared.schedule import Schedule, plan_schedule, ticket_count, tile_of
from tilewise._kernels.shared.sources import KeySource, plan_key_source, plan_second_queries
from tilewise._kernels.shared.statistics import Fill, Stats, close_rows, row_index, store_stats
from tilewise._kernels.shared.views import View, strides_of
from tilewise._problem import Problem, Tensors


def prefill_summary(problem: Problem, tensors: Tensors) -> str:
    tile = tile_for("forward", required_gpu(problem.device), tensors.q.dtype, table_width(problem))
    return f"portable kernel, {tile.rows} queries by {tile.keys} keys"


def plan_prefill(problem: Problem, tensors: Tensors, few: int) -> Fill:
    config, options, masks = configure("forward", problem, tensors)
    launch = Launch(forward_kernel, problem.device, **options)
    token_bytes = (problem.qk_dim + problem.v_dim) * tensors.k.element_size()
    tickets, schedule = plan_schedule(problem, tensors, config, problem.heads, token_bytes, few)
    q_strides, second = strides_of(tensors.q), plan_second_queries(problem, tensors)
    out_strides = strides_of(outline_of(tensors.q, problem.v_dim, problem.out_dtype))
    shape, rule, source = shape_of(problem), plan_rule(problem, tensors, masks.make), plan_key_source(problem, tensors)

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        inputs = View(tensors.q, *q_strides), second(tensors), source(tensors)
        launch(tickets, *inputs, View(out, *out_strides), stats, shape, schedule(tensors), rule(tensors), config)

    return fill


@triton.jit
def forward_kernel(
    q: View,
    second_q: View,
    source: KeySource,
    out: View,
    stats: Stats,
    shape: Shape,
    schedule: Schedule,
    rule: Rule,
    config: tl.constexpr,
) -> None:
    if tl.program_id(0) >= ticket_count(schedule, shape, config.rows, BY_KEYS=False):
        return
    sequence, head, rank, span = tile_of(tl.program_id(0), schedule, shape, config.rows, BY_KEYS=False)
    first_row = (tl.cdiv(span.q_length, config.rows) - 1 - rank) * config.rows
    rows = first_row + tl.arange(0, config.rows)
    real = rows < span.q_length
    queries = Queries(sequence, span, head, rows[:, None])
    walk = walk_of_queries(queries, first_row, rule, shape, config)

    q_rows = run_of_rows(q, span.q_row, head, span.q_start + first_row, config.rows)
    q_tile = load_queries(q, q_rows, real, config)
    extras = Extras(load_second_queries(second_q, span.q_row, head, span.q_start + rows, real, config), (), ())
    factor = scaled_by(rule.factor, rule.q_scale, sequence, head, first_row)
    running = attend(q_tile, extras, queries, head // shape.group, source, walk, rule, factor, shape, config)

    sink = None if rule.sinks is None else in_base_2(rule.sinks, sequence, head)
    inverse, row_max, row_sum = close_rows(running.row_max, running.row_sum, sink)
    out_rows = run_of_rows(out, span.q_row, head, span.q_start + first_row, config.rows)
    store_rows(out, out_rows, real, running.out * inverse[:, None], config.v_dim)
    store_stats(stats, row_index(shape, span, head, rows), real, row_max, row_sum)
