"""Plans and launches the sm_80 kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewise._kernels import Backward
from tilewise._kernels.shared.backward_inputs import Inputs, plan_inputs
from tilewise._kernels.shared.buffers import allocator, outline_of
from tilewise._kernels.shared.extents import shape_of
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rowwise import plan_deltas
from tilewise._kernels.shared.rule import plan_rule
from tilewise._kernels.shared.schedule import plan_schedule
from tilewise._kernels.shared.shares import KeyGradients
from tilewise._kernels.shared.statistics import Fill, Stats
from tilewise._kernels.shared.views import View, strides_of
from tilewise._kernels.sm80.dq_sum import plan_sum
from tilewise._kernels.sm80.fit import can_copy
from tilewise._kernels.sm80.forward import sm80_forward_kernel
from tilewise._kernels.sm80.key_sweep import sm80_key_sweep_kernel
from tilewise._kernels.sm80.query_sweep import sm80_query_sweep_kernel
from tilewise._kernels.sm80.tiles import Kernel, configure, sizes_for
from tilewise._problem import Gradients, Problem, Saved, Tensors, Wanted

_KERNELS = {"forward": sm80_forward_kernel, "key_sweep": sm80_key_sweep_kernel, "query_sweep": sm80_query_sweep_kernel}


def forward_summary(problem: Problem, tensors: Tensors) -> str:
    sizes = sizes_for("forward", problem)
    return f"sm_80 kernel, {sizes.rows} queries by {sizes.keys} keys"


def plan_forward(problem: Problem, tensors: Tensors, few: int) -> Fill:
    forward = _plan_by_queries("forward", problem, tensors)
    strides = [strides_of(x) for x in (*tensors[:3], outline_of(tensors.q, problem.v_dim))]

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        forward(tensors, *(View(x, *rest) for x, rest in zip((*tensors[:3], out), strides, strict=True)), stats)

    return fill


def plan_backward(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Backward:
    if not can_copy(saved.d_out):
        inner = plan_backward(problem, tensors, _with_dense_gradient(saved), wanted)
        return lambda tensors, saved: inner(tensors, _with_dense_gradient(saved))
    return (_plan_two_sweeps if problem.deterministic else _plan_one_sweep)(problem, tensors, saved)


def _with_dense_gradient(saved: Saved) -> Saved:
    """Autograd chooses dO's layout, so one that cannot be read 16 bytes at a time is copied."""
    return saved._replace(d_out=saved.d_out.clone(memory_format=torch.contiguous_format))


def _plan_one_sweep(problem: Problem, tensors: Tensors, saved: Saved) -> Backward:
    outline, allocate_sum, finish = plan_sum(problem, tensors.q, sizes_for("key_sweep", problem).rows)
    make_deltas, sum_strides = plan_deltas(saved, outline), strides_of(outline)
    make_inputs, key_sweep = plan_inputs(tensors, saved), _plan_key_sweep(problem, tensors)

    def run(tensors: Tensors, saved: Saved) -> Gradients:
        dq_sum = allocate_sum()
        deltas = make_deltas(saved, dq_sum)
        dk, dv = key_sweep(tensors, make_inputs(tensors, saved, deltas), View(dq_sum, *sum_strides))
        return Gradients(finish(dq_sum), dk, dv, None, deltas)

    return run


def _plan_two_sweeps(problem: Problem, tensors: Tensors, saved: Saved) -> Backward:
    make_deltas, make_inputs = plan_deltas(saved), plan_inputs(tensors, saved)
    key_sweep, query_sweep = _plan_key_sweep(problem, tensors), _plan_by_queries("query_sweep", problem, tensors)
    dq_strides, allocate_dq = strides_of(outline_of(tensors.q)), allocator(tensors.q)

    def run(tensors: Tensors, saved: Saved) -> Gradients:
        inputs = make_inputs(tensors, saved, make_deltas(saved, None))
        (dk, dv), dq = key_sweep(tensors, inputs, None), allocate_dq()
        query_sweep(tensors, View(dq, *dq_strides), inputs)
        return Gradients(dq, dk, dv, None, inputs.deltas)

    return run


def _plan_key_sweep(
    problem: Problem, tensors: Tensors
) -> Callable[[Tensors, Inputs, View | None], tuple[Tensor, Tensor]]:
    gradients = KeyGradients(problem, tensors, sizes_for("key_sweep", problem).keys, heads_apart=False)
    head_bytes = 2 * (problem.qk_dim + problem.v_dim) + (0 if problem.deterministic else 4 * problem.qk_dim)
    token_bytes = head_bytes * problem.heads // gradients.shares
    sweep = _plan_kernel("key_sweep", problem, tensors, gradients.shares, token_bytes)

    def run(tensors: Tensors, inputs: Inputs, dq_sum: View | None) -> tuple[Tensor, Tensor]:
        dk, dv = gradients.allocate()
        sweep(tensors, dq_sum, dk, dv, inputs)
        return gradients.finish(dk, dv)

    return run


def _plan_by_queries(kernel: Kernel, problem: Problem, tensors: Tensors) -> Callable[..., None]:
    return _plan_kernel(kernel, problem, tensors, problem.heads, 2 * (problem.qk_dim + problem.v_dim))


def _plan_kernel(
    kernel: Kernel, problem: Problem, tensors: Tensors, heads: int, token_bytes: int
) -> Callable[..., None]:
    """Launches a kernel, with the arguments that all three end in."""
    sizes = sizes_for(kernel, problem)
    config = configure(problem, tensors, sizes, by_keys=kernel == "key_sweep")
    launch = Launch(_KERNELS[kernel], problem.device, num_warps=sizes.warps)
    tickets, schedule = plan_schedule(problem, tensors, config, heads, token_bytes)
    shape, rule = shape_of(problem), plan_rule(problem, tensors)
    return lambda tensors, *own: launch(tickets, *own, shape, schedule(tensors), rule(tensors), config)
