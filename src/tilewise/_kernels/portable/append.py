"""Writes new keys and values to a cache, with rotary embedding. A token whose slot does not exist is dropped."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise._kernels import Append
from tilewise._kernels.shared.buffers import allocator, outline_of
from tilewise._kernels.shared.extents import Shape, shape_of
from tilewise._kernels.shared.integers import clamp, padded
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import load_rows, store_rows
from tilewise._kernels.shared.rule import Rule, plan_rule, scaled_by
from tilewise._kernels.shared.sequences import (
    Pages,
    Ragged,
    cache_row_of,
    page_entry,
    plan_pages,
    plan_ragged,
    sequence_of,
)
from tilewise._kernels.shared.trees import depth_of
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import View, across, address, optional_view, plain_strides_of, strides_of
from tilewise._problem import NewTokens, Problem, Tensors


class Rotary(NamedTuple):
    cos: View
    sin: View
    q: View
    rotated_q: View
    parents: View | None


class Move(NamedTuple):
    tokens: View
    cache: View


@dataclass(frozen=True)
class Config:
    heads_at_once: int
    qk_dim: int
    qk_width: int
    v_dim: int
    v_width: int
    page_size: int
    pairs: int
    interleaved: bool


def plan_append(problem: Problem, tensors: Tensors, new: NewTokens, interleaved: bool) -> Append:
    pairs = 0 if new.cos is None else new.cos.shape[1]
    widths = problem.qk_dim, padded(problem.qk_dim), problem.v_dim, padded(problem.v_dim)
    config = Config(8, *widths, problem.page_size or 0, pairs, interleaved and pairs > 0)
    launch, length = Launch(append_kernel, problem.device), new.k.shape[2]
    programs = new.k.shape[0] * length
    shape, rule = shape_of(problem), plan_rule(problem, tensors)
    ragged, pages = plan_ragged(problem, tensors), plan_pages(tensors)
    k_strides, k_cache_strides, v_strides, v_cache_strides = map(strides_of, (new.k, tensors.k, new.v, tensors.v))
    rotary_strides = [plain_strides_of(table[None, None]) for table in (new.cos, new.sin) if table is not None]
    rotary_strides += [strides_of(tensors.q), strides_of(outline_of(tensors.q))]
    rotary_strides.append(() if tensors.parents is None else plain_strides_of(tensors.parents))
    allocate_q = allocator(tensors.q)

    def run(tensors: Tensors, new: NewTokens) -> Tensor:
        q, rotary = tensors.q, None
        if pairs:
            q = allocate_q()
            rotary = Rotary._make(map(optional_view, (new.cos, new.sin, tensors.q, q, tensors.parents), rotary_strides))
        keys = Move(View(new.k, *k_strides), View(tensors.k, *k_cache_strides))
        values = Move(View(new.v, *v_strides), View(tensors.v, *v_cache_strides))
        if programs:
            launch(
                programs, keys, values, rotary, length, shape, ragged(tensors), pages(tensors), rule(tensors), config
            )
        return q

    return run


@triton.jit
def append_kernel(
    keys: Move,
    values: Move,
    rotary: Rotary,
    length: tl.tensor,
    shape: Shape,
    ragged: Ragged,
    pages: Pages,
    rule: Rule,
    config: tl.constexpr,
) -> None:
    """One program for each new token."""
    outer, token = tl.program_id(0) // length, tl.program_id(0) % length
    sequence, step, valid = outer, token, token >= 0
    if ragged.q_offsets is not None:
        sequence = sequence_of(ragged.q_offsets, shape.sequences, token)
        step = token - tl.maximum(tl.load(ragged.q_offsets + sequence), 0)
        valid = (step >= 0) & (token < tl.load(ragged.q_offsets + sequence + 1))
    slot = clamp(tl.load(ragged.cache_lengths + sequence), 0, shape.k_length) + step
    position = clamp(slot, 0, shape.k_length - 1)
    row = cache_row_of(ragged, sequence)
    valid &= (slot == position) & (row >= 0) & (row < ragged.row_count)
    if pages is not None:
        row, slot = page_entry(pages, row, position, valid, config.page_size), position % config.page_size
        valid &= (row >= 0) & (row < pages.total)
    if given(rotary):
        if rotary.parents is not None:
            first_slot = clamp(tl.load(ragged.cache_lengths + sequence), 0, shape.k_length)
            position = tl.minimum(first_slot + depth_of(rotary.parents, sequence, step), shape.k_length - 1)

    lane, kv_heads = tl.arange(0, config.heads_at_once), shape.heads // shape.group
    for first in range(0, kv_heads, config.heads_at_once):
        heads, real = tl.minimum(first + lane, kv_heads - 1), first + lane < kv_heads
        k_rows = _rotated(keys.tokens, address(keys.tokens, outer, heads, token), real, rotary, position, config)
        v_starts = address(values.tokens, outer, heads, token)
        v_rows = load_rows(values.tokens, v_starts, real, config.v_dim, config.v_width)
        k_rows = _for_cache(k_rows, keys.cache, rule.k_scale, sequence, heads)
        v_rows = _for_cache(v_rows, values.cache, rule.v_scale, sequence, heads)
        # Without the comparison, Triton 3.9's interpreter makes this mask of integers.
        stored = (real & valid) != 0
        store_rows(keys.cache, address(keys.cache, row, heads, slot), stored, k_rows, config.qk_dim)
        store_rows(values.cache, address(values.cache, row, heads, slot), stored, v_rows, config.v_dim)
    if given(rotary):
        for first in range(0, shape.heads, config.heads_at_once):
            q_heads, exists = first + lane, first + lane < shape.heads
            q_rows = _rotated(rotary.q, address(rotary.q, outer, q_heads, token), exists, rotary, position, config)
            store_rows(
                rotary.rotated_q, address(rotary.rotated_q, outer, q_heads, token), exists, q_rows, config.qk_dim
            )


@triton.jit
def _rotated(
    view: View, starts: tl.tensor, real: tl.tensor, rotary: Rotary, position: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    rows = load_rows(view, starts, real, config.qk_dim, config.qk_width)
    if given(rotary):
        columns = tl.arange(0, config.qk_width)[None, :]
        if config.interleaved:
            pair, leads, distance = columns // 2, columns % 2 == 0, 1
        else:
            pair, leads, distance = columns % config.pairs, columns < config.pairs, config.pairs
        turned = columns < 2 * config.pairs
        partners = starts[:, None] + across(view, columns + tl.where(leads, distance, -distance))
        partner = tl.load(partners, real[:, None] & turned, 0.0).to(tl.float32)
        cos = tl.load(address(rotary.cos, 0, 0, position) + across(rotary.cos, pair), turned, 1.0)
        sin = tl.load(address(rotary.sin, 0, 0, position) + across(rotary.sin, pair), turned, 0.0)
        rows = rows.to(tl.float32) * cos.to(tl.float32) + tl.where(leads, -partner, partner) * sin.to(tl.float32)
    return rows


@triton.jit
def _for_cache(rows: tl.tensor, cache: View, scales: View, sequence: tl.tensor, heads: tl.tensor) -> tl.tensor:
    if cache.base.dtype.element_ty.is_fp8():
        LIMIT: tl.constexpr = 448.0 if cache.base.dtype.element_ty.is_fp8e4nv() else 57344.0
        rows = tl.div_rn(rows.to(tl.float32), scaled_by(1.0, scales, sequence, heads[:, None], 0))
        rows = tl.clamp(rows, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
    return rows
