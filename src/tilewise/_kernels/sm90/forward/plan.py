"""Plans and launches the forward kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
from torch import Tensor

from tilewise._kernels.gluon.descriptors import Geometry, is_addressable
from tilewise._kernels.gluon.tickets import ticket_counter
from tilewise._kernels.shared.buffers import outline_of
from tilewise._kernels.shared.extents import shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.listing import plan_masks
from tilewise._kernels.shared.rule import plan_rule
from tilewise._kernels.shared.schedule import plan_schedule
from tilewise._kernels.shared.sequences import plan_pages
from tilewise._kernels.shared.statistics import Fill, Stats
from tilewise._kernels.shared.views import View, strides_of
from tilewise._kernels.sm90.forward.persistent import forward_kernel
from tilewise._kernels.sm90.forward.short import short_kernel
from tilewise._kernels.sm90.forward.streams import streamed
from tilewise._kernels.sm90.tiles import (
    REGISTERS,
    SHORT,
    forward_config,
    forward_sizes,
    may_be_short,
    short_config,
    stageable_bias,
)
from tilewise._problem import Problem, Tensors

# With the first, five programs of the short kernel fit an SM. That is 7% faster than four, but options would spill.
_SHORT_REGISTERS, _SHORT_REGISTERS_WITH_OPTIONS = 96, 128


class _Planned(NamedTuple):
    launch: Launch
    programs: int
    arguments: Callable[[Tensors, Tensor, Stats], tuple[Any, ...]]


def plan_short(problem: Problem, tensors: Tensors, few: int) -> Fill:
    return _fill_by(_short(problem, tensors), [_persistent(problem, tensors, few)])


def plan_persistent(problem: Problem, tensors: Tensors, few: int) -> Fill:
    others = [_short(problem, tensors)] if may_be_short(problem, tensors) else []
    return _fill_by(_persistent(problem, tensors, few), others)


def short_summary(problem: Problem, tensors: Tensors) -> str:
    return f"Gluon kernel for short sequences, 64 queries by {SHORT.keys} keys"


def persistent_summary(problem: Problem, tensors: Tensors) -> str:
    sizes = forward_sizes(problem, tensors)
    return f"warp-specialised Gluon kernel, {64 * sizes.groups} queries by {sizes.keys} keys"


def _fill_by(planned: _Planned, uncompiled: list[_Planned]) -> Fill:
    launch, programs, arguments = planned

    def fill(tensors: Tensors, out: Tensor, stats: Stats) -> None:
        launch(programs, *arguments(tensors, out, stats))
        if uncompiled:
            # Now, so that a later call of another length does not stop to compile.
            for other in list(uncompiled):
                other.launch.compile_for(*other.arguments(tensors, out, stats))
            uncompiled.clear()

    return fill


def _short(problem: Problem, tensors: Tensors) -> _Planned:
    masks = plan_masks(problem, tensors, SHORT.patch, lists_dense=False, reads_bits=False)
    config = short_config(problem, tensors, masks.traits)
    q, k = Geometry(tensors.q, 64, config.qk_width, False), Geometry(tensors.k, config.keys, config.qk_width, False)
    v = Geometry(tensors.v, config.keys, config.v_width, False)
    out_strides = strides_of(outline_of(tensors.q, problem.v_dim, problem.out_dtype))
    shape, rule = shape_of(problem), plan_rule(problem, tensors, masks.make)

    def arguments(t: Tensors, out: Tensor, stats: Stats) -> tuple[Any, ...]:
        return q.of(t.q), k.of(t.k), v.of(t.v), View(out, *out_strides), stats, shape, rule(t), config

    registers = _SHORT_REGISTERS if config.steady and not config.has_masks else _SHORT_REGISTERS_WITH_OPTIONS
    launch = Launch(short_kernel, problem.device, num_warps=4, maxnreg=registers)
    return _Planned(launch, problem.sequences * problem.heads * triton.cdiv(problem.q_length, 64), arguments)


def _persistent(problem: Problem, tensors: Tensors, few: int) -> _Planned:
    sizes, outline = forward_sizes(problem, tensors), outline_of(tensors.q, problem.v_dim, problem.out_dtype)
    masks = plan_masks(problem, tensors, sizes.patch, lists_dense=True, reads_bits=True)
    config = forward_config(problem, tensors, sizes, masks.traits)

    q = Geometry(tensors.q, 64, config.qk_width, problem.packed)
    k, v = (
        streamed(problem, tensors.k, config.keys, config.qk_width),
        streamed(problem, tensors.v, config.keys, config.v_width),
    )
    o = Geometry(outline, 64, config.v_width, problem.packed) if is_addressable(outline, problem.packed) else None
    staged = stageable_bias(problem, tensors)
    bias = None if staged is None else Geometry(staged, config.tile_rows, config.keys, False)
    slides, out_strides = (q.slide, k.slide, v.slide, o and o.slide), strides_of(outline)
    shape, rule, pages = shape_of(problem), plan_rule(problem, tensors, masks.make), plan_pages(tensors)
    token_bytes = problem.qk_dim * tensors.k.element_size() + problem.v_dim * tensors.v.element_size()
    tickets, schedule = plan_schedule(problem, tensors, sizes.patch, problem.heads, token_bytes, few)
    device = problem.device

    def arguments(tensors: Tensors, out: Tensor, stats: Stats) -> tuple[Any, ...]:
        return (
            q.of(tensors.q), k.of(tensors.k), v.of(tensors.v), o and o.of(out), bias and bias.of(tensors.bias),
            slides, View(out, *out_strides), stats, shape, schedule(tensors), ticket_counter(device), rule(tensors),
            pages(tensors), config,
        )  # fmt: skip

    launch = Launch(forward_kernel, device, num_warps=4, maxnreg=REGISTERS[config.groups], launch_pdl=True)
    return _Planned(launch, min(tickets, required_gpu(device).processors), arguments)
