"""Plans and launches the sm_80 kernels."""

import torch
from torch import Tensor

from tilewise._kernels import Backward
from tilewise._kernels.shared.buffers import allocator, outline_of, plan_buffer
from tilewise._kernels.shared.extents import shape_of
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rowwise import plan_cast, plan_deltas
from tilewise._kernels.shared.rule import plan_rule
from tilewise._kernels.shared.schedule import plan_schedule
from tilewise._kernels.shared.shares import KeyGradients
from tilewise._kernels.shared.statistics import Fill, Stats, stats_argument
from tilewise._kernels.shared.views import View, strides_of
from tilewise._kernels.sm80.backward import Inputs, sm80_backward_kernel
from tilewise._kernels.sm80.forward import sm80_forward_kernel
from tilewise._kernels.sm80.tiles import configure, sizes_for
from tilewise._problem import Gradients, Problem, Saved, Tensors, Wanted


def forward_summary(problem: Problem, tensors: Tensors) -> str:
    sizes = sizes_for(problem, backward=False)
    return f"sm_80 kernel, {sizes.rows} queries by {sizes.keys} keys"


def plan_forward(problem: Problem, tensors: Tensors, few: int) -> Fill:
    sizes = sizes_for(problem, backward=False)
    config = configure(problem, tensors, sizes, by_keys=False)
    launch = Launch(sm80_forward_kernel, problem.device, num_warps=sizes.warps, maxnreg=sizes.registers)
    tickets, schedule = plan_schedule(problem, tensors, config, problem.heads, 2 * (problem.qk_dim + problem.v_dim))
    strides = [strides_of(x) for x in (*tensors[:3], outline_of(tensors.q, problem.v_dim))]
    shape, rule = shape_of(problem), plan_rule(problem, tensors)

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        views = [View(x, *rest) for x, rest in zip((*tensors[:3], out), strides, strict=True)]
        launch(tickets, *views, stats, shape, schedule(tensors), rule(tensors), config)

    return fill


def plan_backward(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Backward:
    sizes = sizes_for(problem, backward=True)
    config = configure(problem, tensors, sizes, by_keys=True)
    launch = Launch(sm80_backward_kernel, problem.device, num_warps=sizes.warps, maxnreg=sizes.registers)
    gradients = KeyGradients(problem, tensors, config.keys, heads_apart=False)
    head_bytes = 2 * (problem.qk_dim + problem.v_dim) + 4 * problem.qk_dim
    token_bytes = head_bytes * problem.heads // gradients.shares
    tickets, schedule = plan_schedule(problem, tensors, config, gradients.shares, token_bytes)
    sum_outline = torch.empty(*tensors.q.shape[:3], config.qk_width, dtype=torch.float32, device="meta")
    # A sequence's last block adds zeros to whatever rows follow it.
    allocate_sum = plan_buffer([sum_outline.numel() + config.rows * config.qk_width], torch.float32, problem.device)
    sum_strides = strides_of(sum_outline)
    make_deltas, cast = plan_deltas(saved, sum_outline), plan_cast(sum_outline, outline_of(tensors.q), problem.device)
    strides, allocate_dq = [strides_of(x) for x in (*tensors[:3], saved.d_out)], allocator(tensors.q)
    shape, rule = shape_of(problem), plan_rule(problem, tensors)

    def run(tensors: Tensors, saved: Saved) -> Gradients:
        dq_sum = allocate_sum()
        deltas, (dk, dv) = make_deltas(saved, dq_sum), gradients.allocate()
        views = [View(x, *rest) for x, rest in zip((*tensors[:3], saved.d_out), strides, strict=True)]
        inputs = Inputs._make([*views, stats_argument(saved.stats), deltas])
        launch(tickets, View(dq_sum, *sum_strides), dk, dv, inputs, shape, schedule(tensors), rule(tensors), config)
        dq = cast(dq_sum, allocate_dq(), float(problem.scale), None)
        return Gradients(dq, *gradients.finish(dk, dv), None, deltas)

    return run
