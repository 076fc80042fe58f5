"""Plans and launches the backward kernels."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise._kernels import Backward
from tilewise._kernels.gluon.descriptors import Descriptor, Geometry
from tilewise._kernels.gluon.tickets import ticket_counter
from tilewise._kernels.shared.buffers import allocator, outline_of, plan_memory_for
from tilewise._kernels.shared.extents import shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import table_width
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.listing import PlannedMasks, plan_masks
from tilewise._kernels.shared.rowwise import SHUFFLED_RUN, plan_cast, plan_deltas
from tilewise._kernels.shared.rule import plan_rule
from tilewise._kernels.shared.schedule import plan_schedule
from tilewise._kernels.shared.shares import KeyGradients
from tilewise._kernels.shared.statistics import stats_argument
from tilewise._kernels.shared.views import View, is_aligned, strides_of
from tilewise._kernels.sm90.backward.dq_exchange import HALF_SIDE
from tilewise._kernels.sm90.backward.key_sweep import key_sweep_kernel
from tilewise._kernels.sm90.backward.query_sweep import query_sweep_kernel
from tilewise._kernels.sm90.tiles import (
    REGISTERS,
    Config,
    key_sweep_config,
    key_sweep_sizes,
    query_sweep_config,
    query_sweep_sizes,
    stageable_bias,
)
from tilewise._problem import Gradients, Problem, Saved, Tensors


def plan_sweeps(problem: Problem, tensors: Tensors, saved: Saved) -> Backward:
    if not is_aligned(saved.d_out):
        inner = plan_sweeps(problem, tensors, _with_addressable_gradient(saved))
        return lambda tensors, saved: inner(tensors, _with_addressable_gradient(saved))
    allocate_dq = allocator(tensors.q)

    # At head dim 64, a staged bias and dQ's exchange do not both fit.
    crowded = table_width(problem) == 64 and stageable_bias(problem, tensors) is not None
    if problem.deterministic or table_width(problem) > 128 or crowded:
        make_deltas, query_sweep = plan_deltas(saved), _plan_query_sweep(problem, tensors, saved)
        key_sweep = _plan_key_sweep(problem, tensors, saved, None)

        def run_apart(tensors: Tensors, saved: Saved) -> Gradients:
            deltas = make_deltas(saved, None)
            dk, dv = key_sweep(tensors, saved, deltas, None)
            return Gradients(query_sweep(tensors, saved, deltas, allocate_dq()), dk, dv, None, deltas)

        return run_apart

    # Spare warps of the sweep could do the passes before and after it, but that slows it by about as much as it saves.
    sum_outline = outline_of(tensors.q, problem.qk_dim + -problem.qk_dim % SHUFFLED_RUN.value, torch.float32)
    allocate_sum = plan_memory_for(sum_outline, problem.device)
    make_deltas, fused_sweep = plan_deltas(saved, sum_outline), _plan_key_sweep(problem, tensors, saved, sum_outline)
    cast = plan_cast(sum_outline, outline_of(tensors.q), problem.device, shuffled=True)

    def run_fused(tensors: Tensors, saved: Saved) -> Gradients:
        dq_sum = allocate_sum()
        deltas = make_deltas(saved, dq_sum)
        dk, dv = fused_sweep(tensors, saved, deltas, dq_sum)
        return Gradients(cast(dq_sum, allocate_dq(), float(problem.scale), None), dk, dv, None, deltas)

    return run_fused


def _with_addressable_gradient(saved: Saved) -> Saved:
    """Autograd chooses dO's layout, after the backend was chosen, so one that TMA cannot address is copied."""
    *outer, dim = saved.d_out.shape
    return saved._replace(d_out=saved.d_out.new_empty(*outer, -(-dim // 8) * 8)[..., :dim].copy_(saved.d_out))


def _inputs(tensors: Tensors, saved: Saved) -> tuple[Tensor, ...]:
    return (*tensors[:3], saved.d_out)


def _geometries(problem: Problem, inputs: Sequence[Tensor], rows: int, keys: int, dims: Config) -> list[Geometry]:
    boxes = ((rows, dims.qk_width), (keys, dims.qk_width), (keys, dims.v_width), (rows, dims.v_width))
    return [Geometry(tensor, *box, problem.packed) for tensor, box in zip(inputs, boxes, strict=True)]


def _bias_geometry(problem: Problem, tensors: Tensors, queries: int, keys: int) -> Geometry | None:
    staged = stageable_bias(problem, tensors)
    return None if staged is None else Geometry(staged, queries, keys, False)


def _plan_sweep(
    kernel: Any, problem: Problem, tensors: Tensors, masks: PlannedMasks, heads: int, token_bytes: int
) -> Any:
    """Launches a sweep, with the arguments that both end in."""
    launch = Launch(kernel, problem.device, num_warps=4, maxnreg=REGISTERS[2])
    tickets, schedule = plan_schedule(problem, tensors, masks.traits, heads, token_bytes)
    programs = min(tickets, required_gpu(problem.device).processors)
    shape, rule = shape_of(problem), plan_rule(problem, tensors, masks.make)

    def run(tensors: Tensors, config: Config, *own: Any) -> None:
        launch(programs, *own, shape, schedule(tensors), ticket_counter(problem.device), rule(tensors), config)

    return run


def _plan_key_sweep(
    problem: Problem, tensors: Tensors, saved: Saved, sum_outline: Tensor | None
) -> Callable[[Tensors, Saved, Tensor, Tensor | None], tuple[Tensor, Tensor]]:
    sizes = key_sweep_sizes(problem)
    masks = plan_masks(problem, tensors, sizes.patch, lists_dense=True, reads_bits=True)
    config = key_sweep_config(problem, tensors, sizes, masks.traits)
    gradients = KeyGradients(problem, tensors, config.keys, masks.lists_by_head)
    geometries = _geometries(problem, _inputs(tensors, saved), config.rows, config.keys, config)
    dq = None if sum_outline is None else Geometry(sum_outline, HALF_SIDE.value, HALF_SIDE.value, problem.packed)
    if not all(geometry is None or geometry.fits for geometry in (*geometries, dq)):
        raise ValueError("the gradients are too large for TMA to address; pass backend='triton'")
    slides = (*(geometry.slide for geometry in geometries), dq and dq.slide)
    bias = _bias_geometry(problem, tensors, config.rows, config.keys)
    head_bytes = 2 * (problem.qk_dim + problem.v_dim) + (0 if dq is None else 4 * problem.qk_dim)
    token_bytes = head_bytes * problem.heads // gradients.shares
    sweep = _plan_sweep(key_sweep_kernel, problem, tensors, masks, gradients.shares, token_bytes)

    def run(tensors: Tensors, saved: Saved, deltas: Tensor, dq_sum: Tensor | None) -> tuple[Tensor, Tensor]:
        descriptors = map(Descriptor, geometries, _inputs(tensors, saved))
        optional = dq and dq.of(dq_sum), bias and bias.of(tensors.bias)
        dk, dv = gradients.allocate()
        sweep(tensors, config, *descriptors, *optional, slides, stats_argument(saved.stats), deltas, dk, dv)
        return gradients.finish(dk, dv)

    return run


def _plan_query_sweep(
    problem: Problem, tensors: Tensors, saved: Saved
) -> Callable[[Tensors, Saved, Tensor, Tensor], Tensor]:
    sizes = query_sweep_sizes(problem, tensors)
    masks = plan_masks(problem, tensors, sizes.patch, lists_dense=True, reads_bits=True)
    config = query_sweep_config(problem, tensors, sizes, masks.traits)
    geometries = _geometries(problem, _inputs(tensors, saved), 64, config.keys, config)
    slides, dq_strides = tuple(geometry.slide for geometry in geometries), strides_of(outline_of(tensors.q))
    bias = _bias_geometry(problem, tensors, config.tile_rows, config.keys)
    token_bytes = 2 * (problem.qk_dim + problem.v_dim)
    sweep = _plan_sweep(query_sweep_kernel, problem, tensors, masks, problem.heads, token_bytes)

    def run(tensors: Tensors, saved: Saved, deltas: Tensor, dq: Tensor) -> Tensor:
        descriptors = *map(Descriptor, geometries, _inputs(tensors, saved)), bias and bias.of(tensors.bias)
        sweep(tensors, config, *descriptors, slides, stats_argument(saved.stats), deltas, View(dq, *dq_strides))
        return dq

    return run
