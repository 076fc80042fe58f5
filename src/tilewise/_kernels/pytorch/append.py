"""Writes new keys and values to a cache, with rotary embedding."""

import torch
from torch import Tensor

from tilewise._kernels import Append
from tilewise._kernels.pytorch.sequences import Places, cache_places, cache_rows, packed_ranges
from tilewise._kernels.pytorch.trees import levels_of
from tilewise._kernels.shared.buffers import empty_in_order_of
from tilewise._problem import FP8_DTYPES, NewTokens, Problem, Tensors


def plan_append(problem: Problem, tensors: Tensors, new: NewTokens, interleaved: bool) -> Append:
    def run(tensors: Tensors, new: NewTokens) -> Tensor:
        assert tensors.cache_lengths is not None
        sequence, step, source = _new_tokens(problem, tensors, new.k.shape[2])
        slots = tensors.cache_lengths.long().clamp(min=0)[sequence] + step
        target, valid = cache_places(problem, tensors, cache_rows(problem, tensors)[sequence], slots)
        q, k, v = tensors.q, new.k[source.outer, :, source.inner], new.v[source.outer, :, source.inner]
        if new.cos is not None and new.sin is not None:
            positions = slots
            if tensors.parents is not None:
                depths = levels_of(tensors.parents.expand(problem.sequences, -1)).diagonal(0, 1, 2)
                positions = slots - step + depths[sequence, step]
            positions = positions.clamp(max=problem.k_length - 1)
            cos, sin = (table[positions, None].to(problem.stats_dtype) for table in (new.cos, new.sin))
            q = empty_in_order_of(q).copy_(q)
            q[source.outer, :, source.inner] = _rotate(q[source.outer, :, source.inner], cos, sin, interleaved).to(
                q.dtype
            )
            k = _rotate(k, cos, sin, interleaved)
        for cache, tokens, scale in ((tensors.k, k, tensors.k_scale), (tensors.v, v, tensors.v_scale)):
            if scale is not None:
                tokens = tokens.float() / scale.expand(problem.sequences, problem.kv_heads)[sequence, :, None]
            if cache.dtype in FP8_DTYPES:
                tokens = tokens.float().clamp(torch.finfo(cache.dtype).min, torch.finfo(cache.dtype).max)
            cache[target.outer[valid], :, target.inner[valid]] = tokens[valid].to(cache.dtype)
        return q

    return run


def _new_tokens(problem: Problem, tensors: Tensors, length: int) -> tuple[Tensor, Tensor, Places]:
    """For each new token: its sequence, its index among that sequence's new tokens, and where it lies in k."""
    every = torch.arange(problem.sequences, device=problem.device)
    if tensors.q_offsets is None:
        starts, counts = torch.zeros_like(every), torch.full_like(every, length)
    else:
        starts, counts = packed_ranges(tensors.q_offsets, length)
    sequence = every.repeat_interleave(counts)
    step = torch.arange(len(sequence), device=problem.device) - (counts.cumsum(0) - counts)[sequence]
    return sequence, step, Places(torch.zeros_like(sequence) if problem.packed else sequence, starts[sequence] + step)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turned = x.to(cos.dtype, copy=True)
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned
