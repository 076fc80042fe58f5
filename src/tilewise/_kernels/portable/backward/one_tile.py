"""The whole backward pass in one kernel, for sequences that fit one tile and have a bias, such as Swin's windows.

The sweeps would pad such a sequence to their larger tiles, and the bias's gradient would make its scores once more.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewise._kernels import Backward
from tilewise._kernels.portable.backward.sweeps import load_key_side, load_query_side, tile_gradients
from tilewise._kernels.portable.scoring import Queries
from tilewise._kernels.portable.tiles import configure_square
from tilewise._kernels.shared.backward_inputs import Inputs, plan_inputs
from tilewise._kernels.shared.buffers import allocator, outline_of, plan_buffer
from tilewise._kernels.shared.extents import Shape, dense_span, shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import load_rows, run_of_rows, store_rows
from tilewise._kernels.shared.rule import Rule, plan_rule
from tilewise._kernels.shared.statistics import row_index
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import View, address, optional_view, plain_strides_of, strides_of
from tilewise._kernels.shared.walks import Block
from tilewise._problem import Gradients, Problem, Saved, Tensors, Wanted

_SIDE, _MOST_DIM = 64, 64
_PROGRAMS_PER_PROCESSOR = 4
_SUMMED_TERMS, _SUMMED_ELEMENTS = tl.constexpr(32), tl.constexpr(64)


class Targets(NamedTuple):
    """`bias` is None, or takes one term of the bias's gradient from each run of sequences."""

    q: View
    k: View
    v: View
    bias: Any


def fits_one_tile(problem: Problem, tensors: Tensors) -> bool:
    if tensors.bias is None or problem.group != 1 or max(problem.qk_dim, problem.v_dim) > _MOST_DIM:
        return False
    own_for_each_pair = (1, 1, 1, *tensors.bias.shape)[-3:] == (problem.heads, problem.q_length, problem.k_length)
    return own_for_each_pair and max(problem.q_length, problem.k_length) <= _SIDE


