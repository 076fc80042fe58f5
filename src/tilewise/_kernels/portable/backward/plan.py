"""Plans and launches the backward kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tilewise._kernels import Backward
from tilewise._kernels.portable.backward.sweeps import key_sweep_kernel, query_sweep_kernel
from tilewise._kernels.portable.tiles import Config, Kernel, configure
from tilewise._kernels.shared.backward_inputs import plan_inputs
from tilewise._kernels.shared.buffers import allocator, outline_of
from tilewise._kernels.shared.extents import shape_of
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rowwise import plan_deltas
from tilewise._kernels.shared.rule import plan_rule
from tilewise._kernels.shared.schedule import plan_schedule
from tilewise._kernels.shared.shares import KeyGradients
from tilewise._kernels.shared.views import View, strides_of
from tilewise._problem import Gradients, Problem, Saved, Tensors


class Sweep(NamedTuple):
    """`arguments` gives those that every backward kernel ends in, from the tensors, the saved results and delta."""

    config: Config
    options: dict[str, Any]
    lists_by_head: bool
    arguments: Callable[[Tensors, Saved, Tensor], tuple[Any, ...]]


def plan_sweep(kernel: Kernel, problem: Problem, tensors: Tensors, saved: Saved) -> Sweep:
    config, options, masks = configure(kernel, problem, tensors)
    make_inputs = plan_inputs(tensors, saved)
    shape, rule = shape_of(problem), plan_rule(problem, tensors, masks.make)

    def arguments(tensors: Tensors, saved: Saved, deltas: Tensor) -> tuple[Any, ...]:
        return make_inputs(tensors, saved, deltas), shape, rule(tensors), config

    return Sweep(config, options, masks.lists_by_head, arguments)


def plan_sweeps(problem: Problem, tensors: Tensors, saved: Saved) -> Backward:
    by_keys, by_queries = (plan_sweep(kernel, problem, tensors, saved) for kernel in ("key_sweep", "query_sweep"))
    key_launch = Launch(key_sweep_kernel, problem.device, **by_keys.options)
    query_launch = Launch(query_sweep_kernel, problem.device, **by_queries.options)
    gradients = KeyGradients(problem, tensors, by_keys.config.keys, by_keys.lists_by_head)
    token_bytes = (problem.qk_dim + problem.v_dim) * problem.out_dtype.itemsize
    key_tickets, key_schedule = plan_schedule(problem, tensors, by_keys.config, gradients.shares, token_bytes)
    query_tickets, query_schedule = plan_schedule(problem, tensors, by_queries.config, problem.heads, token_bytes)
    make_deltas, allocate_dq, dq_strides = plan_deltas(saved), allocator(tensors.q), strides_of(outline_of(tensors.q))

    def run(tensors: Tensors, saved: Saved) -> Gradients:
        deltas, (dk, dv) = make_deltas(saved, None), gradients.allocate()
        key_launch(key_tickets, dk, dv, key_schedule(tensors), *by_keys.arguments(tensors, saved, deltas))
        dk_sum, dv_sum = gradients.finish(dk, dv)
        dq = View(allocate_dq(), *dq_strides)
        query_launch(query_tickets, dq, query_schedule(tensors), *by_queries.arguments(tensors, saved, deltas))
        return Gradients(dq.base, dk_sum, dv_sum, None, deltas)

    return run
