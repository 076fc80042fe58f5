"""Online softmax over a range of key blocks: the loop of the forward and decode kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.portable.key_source import KeySource, load_fp8_pairs, load_keys
from tilewise._kernels.portable.scoring import Queries, score_block
from tilewise._kernels.shared.dropout_draws import is_kept
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.shared.statistics import LOWEST
from tilewise._kernels.shared.walks import Walk, block_in_run, run_length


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
def attend(
    q_tile: tl.tensor,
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
    if source.k.base.dtype.element_ty.is_fp8() and q_tile.dtype.is_bf16():
        q_tile, factor = _as_float16(q_tile, factor)
    VALUES: tl.constexpr = source.v.base.dtype.element_ty
    WEIGHTS: tl.constexpr = tl.float32 if q_tile.dtype.is_fp32() else tl.float16 if VALUES.is_fp8() else VALUES
    for MASKED in tl.static_range(2):
        for step in range(run_length(walk, MASKED)):
            block = block_in_run(walk, step, MASKED)
            first_key = block.number * config.keys
            keys = first_key + tl.arange(0, config.keys)[None, :]
            span, pages = queries.span, source.pages
            k_tile = load_keys(
                source.k, pages, span, kv_head, first_key, MASKED, config.qk_dim, config.qk_width, config
            )
            if not q_tile.dtype.is_fp8():
                k_tile = k_tile.to(q_tile.dtype)
            products = tl.dot(q_tile, k_tile.T, input_precision=config.precision)
            scaled = products * scaled_by(factor, rule.k_scale, queries.sequence, kv_head, first_key)
            scores, _ = score_block(scaled, rule, shape, queries, keys, block, config, MASKED)

            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights, correction = tl.exp2(scores - new_max[:, None]), tl.exp2(row_max - new_max)
            row_max, row_sum = new_max, tl.fma(row_sum, correction, tl.sum(weights, 1))
            if rule.dropout is not None:
                kept = is_kept(rule.dropout, queries.sequence, queries.head, queries.rows, keys)
                weights = tl.where(kept, weights, 0.0)
            if config.fp8_pairs:
                v_tile, odd_columns = load_fp8_pairs(source.v, pages, span, kv_head, first_key, MASKED, config)
                odd_out = tl.dot(weights.to(WEIGHTS), odd_columns, odd_out * correction[:, None])
            else:
                v_tile = load_keys(
                    source.v, pages, span, kv_head, first_key, MASKED, config.v_dim, config.v_width, config
                )
            out = plus_product(out * correction[:, None], weights.to(WEIGHTS), v_tile.to(WEIGHTS), config)
    if config.fp8_pairs:
        out = tl.interleave(out, odd_out)
    if rule.dropout is not None:
        out *= rule.dropout.keep_scale
    return Running(scaled_by(out, rule.v_scale, queries.sequence, kv_head, 0), row_max, row_sum)


@triton.jit
def _as_float16(q_tile: tl.tensor, factor: tl.tensor) -> tuple:
    """FP8 widens to float16 in one instruction, and to bfloat16 in several. A power of two brings q into range."""
    wide = q_tile.to(tl.float32)
    exponent_bits = tl.max(tl.abs(wide), 1).to(tl.int32, bitcast=True) & 0x7F800000
    unit = tl.maximum(exponent_bits - (14 << 23), 1 << 23).to(tl.float32, bitcast=True)[:, None]
    return (wide / unit).to(tl.float16), factor * unit
