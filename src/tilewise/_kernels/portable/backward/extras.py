"""The gradients of a bias and of the tensors that a score function reads. Both GPU backends use these kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise._kernels.portable.backward.plan import plan_sweep
from tilewise._kernels.portable.backward.sweeps import load_key_side, load_query_side, tile_gradients
from tilewise._kernels.portable.scoring import Queries, positions_inside, walk_of_queries
from tilewise._kernels.shared.backward_inputs import Inputs
from tilewise._kernels.shared.band import band_of_keys
from tilewise._kernels.shared.buffers import plan_buffer
from tilewise._kernels.shared.extents import Shape, dense_span
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rule import Rule, score_functions
from tilewise._kernels.shared.views import View, across, address, strides_of
from tilewise._kernels.shared.walks import band_walk, block_in_run, cursor_at, run_length, upcoming_block
from tilewise._problem import Problem, Saved, Tensors, Wanted

Extra = Callable[[Tensors, Saved, Tensor], tuple[Tensor | None, ...]]

# Deterministic sums are taken in integers, in units of which the sizes of all terms add up to this many.
_UNITS = 2.0**61
_PROGRAMS_PER_PROCESSOR = 4
# Keeps the memory for a bias's partial gradients linear in the length.
_ELEMENTS_FOR_EACH_OF_Q = 4


class Sizes(NamedTuple):
    """The bias's own sizes. An axis along which it is broadcast has 1."""

    sequences: Any
    heads: Any
    rows: Any
    keys: Any


@dataclass(frozen=True)
class Scattering:
    """With `measures`, a program only stores the summed sizes of its terms."""

    function: Any
    measures: bool