def plan_one_tile(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Backward:
    assert tensors.bias is not None
    device, bias, elements = problem.device, tensors.bias, tensors.bias.numel()
    shared = wanted.bias and (1, 1, 1, *bias.shape)[-4] < problem.sequences
    programs = _PROGRAMS_PER_PROCESSOR * required_gpu(device).processors
    run_length = triton.cdiv(problem.sequences, max(programs // problem.heads, 1)) if shared else 1
    terms = torch.empty(triton.cdiv(problem.sequences, run_length), *problem.pairs_shape[1:], device="meta")
    runs, term_strides = len(terms), plain_strides_of(terms)
    new_terms, new_d_bias = plan_buffer(terms.shape, torch.float32, device), plan_buffer(bias.shape, bias.dtype, device)
    new_deltas = plan_buffer(saved.out.shape[:3], torch.float32, device)
    qkv_targets = [(allocator(x), strides_of(outline_of(x))) for x in tensors[:3]]
    make_inputs, out_strides = plan_inputs(tensors, saved), strides_of(saved.out)
    lse_strides = () if saved.d_lse is None else plain_strides_of(saved.d_lse)
    shape, make_rule, config = (
        shape_of(problem),
        _plan_rule(problem, tensors),
        configure_square(problem, tensors, _SIDE),
    )
    differentiate, add_up = Launch(one_tile_kernel, device, num_warps=4, num_stages=1), Launch(sum_kernel, device)

    def run(tensors: Tensors, saved: Saved) -> Gradients:
        dq, dk, dv = (View(allocate(), *rest) for allocate, rest in qkv_targets)
        d_bias, deltas = new_d_bias() if wanted.bias else None, new_deltas()
        terms = new_terms() if shared else d_bias
        targets = Targets(dq, dk, dv, optional_view(terms, term_strides))
        inputs, out = make_inputs(tensors, saved, deltas), View(saved.out, *out_strides)
        d_lse = optional_view(saved.d_lse, lse_strides)
        differentiate(runs * problem.heads, targets, run_length, inputs, out, d_lse, shape, make_rule(tensors), config)
        if shared:
            add_up(triton.cdiv(elements, _SUMMED_ELEMENTS.value), terms, d_bias, runs, elements)
        return Gradients(dq.base, dk.base, dv.base, d_bias, deltas)

    return run


def _plan_rule(problem: Problem, tensors: Tensors) -> Callable[[Tensors], Rule]:
    """Unless Triton knows that the keys of an unaligned bias lie together, each lane takes a row: 15 to 20% slower."""
    make = plan_rule(problem, tensors)
    if tensors.bias is None or tensors.bias.stride(-1) != 1:
        return make
    return lambda tensors: (rule := make(tensors))._replace(bias=rule.bias._replace(column_stride=None))


@triton.jit
def one_tile_kernel(
    targets: Targets,
    run_length: tl.tensor,
    inputs: Inputs,
    out: View,
    d_lse: View,
    shape: Shape,
    rule: Rule,
    config: tl.constexpr,
) -> None:
    """One head of a run of sequences."""
    run, head = tl.program_id(0) // shape.heads, tl.program_id(0) % shape.heads
    rows, keys = tl.arange(0, config.rows), tl.arange(0, config.keys)
    real_rows, real_keys = rows < shape.q_length, keys < shape.k_length
    d_bias = tl.zeros([config.rows, config.keys], tl.float32)
    for step in tl.range(tl.minimum(run_length, shape.sequences - run * run_length), disable_licm=True):
        sequence = run * run_length + step
        span = dense_span(shape, sequence)
        q_tile, d_out_tile, stats = load_query_side(inputs, shape, span, head, 0, config, MASKED=True)
        key_side = load_key_side(inputs, span, head, span.k_start, config, MASKED=True)
        out_rows = run_of_rows(out, sequence, head, 0, config.rows)
        out_tile = load_rows(out, out_rows, real_rows, config.v_dim, config.v_width)
        delta = tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1)
        if given(d_lse):
            delta -= tl.load(address(d_lse, sequence, head, rows), real_rows, 0.0)

        query_side, queries = (
            (q_tile, d_out_tile, (stats[0], stats[1], delta)),
            Queries(sequence, span, head, rows[:, None]),
        )
        block = Block(0, 0, 1, 0)
        found = tile_gradients(query_side, key_side, queries, keys[None, :], block, rule, shape, config, MASKED=True)
        d_bias += found.d_scores
        weights, d_products = found.weights.to(q_tile.dtype), found.d_products.to(q_tile.dtype)
        _store(targets.q, sequence, head, real_rows, tl.dot(d_products, key_side[0]) * rule.scale, config.qk_dim)
        _store(targets.k, sequence, head, real_keys, tl.dot(d_products.T, q_tile) * rule.scale, config.qk_dim)
        _store(targets.v, sequence, head, real_keys, tl.dot(weights.T, d_out_tile), config.v_dim)
        tl.store(inputs.deltas + row_index(shape, span, head, rows), delta, real_rows)
    if given(targets.bias):
        pointers = address(targets.bias, run, head, rows[:, None]) + keys[None, :]
        tl.store(pointers, d_bias.to(pointers.dtype.element_ty), real_rows[:, None] & real_keys[None, :])


@triton.jit
def _store(
    target: View, sequence: tl.tensor, head: tl.tensor, real: tl.tensor, tile: tl.tensor, DIM: tl.constexpr
) -> None:
    store_rows(target, run_of_rows(target, sequence, head, 0, tile.shape[0]), real, tile, DIM)


@triton.jit
def sum_kernel(terms: tl.tensor, total: tl.tensor, count: tl.tensor, elements: tl.tensor) -> None:
    """Unlike `torch.sum`, it leaves the plan fit for a replay."""
    places = tl.program_id(0) * _SUMMED_ELEMENTS + tl.arange(0, _SUMMED_ELEMENTS)
    sums = tl.zeros([_SUMMED_TERMS, _SUMMED_ELEMENTS], tl.float32)
    for first in range(0, count, _SUMMED_TERMS):
        term = first + tl.arange(0, _SUMMED_TERMS)[:, None]
        sums += tl.load(terms + term * elements + places[None, :], (term < count) & (places[None, :] < elements), 0.0)
    tl.store(total + places, tl.sum(sums, 0).to(total.dtype.element_ty), places < elements)
