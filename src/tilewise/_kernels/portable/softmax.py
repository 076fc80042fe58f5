"""Online softmax over a range of key blocks: the loop of the forward and decode kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.portable.key_source import (
    chosen_keys,
    keys_at,
    load_fp8_pairs,
    load_keys,
    load_token_scales,
    load_values,
)
from tilewise._kernels.portable.scoring import Queries, score_block
from tilewise._kernels.shared.dropout_draws import is_kept
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.ranges import EXPONENT_BITS, as_float16
from tilewise._kernels.shared.rows import load_rows
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.shared.sequences import Pages
from tilewise._kernels.shared.sources import KeySource
from tilewise._kernels.shared.statistics import LOWEST
from tilewise._kernels.shared.trees import along_paths
from tilewise._kernels.shared.views import View, across, address
from tilewise._kernels.shared.walks import Walk, block_in_run, run_length

# Weights that take their values' scales stay under twice this, which leaves float16 the most room below.
_HEADROOM = tl.constexpr(2.0**13)
_LEAST_UNIT = tl.constexpr(2.0**-100)


class Extras(NamedTuple):
    """What only some tiles of queries have. Each is empty, or holds one thing.

    Attributes:
        second: Queries for a second product: with the front of a latent key, or for `qv` with the values.
        chosen: The query's indices, where all rows are heads of one query.
        levels: For each row, where its draft's row of levels starts.
    """

    second: Any
    chosen: Any
    levels: Any


class Running(NamedTuple):
    """The output so far, not yet divided by `row_sum`. Both are relative to `row_max`."""

    out: Any
    row_max: Any
    row_sum: Any


@triton.jit
def plus_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Exact float32 adds its terms one by one, so each block is summed apart, or a long row's roundings pile up."""
    if config.precision == "ieee":
        # Triton would fold a plain addition back into the product.
        total = tl.fma(tl.dot(a, b, input_precision="ieee"), 1.0, total)
    else:
        total = tl.dot(a, b, total, input_precision=config.precision)
    return total


