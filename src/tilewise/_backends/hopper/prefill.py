"""Launches the forward kernel."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewise._backends.common.blocks import shape_of
from tilewise._backends.common.buffers import outline_of
from tilewise._backends.common.gpu import required_gpu
from tilewise._backends.common.launch import Launch
from tilewise._backends.common.rule import plan_rule
from tilewise._backends.common.schedule import Schedule, Tiling, plan_schedule
from tilewise._backends.common.sequences import plan_pages
from tilewise._backends.common.statistics import Fill, Stats
from tilewise._backends.common.views import View, strides_of
from tilewise._backends.hopper.descriptors import Geometry, is_addressable
from tilewise._backends.hopper.forward import forward_kernel
from tilewise._backends.hopper.mailbox import ticket_counter
from tilewise._backends.hopper.tiles import QueryConfig, forward_configs
from tilewise._problem import Problem, Tensors

# The registers of each thread at launch, by warpgroups that compute. The loading warp then gives most of its up.
REGISTERS = {2: 168, 3: 128}
# The columns of one swizzled strip of a 16-bit tile.
_STRIP = 64


def plan_prefill(problem: Problem, tensors: Tensors, few: int) -> Fill:
    config, *for_other_lengths = forward_configs(problem, tensors)
    launch = Launch(forward_kernel, problem.device, num_warps=4, maxnreg=REGISTERS[config.groups])
    token_bytes = problem.qk_dim * tensors.k.element_size() + problem.v_dim * tensors.v.element_size()
    tiling = Tiling(64 * config.groups, False)
    tickets, make_schedule = plan_schedule(problem, tensors, tiling, problem.heads, token_bytes, few)
    programs = min(tickets, required_gpu(problem.device).processors)
    arguments = _plan_arguments(problem, tensors, config)
    uncompiled = [_plan_arguments(problem, tensors, other) for other in for_other_lengths]

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        schedule = make_schedule(tensors)
        launch(programs, *arguments(tensors, out, stats, schedule))
        if uncompiled:
            # Now, so that a later call of another length does not stop to compile.
            for other_arguments in list(uncompiled):
                launch.compile_for(*other_arguments(tensors, out, stats, schedule))
            uncompiled.clear()

    return fill


def _plan_arguments(
    problem: Problem, tensors: Tensors, config: QueryConfig
) -> Callable[[Tensors, Tensor, Stats, Schedule], tuple[Any, ...]]:
    def streamed(tensor: Tensor, width: int) -> Geometry:
        if problem.page_size is None:
            return Geometry(tensor, config.keys, width, problem.ragged)
        return Geometry(tensor, math.gcd(config.keys, problem.page_size), min(width, _STRIP), True)

    outline = outline_of(tensors.q, problem.v_dim, problem.out_dtype)
    q = Geometry(tensors.q, 64, config.qk_width, problem.packed)
    k, v = streamed(tensors.k, config.qk_width), streamed(tensors.v, config.v_width)
    o = Geometry(outline, 64, config.v_width, problem.packed) if is_addressable(outline, problem.packed) else None
    slides, out_strides = (q.slide, k.slide, v.slide, o and o.slide), strides_of(outline)
    shape, rule, pages, device = shape_of(problem), plan_rule(problem, tensors), plan_pages(tensors), problem.device

    def arguments(tensors: Tensors, out: Tensor, stats: Stats, schedule: Schedule) -> tuple[Any, ...]:
        return (
            q.of(tensors.q), k.of(tensors.k), v.of(tensors.v), o and o.of(out), slides, View(out, *out_strides),
            stats, shape, schedule, ticket_counter(device), rule(tensors), pages(tensors), config,
        )  # fmt: skip

    return arguments
