"""Plans and launches the serving kernels: each call cuts its step, attends to the pieces, and merges the parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewise._kernels.shared.buffers import outline_of, plan_memory_for
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.merging import plan_merging
from tilewise._kernels.shared.pieces import ROW_EXTRA, Outputs
from tilewise._kernels.shared.rule import plan_rule
from tilewise._kernels.shared.sources import plan_indices, plan_key_source, plan_second_queries
from tilewise._kernels.shared.statistics import Fill, Stats
from tilewise._kernels.shared.views import View, strides_of
from tilewise._kernels.sm90.serving.grouped import grouped_kernel
from tilewise._kernels.sm90.serving.latent import latent_kernel
from tilewise._kernels.sm90.serving.room import room_for
from tilewise._kernels.sm90.serving.schedule import plan_schedule
from tilewise._kernels.sm90.serving.tiles import Config, grouped_config, latent_config, tiling_of
from tilewise._kernels.sm90.tiles import REGISTERS
from tilewise._problem import Problem, Tensors


def grouped_summary(problem: Problem, tensors: Tensors) -> str:
    return f"Gluon serving kernel, 128 rows of grouped heads by {grouped_config(problem, tensors).keys} keys"


def latent_summary(problem: Problem, tensors: Tensors) -> str:
    return f"Gluon kernel for latent attention, 64 rows of heads by {latent_config(problem, tensors).keys} keys"


def plan_grouped(problem: Problem, tensors: Tensors, few: int) -> Fill:
    launch = Launch(grouped_kernel, problem.device, num_warps=4, maxnreg=REGISTERS[2], launch_pdl=True)
    source = plan_key_source(problem, tensors)
    return _plan_step(problem, tensors, launch, grouped_config(problem, tensors), lambda t: (source(t),))


def plan_latent(problem: Problem, tensors: Tensors, few: int) -> Fill:
    launch = Launch(latent_kernel, problem.device, num_warps=4, maxnreg=REGISTERS[3], launch_pdl=True)
    qv, source, indices = (
        plan_second_queries(problem, tensors),
        plan_key_source(problem, tensors),
        plan_indices(tensors),
    )
    return _plan_step(
        problem, tensors, launch, latent_config(problem, tensors), lambda t: (qv(t), source(t), indices(t))
    )


def _plan_step(
    problem: Problem, tensors: Tensors, launch: Launch, config: Config, inputs: Callable[[Tensors], tuple[Any, ...]]
) -> Fill:
    tiling = tiling_of(problem, tensors, config)
    room = room_for(problem, tensors, tiling)
    step_for, merge = plan_schedule(problem, tensors, tiling, room), plan_merging(problem, room.entries, config.v_width)
    parts = torch.empty(room.slots, 1, room.rows_per_slot, config.v_width + ROW_EXTRA.value, device="meta").float()
    new_partials, programs = plan_memory_for(parts, problem.device), min(room.entries, room.processors)
    part_strides = strides_of(parts)
    q_strides, out_strides = strides_of(tensors.q), strides_of(outline_of(tensors.q, problem.v_dim, problem.out_dtype))
    make_rule = plan_rule(problem, tensors)

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        step, rule = step_for(tensors), make_rule(tensors)
        outputs = Outputs(View(out, *out_strides), stats, View(new_partials(), *part_strides))
        launch(programs, step, View(tensors.q, *q_strides), *inputs(tensors), outputs, rule, config)
        if room.slots:
            merge(step.table, outputs, rule.sinks)

    return fill