@triton.jit
def load_queries(q: View, starts: tl.tensor, real: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Of latent queries, only what follows the front."""
    return load_rows(
        q, starts + across(q, config.front) if config.front else starts, real, config.qk_dim, config.qk_width
    )


@triton.jit
def load_second_queries(
    view: View, outer: tl.tensor, heads: tl.tensor, rows: tl.tensor, real: tl.tensor, config: tl.constexpr
) -> tuple:
    second: tl.tuple = ()
    if config.second_dim:
        second = (load_rows(view, address(view, outer, heads, rows), real, config.second_dim, config.second_width),)
    return second


@triton.jit
def attend(
    q_tile: tl.tensor,
    extras: Extras,
    queries: Queries,
    kv_head: tl.tensor,
    source: KeySource,
    walk: Walk,
    rule: Rule,
    factor: tl.tensor,
    shape: Shape,
    config: tl.constexpr,
) -> Running:
    """`factor` is the rule's, times the queries' FP8 scale if they have one."""
    out = tl.zeros([config.rows, config.v_width // 2 if config.fp8_pairs else config.v_width], tl.float32)
    odd_out = out
    row_max, row_sum = tl.full([config.rows], LOWEST, tl.float32), tl.zeros([config.rows], tl.float32)
    VALUES: tl.constexpr = q_tile.dtype if config.v_groups else source.v.base.dtype.element_ty
    WEIGHTS: tl.constexpr = tl.float32 if q_tile.dtype.is_fp32() else tl.float16 if VALUES.is_fp8() else VALUES
    SCALES_WEIGHTS: tl.constexpr = source.v_scales is not None and not config.v_groups
    unit = tl.full([], _LEAST_UNIT, tl.float32)
    if config.second_dim:
        second, second_factor = extras.second[0], factor
        if (source.k.base.dtype.element_ty if config.front else VALUES).is_fp8() and second.dtype.is_bf16():
            second, row_units = as_float16(second)
            second_factor = factor * row_units[:, None]
        by_head = rule.k_scale if config.front else rule.v_scale
        second_factor = scaled_by(second_factor, by_head, queries.sequence, kv_head, 0)
    if source.k.base.dtype.element_ty.is_fp8() and q_tile.dtype.is_bf16():
        q_tile, row_units = as_float16(q_tile)
        factor = factor * row_units[:, None]
    for MASKED in tl.static_range(2):
        for step in range(run_length(walk, MASKED)):
            block = block_in_run(walk, step, MASKED)
            first_key, span, pages = block.number * config.keys, queries.span, source.pages
            place = chosen_keys(extras.chosen[0], first_key, span, shape, config) if len(extras.chosen) else first_key
            keys = keys_at(place, config)[None, :]
            k_tile = load_keys(
                source.k, pages, span, kv_head, place, MASKED, config.qk_dim, config.qk_width, config, config.front
            )
            products = _products(q_tile, k_tile, source.k_scales, pages, span, kv_head, place, config)
            scaled = products * scaled_by(factor, rule.k_scale, queries.sequence, kv_head, first_key)
            if config.second_dim:
                if config.second_is_values:
                    v_tile = load_values(source, span, kv_head, place, MASKED, VALUES, config)
                    other = v_tile
                else:
                    other = load_keys(source.k, pages, span, kv_head, place, MASKED, config.front, config.front, config)
                by_token = source.k_scales if config.front else source.v_scales if SCALES_WEIGHTS else None
                scaled += _products(second, other, by_token, pages, span, kv_head, place, config) * second_factor
            if MASKED and len(extras.levels):
                keys = along_paths(extras.levels[0], keys, span)
            scores, _ = score_block(scaled, rule, shape, queries, keys, block, config, MASKED)

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, correction = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, tl.fma(row_sum, correction, tl.sum(weights, 1))
            if rule.dropout is not None:
                kept = is_kept(rule.dropout, queries.sequence, queries.head, queries.rows, keys)
                weights = tl.where(kept, weights, 0.0)
            if SCALES_WEIGHTS:
                scales = load_token_scales(source.v_scales, pages, span, kv_head, place, config)
                weights, correction, unit = _with_scales_of_values(weights, correction, unit, scales)
            if config.fp8_pairs:
                v_tile, odd_columns = load_fp8_pairs(source.v, pages, span, kv_head, place, MASKED, config)
                odd_out = tl.dot(weights.to(WEIGHTS), odd_columns, odd_out * correction[:, None])
            elif not config.second_is_values:
                v_tile = load_values(source, span, kv_head, place, MASKED, VALUES, config)
            out = plus_product(out * correction[:, None], weights.to(WEIGHTS), v_tile.to(WEIGHTS), config)
    if config.fp8_pairs:
        out = tl.interleave(out, odd_out)
    if SCALES_WEIGHTS:
        out *= unit
    if rule.dropout is not None:
        out *= rule.dropout.keep_scale
    return Running(scaled_by(out, rule.v_scale, queries.sequence, kv_head, 0), row_max, row_sum)


@triton.jit
def _products(
    q_tile: tl.tensor,
    k_tile: tl.tensor,
    token_scales: View,
    pages: Pages,
    span: Span,
    kv_head: tl.tensor,
    place: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    if not q_tile.dtype.is_fp8():
        k_tile = k_tile.to(q_tile.dtype)
    products = tl.dot(q_tile, k_tile.T, input_precision=config.precision)
    if token_scales is not None:
        products *= load_token_scales(token_scales, pages, span, kv_head, place, config)[None, :]
    return products


@triton.jit
def _with_scales_of_values(weights: tl.tensor, correction: tl.tensor, unit: tl.tensor, scales: tl.tensor) -> tuple:
    """The output is kept in a `unit` that follows the largest scale so far. As a power of two, it rounds nothing."""
    largest = (tl.max(tl.abs(scales)).to(tl.int32, bitcast=True) & EXPONENT_BITS).to(tl.float32, bitcast=True)
    new_unit = tl.maximum(unit, largest * (1 / _HEADROOM))
    return weights * (scales / new_unit)[None, :], correction * (unit / new_unit), new_unit
