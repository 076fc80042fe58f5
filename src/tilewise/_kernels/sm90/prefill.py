"""Launches the forward kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from torch import Tensor

from tilewise._kernels.shared.blocks import shape_of
from tilewise._kernels.shared.buffers import outline_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rule import plan_rule
from tilewise._kernels.shared.schedule import Tiling, plan_schedule
from tilewise._kernels.shared.sequences import plan_pages
from tilewise._kernels.shared.statistics import Fill, Stats
from tilewise._kernels.shared.views import View, strides_of
from tilewise._kernels.sm90.descriptors import Geometry, is_addressable
from tilewise._kernels.sm90.forward import forward_kernel
from tilewise._kernels.sm90.mailbox import ticket_counter
from tilewise._kernels.sm90.short import short_kernel
from tilewise._kernels.sm90.tiles import forward_config, is_short, may_be_short, short_config
from tilewise._problem import Problem, Tensors

# The registers of each thread at launch, by warpgroups that compute. The loading warp then gives most of its up.
REGISTERS = {2: 168, 3: 128}
# With these, five programs of the short kernel fit an SM. That is 7% faster than four, but ALiBi would spill.
_SHORT_REGISTERS, _SHORT_REGISTERS_WITH_ALIBI = 96, 128
# The columns of one swizzled strip of a 16-bit tile.
_STRIP = 64


class _Planned(NamedTuple):
    launch: Launch
    programs: int
    arguments: Callable[[Tensors, Tensor, Stats], tuple[Any, ...]]


def plan_prefill(problem: Problem, tensors: Tensors, few: int) -> Fill:
    outline = outline_of(tensors.q, problem.v_dim, problem.out_dtype)
    kernels = [_plan_persistent(problem, tensors, outline, few)]
    if may_be_short(problem):
        kernels.insert(0 if is_short(problem) else 1, _plan_short(problem, tensors, outline))
    (launch, programs, arguments), *uncompiled = kernels

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        launch(programs, *arguments(tensors, out, stats))
        if uncompiled:
            # Now, so that a later call of another length does not stop to compile.
            for other in list(uncompiled):
                other.launch.compile_for(*other.arguments(tensors, out, stats))
            uncompiled.clear()

    return fill


def _plan_short(problem: Problem, tensors: Tensors, outline: Tensor) -> _Planned:
    config, out_strides = short_config(problem, tensors), strides_of(outline)
    q, k = Geometry(tensors.q, 64, config.qk_width, False), Geometry(tensors.k, config.keys, config.qk_width, False)
    v, shape, rule = (
        Geometry(tensors.v, config.keys, config.v_width, False),
        shape_of(problem),
        plan_rule(problem, tensors),
    )

    def arguments(t: Tensors, out: Tensor, stats: Stats) -> tuple[Any, ...]:
        return q.of(t.q), k.of(t.k), v.of(t.v), View(out, *out_strides), stats, shape, rule(t), config

    registers = _SHORT_REGISTERS if tensors.alibi_slopes is None else _SHORT_REGISTERS_WITH_ALIBI
    launch = Launch(short_kernel, problem.device, num_warps=4, maxnreg=registers)
    return _Planned(launch, problem.sequences * problem.heads * triton.cdiv(problem.q_length, 64), arguments)


def _plan_persistent(problem: Problem, tensors: Tensors, outline: Tensor, few: int) -> _Planned:
    config = forward_config(problem, tensors)

    def streamed(tensor: Tensor, width: int) -> Geometry:
        if problem.page_size is None:
            return Geometry(tensor, config.keys, width, problem.ragged)
        return Geometry(tensor, math.gcd(config.keys, problem.page_size), min(width, _STRIP), True)

    q = Geometry(tensors.q, 64, config.qk_width, problem.packed)
    k, v = streamed(tensors.k, config.qk_width), streamed(tensors.v, config.v_width)
    o = Geometry(outline, 64, config.v_width, problem.packed) if is_addressable(outline, problem.packed) else None
    slides, out_strides = (q.slide, k.slide, v.slide, o and o.slide), strides_of(outline)
    shape, rule, pages, device = shape_of(problem), plan_rule(problem, tensors), plan_pages(tensors), problem.device
    token_bytes = problem.qk_dim * tensors.k.element_size() + problem.v_dim * tensors.v.element_size()
    tiling = Tiling(64 * config.groups, False)
    tickets, schedule = plan_schedule(problem, tensors, tiling, problem.heads, token_bytes, few)

    def arguments(tensors: Tensors, out: Tensor, stats: Stats) -> tuple[Any, ...]:
        return (
            q.of(tensors.q), k.of(tensors.k), v.of(tensors.v), o and o.of(out), slides, View(out, *out_strides),
            stats, shape, schedule(tensors), ticket_counter(device), rule(tensors), pages(tensors), config,
        )  # fmt: skip

    launch = Launch(forward_kernel, device, num_warps=4, maxnreg=REGISTERS[config.groups])
    return _Planned(launch, min(tickets, required_gpu(device).processors), arguments)