def plan_bias_gradient(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Extra:
    assert tensors.bias is not None
    sweep = plan_sweep("query_sweep", problem, tensors, saved)
    launch = Launch(bias_kernel, problem.device, **sweep.options | {"num_stages": 1})
    own_shape, dtype = tensors.bias.shape, tensors.bias.dtype
    sizes: Any = Sizes(*(1,) * (4 - len(own_shape)), *own_shape)
    tiles = triton.cdiv(sizes.rows, sweep.config.rows) * triton.cdiv(sizes.keys, sweep.config.keys)
    if apart := _takes_sequences_apart(problem, tensors, sizes, tiles):
        sizes = sizes._replace(sequences=problem.sequences)
    outline = torch.empty(tuple(sizes), dtype=torch.float32 if apart else dtype, device="meta")
    allocate = plan_buffer(sizes if apart else own_shape, outline.dtype, problem.device)
    strides, programs = strides_of(outline), sizes.sequences * sizes.heads * tiles

    def run(tensors: Tensors, saved: Saved, deltas: Tensor) -> tuple[Tensor]:
        d_bias = allocate()
        launch(programs, View(d_bias, *strides), sizes, *sweep.arguments(tensors, saved, deltas))
        return (d_bias.sum(0).view(own_shape).to(dtype) if apart else d_bias,)

    return run


def _takes_sequences_apart(problem: Problem, tensors: Tensors, sizes: Sizes, tiles: int) -> bool:
    """Whether each sequence gets a gradient of its own, to be summed afterwards, for a bias that they all share.

    Otherwise one program passes over the whole batch, and Swin's thousands of windows would run on three processors.
    """
    enough = _PROGRAMS_PER_PROCESSOR * required_gpu(problem.device).processors
    elements = problem.sequences * sizes.heads * sizes.rows * sizes.keys
    small = elements <= _ELEMENTS_FOR_EACH_OF_Q * tensors.q.numel()
    return sizes.sequences < problem.sequences and sizes.heads * tiles < enough and small


@triton.jit
def bias_kernel(d_bias: View, sizes: Sizes, inputs: Inputs, shape: Shape, rule: Rule, config: tl.constexpr) -> None:
    """One tile of the bias's gradient, summed over every axis along which the bias is broadcast."""
    key_tiles, row_tiles = tl.cdiv(sizes.keys, config.keys), tl.cdiv(sizes.rows, config.rows)
    own_keys, own_rows = tl.program_id(0) % key_tiles, tl.program_id(0) // key_tiles % row_tiles
    own_head = tl.program_id(0) // key_tiles // row_tiles % sizes.heads
    own_sequence = tl.program_id(0) // key_tiles // row_tiles // sizes.heads
    head_count = shape.heads // sizes.heads
    row_count = tl.where(sizes.rows == 1, tl.cdiv(shape.q_length, config.rows), 1)
    key_count = tl.where(sizes.keys == 1, tl.cdiv(shape.k_length, config.keys), 1)

    total = tl.zeros([config.rows, config.keys], tl.float32)
    for index in range(shape.sequences // sizes.sequences * head_count * row_count):
        first_row = (own_rows + index % row_count) * config.rows
        head, sequence = own_head + index // row_count % head_count, own_sequence + index // row_count // head_count
        span = dense_span(shape, sequence)
        queries = Queries(sequence, span, head, first_row + tl.arange(0, config.rows)[:, None])
        walk = band_walk(band_of_keys(shape, span), first_row, first_row + config.rows - 1, config.keys)
        for place in range(tl.maximum(walk.start, own_keys), tl.minimum(walk.stop, own_keys + key_count)):
            block = upcoming_block(cursor_at(walk, place))
            first_key = block.number * config.keys
            query_side = load_query_side(inputs, shape, span, head, first_row, config, MASKED=True)
            key_side = load_key_side(inputs, span, head // shape.group, first_key, config, MASKED=True)
            keys = first_key + tl.arange(0, config.keys)[None, :]
            found = tile_gradients(query_side, key_side, queries, keys, block, rule, shape, config, MASKED=True)
            total += found.d_scores
    if sizes.rows == 1:
        total = tl.broadcast_to(tl.sum(total, 0)[None, :], total.shape)
    if sizes.keys == 1:
        total = tl.broadcast_to(tl.sum(total, 1)[:, None], total.shape)
    rows = own_rows * config.rows + tl.arange(0, config.rows)[:, None]
    columns = own_keys * config.keys + tl.arange(0, config.keys)[None, :]
    pointers = address(d_bias, own_sequence, own_head, rows) + across(d_bias, columns)
    tl.store(pointers, total.to(d_bias.base.dtype.element_ty), (rows < sizes.rows) & (columns < sizes.keys))


def plan_captured_gradients(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Extra:
    functions, sweep = score_functions(problem, tensors), plan_sweep("query_sweep", problem, tensors, saved)
    assert functions is not None
    scatter, device = functions.scatter(wanted.captured), problem.device
    measure, add = (Launch(captured_kernel, device, **sweep.options | {"num_stages": 1}) for _ in range(2))
    measuring, adding = Scattering(scatter.function, measures=True), Scattering(scatter.function, measures=False)
    programs = problem.sequences * problem.heads * triton.cdiv(problem.q_length, sweep.config.rows)
    sum_dtype = torch.int64 if problem.deterministic else torch.float32

    def run(tensors: Tensors, saved: Saved, deltas: Tensor) -> tuple[Tensor | None, ...]:
        assert tensors.captured is not None
        read, unit = tensors.captured.by_score, None
        sums = {index: torch.zeros(read[index].shape, dtype=sum_dtype, device=device) for index in wanted.captured}
        if targets := tuple(sums[owner] for owner in scatter.owners):
            arguments = sweep.arguments(tensors, saved, deltas)
            if problem.deterministic:
                sizes = torch.empty(programs, dtype=torch.float32, device=device)
                measure(programs, targets, sizes, measuring, *arguments)
                unit = (sizes.sum() / _UNITS).clamp(min=torch.finfo(torch.float32).tiny)
            add(programs, targets, unit, adding, *arguments)
        found = {
            index: (total if unit is None else total * unit).to(read[index].dtype) for index, total in sums.items()
        }
        return tuple(map(found.get, range(len(read))))

    return run


@triton.jit
def captured_kernel(
    targets: tl.tuple,
    unit: tl.tensor,
    scattering: tl.constexpr,
    inputs: Inputs,
    shape: Shape,
    rule: Rule,
    config: tl.constexpr,
) -> None:
    """A tile of queries adds its terms by atomics. Integers, in units of `unit`, give the same sum in any order."""
    tiles = tl.cdiv(shape.q_length, config.rows)
    flat_head, first_row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * config.rows
    sequence, head = flat_head // shape.heads, flat_head % shape.heads
    span = dense_span(shape, sequence)
    queries = Queries(sequence, span, head, first_row + tl.arange(0, config.rows)[:, None])
    query_side = load_query_side(inputs, shape, span, head, first_row, config, MASKED=True)
    walk, size = walk_of_queries(queries, first_row, rule, shape, config), 0.0
    for MASKED in tl.static_range(2):
        for step in range(run_length(walk, MASKED)):
            block = block_in_run(walk, step, MASKED)
            key_side = load_key_side(inputs, span, head // shape.group, block.number * config.keys, config, MASKED)
            keys = block.number * config.keys + tl.arange(0, config.keys)[None, :]
            found = tile_gradients(query_side, key_side, queries, keys, block, rule, shape, config, MASKED)
            rows, keys = positions_inside(queries, keys, MASKED)
            terms = scattering.function(found.d_scores, found.scaled, sequence, head, rows, keys, rule.reads)
            size += _add_terms(terms, targets, unit, scattering.measures)
    if scattering.measures:
        tl.store(unit + tl.program_id(0), size)


@triton.jit
def _add_terms(terms: tl.tuple, targets: tl.tuple, unit: tl.tensor, MEASURES: tl.constexpr) -> tl.tensor:
    """`terms` has offsets and values for each target. With MEASURES it adds none, and returns their summed sizes."""
    size = 0.0
    for index in tl.static_range(len(targets)):
        offsets, values = _summed_where_alike(terms[2 * index], terms[2 * index + 1])
        if MEASURES:
            size += tl.sum(tl.abs(values))
        else:
            counted = values if unit is None else tl.floor(values / tl.load(unit) + 0.5).to(tl.int64)
            tl.atomic_add(targets[index] + offsets, counted, values != 0, sem="relaxed")
    return size


@triton.jit
def _summed_where_alike(offsets: tl.tensor, values: tl.tensor) -> tuple:
    """Sums a tile along each axis on which the offsets do not depend."""
    offsets += tl.zeros([1, 1], tl.int32)
    for axis in tl.static_range(2):
        if offsets.shape[axis] == 1:
            values = tl.sum(values, axis, keep_dims=True)
    return offsets, values
