"""Launches the backward kernels."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from tilewise._kernels import Backward
from tilewise._kernels.portable.backward import Inputs, Sizes, bias_kernel, key_sweep_kernel, query_sweep_kernel
from tilewise._kernels.portable.rowwise import plan_deltas
from tilewise._kernels.portable.tiles import configure
from tilewise._kernels.shared.blocks import shape_of
from tilewise._kernels.shared.buffers import allocator, outline_of
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rule import Rule, plan_rule
from tilewise._kernels.shared.schedule import Tiling, plan_schedule
from tilewise._kernels.shared.shares import KeyGradients
from tilewise._kernels.shared.statistics import stats_argument
from tilewise._kernels.shared.views import View, strides_of
from tilewise._problem import Gradients, Problem, Saved, Tensors, Wanted


def plan_backward(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Backward:
    strides = [strides_of(tensor) for tensor in (*tensors[:3], saved.d_out)]
    make_deltas, make_rule = plan_deltas(saved), plan_rule(problem, tensors)
    key_sweep, query_sweep = _plan_key_sweep(problem, tensors), _plan_query_sweep(problem, tensors)
    bias_sweep = _plan_bias_sweep(problem, tensors) if wanted.bias else None

    def run(tensors: Tensors, saved: Saved) -> Gradients:
        deltas, rule = make_deltas(saved, None), make_rule(tensors)
        views = [View(tensor, *rest) for tensor, rest in zip((*tensors[:3], saved.d_out), strides, strict=True)]
        inputs = Inputs._make([*views, stats_argument(saved.stats), deltas])
        dk, dv = key_sweep(tensors, inputs, rule)
        d_bias = None if bias_sweep is None else bias_sweep(inputs, rule)
        return Gradients(query_sweep(tensors, inputs, rule), dk, dv, d_bias, deltas)

    return run


def _token_bytes(problem: Problem) -> int:
    return (problem.qk_dim + problem.v_dim) * problem.out_dtype.itemsize


def _plan_key_sweep(problem: Problem, tensors: Tensors) -> Callable[[Tensors, Inputs, Rule], tuple[Tensor, Tensor]]:
    config, options = configure("key_sweep", problem, tensors)
    launch, shape = Launch(key_sweep_kernel, problem.device, **options), shape_of(problem)
    gradients = KeyGradients(problem, tensors, config.keys)
    tickets, schedule = plan_schedule(
        problem, tensors, Tiling(config.keys, True), gradients.shares, _token_bytes(problem)
    )

    def run(tensors: Tensors, inputs: Inputs, rule: Rule) -> tuple[Tensor, Tensor]:
        dk, dv = gradients.allocate()
        launch(tickets, inputs, dk, dv, shape, schedule(tensors), rule, config)
        return gradients.finish(dk, dv)

    return run


def _plan_query_sweep(problem: Problem, tensors: Tensors) -> Callable[[Tensors, Inputs, Rule], Tensor]:
    config, options = configure("query_sweep", problem, tensors)
    launch, shape = Launch(query_sweep_kernel, problem.device, **options), shape_of(problem)
    tickets, schedule = plan_schedule(
        problem, tensors, Tiling(config.rows, False), problem.heads, _token_bytes(problem)
    )
    allocate, strides = allocator(tensors.q), strides_of(outline_of(tensors.q))

    def run(tensors: Tensors, inputs: Inputs, rule: Rule) -> Tensor:
        dq = allocate()
        launch(tickets, inputs, View(dq, *strides), shape, schedule(tensors), rule, config)
        return dq

    return run


def _plan_bias_sweep(problem: Problem, tensors: Tensors) -> Callable[[Inputs, Rule], Tensor]:
    assert tensors.bias is not None
    config, options = configure("query_sweep", problem, tensors)
    launch, shape = Launch(bias_kernel, problem.device, **{**options, "num_stages": 1}), shape_of(problem)
    own_shape, dtype = tensors.bias.shape, tensors.bias.dtype
    sizes: Any = Sizes(*(1,) * (4 - len(own_shape)), *own_shape)
    strides = strides_of(torch.empty(tuple(sizes), dtype=dtype, device="meta"))
    tiles = triton.cdiv(sizes.rows, config.rows) * triton.cdiv(sizes.keys, config.keys)

    def run(inputs: Inputs, rule: Rule) -> Tensor:
        d_bias = torch.empty(own_shape, dtype=dtype, device=problem.device)
        launch(sizes.sequences * sizes.heads * tiles, inputs, View(d_bias, *strides), sizes, shape, rule, config)
        return d_bias

    return run
