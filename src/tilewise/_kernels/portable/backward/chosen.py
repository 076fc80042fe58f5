"""Gradients of attention to chosen keys. A program owns its query's dq, and adds to dk and dv with atomics."""

import torch
import triton
import triton.language as tl

from tilewise._kernels import Backward
from tilewise._kernels.portable.chosen import count_programs, task_of_program
from tilewise._kernels.portable.key_source import chosen_keys, load_keys
from tilewise._kernels.portable.scoring import score_block, times_slope
from tilewise._kernels.portable.softmax import load_queries, load_second_queries, plus_product
from tilewise._kernels.portable.tiles import configure_chosen
from tilewise._kernels.shared.backward_inputs import Inputs
from tilewise._kernels.shared.buffers import allocator, outline_of
from tilewise._kernels.shared.extents import Shape, Span, shape_of
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import load_rows, store_rows
from tilewise._kernels.shared.rowwise import plan_deltas
from tilewise._kernels.shared.rule import Rule, plan_rule
from tilewise._kernels.shared.sequences import Ragged, plan_ragged
from tilewise._kernels.shared.sources import Indices, plan_indices
from tilewise._kernels.shared.statistics import load_stats, row_index, stats_argument
from tilewise._kernels.shared.views import View, across, address, strides_of
from tilewise._kernels.shared.walks import block_in_run, run_length
from tilewise._problem import Gradients, Problem, Saved, Tensors, Wanted


def plan_chosen_gradients(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Backward:
    config, options = configure_chosen("query_sweep", problem, tensors)
    launch, programs = (
        Launch(chosen_gradients_kernel, problem.device, **options),
        count_programs(problem, tensors, config),
    )
    input_strides = [strides_of(x) for x in (*tensors[:3], saved.d_out)]
    dtypes = (problem.out_dtype, torch.float32, torch.float32)
    new_results = [allocator(x, dtype=dtype) for x, dtype in zip(tensors[:3], dtypes, strict=True)]
    result_strides = [strides_of(outline_of(x, dtype=dtype)) for x, dtype in zip(tensors[:3], dtypes, strict=True)]
    make_deltas, indices = plan_deltas(saved), plan_indices(tensors)
    shape, ragged, rule = shape_of(problem), plan_ragged(problem, tensors), plan_rule(problem, tensors)

    def run(tensors: Tensors, saved: Saved) -> Gradients:
        deltas, (dq, dk, dv) = make_deltas(saved, None), (new() for new in new_results)
        views = [View(x, *rest) for x, rest in zip((*tensors[:3], saved.d_out), input_strides, strict=True)]
        results = [View(x, *rest) for x, rest in zip((dq, dk.zero_(), dv.zero_()), result_strides, strict=True)]
        inputs = Inputs._make([*views, stats_argument(saved.stats), deltas])
        launch(programs, *results, inputs, indices(tensors), shape, ragged(tensors), rule(tensors), config)
        return Gradients(dq, dk.to(dq.dtype), dv.to(dq.dtype), None, deltas)

    return run


@triton.jit
def chosen_gradients_kernel(
    dq: View,
    dk: View,
    dv: View,
    inputs: Inputs,
    indices: Indices,
    shape: Shape,
    ragged: Ragged,
    rule: Rule,
    config: tl.constexpr,
) -> None:
    queries, kv_head, token, heads, real, chosen, walk = task_of_program(indices, ragged, shape, config)
    span = queries.span
    q_tile = load_queries(inputs.q, address(inputs.q, span.q_row, heads, token), real, config)
    q_front = load_second_queries(inputs.q, span.q_row, heads, token, real, config)
    d_out = load_rows(inputs.d_out, address(inputs.d_out, span.q_row, heads, token), real, config.v_dim, config.v_width)
    lse, remainder, delta = load_stats(inputs.stats, inputs.deltas, row_index(shape, span, heads, chosen.row), real)

    dq_tile = tl.zeros([config.rows, config.qk_width], tl.float32)
    dq_front = tl.zeros([config.rows, config.second_width], tl.float32)
    for step in range(run_length(walk, MASKED=True)):
        block = block_in_run(walk, step, MASKED=True)
        keys = chosen_keys(chosen, block.number * config.keys, span, shape, config)
        k_tile = load_keys(
            inputs.k, None, span, kv_head, keys, True, config.qk_dim, config.qk_width, config, config.front
        )
        scaled = tl.dot(q_tile, k_tile.T, input_precision=config.precision) * rule.factor
        if config.front:
            k_front = load_keys(inputs.k, None, span, kv_head, keys, True, config.front, config.front, config)
            scaled += tl.dot(q_front[0], k_front.T, input_precision=config.precision) * rule.factor
        scores, slope = score_block(scaled, rule, shape, queries, keys[None, :], block, config, MASKED=True)
        weights = tl.exp2(scores - lse[:, None] - remainder[:, None])
        v_tile = load_keys(inputs.v, None, span, kv_head, keys, True, config.v_dim, config.v_width, config)
        d_weights = tl.dot(d_out, v_tile.T, input_precision=config.precision)
        d_products = times_slope(weights * (d_weights - delta[:, None]), slope, config).to(q_tile.dtype)

        _add_to_keys(dv, span, kv_head, keys, weights.to(d_out.dtype), d_out, 1.0, 0, config.v_dim, config)
        _add_to_keys(dk, span, kv_head, keys, d_products, q_tile, rule.scale, config.front, config.qk_dim, config)
        dq_tile = plus_product(dq_tile, d_products, k_tile, config)
        if config.front:
            _add_to_keys(dk, span, kv_head, keys, d_products, q_front[0], rule.scale, 0, config.front, config)
            dq_front = plus_product(dq_front, d_products, k_front, config)

    starts = address(dq, span.q_row, heads, token)
    store_rows(dq, starts + across(dq, config.front), real, dq_tile * rule.scale, config.qk_dim)
    if config.front:
        store_rows(dq, starts, real, dq_front * rule.scale, config.front)


@triton.jit
def _add_to_keys(
    sums: View,
    span: Span,
    kv_head: tl.tensor,
    keys: tl.tensor,
    by_pair: tl.tensor,
    by_head: tl.tensor,
    factor: tl.tensor,
    FIRST_COLUMN: tl.constexpr,
    DIM: tl.constexpr,
    config: tl.constexpr,
) -> None:
    columns = tl.arange(0, by_head.shape[1])[None, :]
    pointers = address(sums, span.kv_row, kv_head, keys)[:, None] + across(sums, FIRST_COLUMN + columns)
    added = tl.dot(by_pair.T, by_head, input_precision=config.precision) * factor
    tl.atomic_add(pointers, added, (keys < span.k_length)[:, None] & (columns < DIM), "relaxed")
