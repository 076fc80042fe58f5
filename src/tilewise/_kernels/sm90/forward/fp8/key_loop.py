"""One warpgroup's loop over the key blocks of a tile.

A step's two products run in series, and the other warpgroups fill the gaps. Each warpgroup has its own copy of the
loop, and three copies that do not fit the instruction cache together are a fifth slower. So no step is peeled off, and
the rare branches are short. Barriers stand where a product hides them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.gluon import softmax
from tilewise._kernels.gluon.fragments import per_row
from tilewise._kernels.gluon.key_source import KeyRings, both_moved
from tilewise._kernels.gluon.rings import (
    Ring,
    acquire,
    as_matrix,
    await_full,
    await_full_if,
    current,
    held,
    moved,
    release,
    release_if,
)
from tilewise._kernels.gluon.scoring import Fetched, Rows
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.shared.statistics import LOWEST
from tilewise._kernels.shared.walks import Block, Walk, block_count, cursor_at, step_down
from tilewise._kernels.sm90.forward.fp8 import weights
from tilewise._kernels.sm90.forward.fp8.bank import KEYS_PER_RUN, deposit, keeps_remainder, with_balance
from tilewise._kernels.sm90.forward.fp8.queries import quantize_queries
from tilewise._kernels.sm90.products import blank, start_scores


class Totals(NamedTuple):
    """The output, and each lane's share of the sums of the weights, before and after their rounding."""

    out: Any
    exact_sums: Any
    rounded_sums: Any


@gluon.jit
def before_any_block(config: gl.constexpr) -> tuple:
    level, lane_sums = softmax.before_any_block(blank(config.keys, 8))
    return level, Totals(blank(config.v_width, 8), lane_sums, lane_sums)


@gluon.jit
def attend(
    walk: Walk,
    rows: Rows,
    queries: Ring,
    rings: KeyRings,
    bank: gl.shared_memory_descriptor,
    ones: gl.shared_memory_descriptor,
    rule: Rule,
    config: gl.constexpr,
) -> tuple:
    """Each row's level and its totals, for a walk of at least one block."""
    BLOCKS_PER_RUN: gl.constexpr = KEYS_PER_RUN // config.keys
    level, totals = before_any_block(config)
    # Triton would not carry a second name for the same tensor round the loop.
    banked_level, cursor = gl.zeros_like(level) + LOWEST, cursor_at(walk, walk.stop - 1)
    may_sink = gl.to_tensor(False)
    queries, rows = _ready_queries(queries, rows, rule, config)
    await_full(rings.k)
    for step in range(block_count(walk)):
        cursor, block = step_down(cursor)
        pending = start_scores(held(queries, step), as_matrix(current(rings.k)), config.qk_first, config.qk_rest)
        fetched = _fetch(rule, rows, block, config)
        release_if(moved(rings.v, -1), step > 0)
        value_tile = acquire(rings.v)

        scores = weights.scaled_scores(warpgroup_mma_wait(0, deps=[pending]), fetched, rule, rows, level, config)
        limit, base = weights.limit_of(level, step), level
        if may_sink | weights.may_pass(scores, limit):
            level = weights.moved_level(level, limit, scores, may_sink, totals.rounded_sums)
            totals = _corrected(totals, gl.exp2(base - level))
            scores, base = weights.made_moderate(scores, level)
        out, exact_sums, rounded_sums = totals
        if config.sums_exact:
            exact_sums += weights.exact_sums_of(scores, base)
        operand = weights.as_weights(weights.codes_of(scores, base), out)

        pending_sums = weights.start_sums(operand, ones)
        goes_on = True if keeps_remainder(bank.dtype) else (step & (BLOCKS_PER_RUN - 1)) != 0
        pending = warpgroup_mma(operand, value_tile.permute([1, 0]), out, use_acc=goes_on, is_async=True)
        release(rings.k)
        rings = both_moved(rings, 1)
        await_full_if(rings.k, block.place > walk.start)
        out, sums = warpgroup_mma_wait(0, deps=[pending, pending_sums])
        rounded_sums, may_sink = weights.plus_sums(rounded_sums, sums), gl.to_tensor(False)
        if ((step + 1) & (BLOCKS_PER_RUN - 1) == 0) & (block.place > walk.start):
            out = deposit(bank, step < BLOCKS_PER_RUN, gl.exp2(banked_level - level), out)
            banked_level, may_sink = level, weights.may_be_peaked(rounded_sums)
        totals = Totals(out, exact_sums, rounded_sums)
    release(moved(rings.v, -1))
    release(queries)
    if block_count(walk) > BLOCKS_PER_RUN:
        out = with_balance(bank, gl.exp2(banked_level - level), totals.out)
        totals = Totals(out, totals.exact_sums, totals.rounded_sums)
    return level, totals


@gluon.jit
def _ready_queries(queries: Ring, rows: Rows, rule: Rule, config: gl.constexpr) -> tuple:
    """The queries in FP8, and the rows with every scale in their factor that all blocks share."""
    factor = rows.factor
    if not config.k_scale_by_block:
        factor = scaled_by(factor, rule.k_scale, rows.sequence, rows.kv_head, 0)
    if config.quantizes_queries:
        queries, scales = quantize_queries(queries, config)
        factor = per_row(scales, blank(config.keys, 8)) * factor
    else:
        await_full(queries)
    return queries, Rows(rows.sequence, rows.head, rows.kv_head, rows.span, rows.band, rows.first, factor)


@gluon.jit
def _fetch(rule: Rule, rows: Rows, block: Block, config: gl.constexpr) -> Fetched:
    factor = rows.factor
    if config.k_scale_by_block:
        factor = scaled_by(factor, rule.k_scale, rows.sequence, rows.kv_head, block.number * config.keys)
    return Fetched(block, factor, (), ())


@gluon.jit
def _corrected(totals: Totals, correction: gl.tensor) -> Totals:
    out, exact_sums, rounded_sums = totals
    return Totals(
        out * per_row(correction, out),
        exact_sums * per_row(correction, exact_sums),
        rounded_sums * per_row(correction, rounded_sums),
    )
