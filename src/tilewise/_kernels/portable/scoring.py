"""Scoring: how a block of products becomes scores, and how their gradient comes back. Every portable kernel asks here.

Index tensors are two-dimensional and broadcast against each other, so the same code serves transposed scores.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.band import band_of_keys, in_band
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.masks import WORDS_PER_ROW, passes_masks, words_of
from tilewise._kernels.shared.rule import Rule, from_base_e, in_base_2, plus_bias
from tilewise._kernels.shared.statistics import INFINITY, LOG2_E
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import View, across, address
from tilewise._kernels.shared.walks import Block, Walk, band_walk, narrowed, stored_walk


class Queries(NamedTuple):
    """Whose scores these are. `head` is a scalar, or is shaped like `rows`, the positions in the sequence."""

    sequence: Any
    span: Span
    head: Any
    rows: Any


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the exponential form cancels, and a large cap would magnify that, so a series takes over."""
    square = x * x
    series = tl.fma(square, 62 / 2835, -17 / 315)
    series = tl.fma(tl.fma(series, square, 2 / 15), square, -1 / 3)
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    far = (1.0 - decay) / (1.0 + decay)
    return tl.where(square < 0.09, tl.fma(series * square, x, x), tl.where(x < 0, -far, far))


@triton.jit
def _load_pairs(view: View, queries: Queries, keys: tl.tensor, BY_ROW: tl.constexpr, MASKED: tl.constexpr) -> tl.tensor:
    """A tile of the mask or the bias. If it is the same for every query, only one row is loaded."""
    rows = tl.minimum(queries.rows, queries.span.q_length - 1) if BY_ROW else 0
    pointers = address(view, queries.sequence, queries.head, rows) + across(view, keys)
    return tl.load(pointers, keys < queries.span.k_length, 0) if MASKED else tl.load(pointers)


@triton.jit
def positions_inside(queries: Queries, keys: tl.tensor, MASKED: tl.constexpr) -> tuple:
    """Past a sequence's end the positions repeat, so that a user's function reads nothing out of bounds."""
    span = queries.span
    return tl.minimum(queries.rows, span.q_length - 1), tl.minimum(keys, span.k_length - 1) if MASKED else keys


@triton.jit
def score_block(
    scaled: tl.tensor,
    rule: Rule,
    shape: Shape,
    queries: Queries,
    keys: tl.tensor,
    block: Block,
    config: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple:
    """Scores in base 2, -inf where hidden, from q·k times the rule's factor. Also their slope, for `times_slope`."""
    sequence, span, head = queries.sequence, queries.span, tl.cast(queries.head, tl.int32)
    real_rows, real_keys = positions_inside(queries, keys, MASKED)
    scores, slope = scaled, 1.0
    if rule.cap is not None:
        squashed = tanh(scaled)
        scores, slope = squashed * rule.cap, tl.fma(-squashed, squashed, 1.0)
    if given(config.score_function):
        scores, slope = config.score_function(scaled, sequence, head, real_rows, real_keys, rule.reads)
        scores = tl.where(queries.rows < span.q_length, from_base_e(scores), -INFINITY)
    if rule.slopes is not None:
        scores -= tl.abs(queries.rows + span.diagonal - keys).to(tl.float32) * in_base_2(rule.slopes, sequence, head)
    if given(rule.bias):
        scores = from_base_e(plus_bias(scores, 1.0, _load_pairs(rule.bias, queries, keys, config.bias_by_row, MASKED)))
    if given(rule.masks.dense):
        scores = tl.where(_load_pairs(rule.masks.dense, queries, keys, config.mask_by_row, MASKED), scores, -INFINITY)
    if MASKED and rule.masks.bits is not None:
        scores = tl.where(_bits_of(rule, block, config), scores, -INFINITY)
    elif MASKED:
        seen = in_band(band_of_keys(shape, span), queries.rows, keys)
        if rule.masks.lists is not None:
            first_column = block.number * config.block_columns
            seen &= passes_masks(rule.masks, sequence, head, real_rows, real_keys, first_column, config)
        scores = tl.where(seen, scores, -INFINITY)
    return scores, slope


@triton.jit
def _bits_of(rule: Rule, block: Block, config: tl.constexpr) -> tl.tensor:
    """Which pairs of a masked block are seen. Of each run of 8 columns, a word has two neighbours."""
    rows, word = tl.arange(0, config.tile_rows)[:, None], tl.arange(0, WORDS_PER_ROW)[None, :]
    words = tl.load(words_of(rule.masks, block, config) + rows * WORDS_PER_ROW + word)
    bit = 2 * tl.arange(0, config.block_columns // 8)[None, :, None, None] + tl.arange(0, 2)[None, None, None, :]
    return ((words[:, None, :, None] >> bit) & 1).reshape([config.tile_rows, config.block_columns]) != 0


@triton.jit
def times_slope(d_scores: tl.tensor, slope: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """The gradient of the scaled products."""
    d_products = d_scores * slope
    if given(config.score_function):
        # Where a pair is hidden, a user's function need not have a derivative.
        d_products = tl.where(d_scores == 0.0, 0.0, d_products)
    return d_products


@triton.jit
def walk_of_queries(queries: Queries, first_row: tl.tensor, rule: Rule, shape: Shape, config: tl.constexpr) -> Walk:
    """The key blocks of a tile of one head's queries."""
    if rule.masks.lists is None:
        last_row = tl.minimum(first_row + config.rows, queries.span.q_length) - 1
        walk = band_walk(band_of_keys(shape, queries.span), first_row, last_row, config.keys)
        walk = without_masked_ends(walk, rule, queries, config)
    else:
        walk = stored_walk(rule.masks.lists, queries.sequence, queries.head, first_row // config.rows)
    return walk


@triton.jit
def without_masked_ends(walk: Walk, rule: Rule, queries: Queries, config: tl.constexpr) -> Walk:
    """Drops the key blocks at each end that the mask hides from all these queries: padding, as a rule."""
    if given(rule.masks.dense):
        STEP: tl.constexpr = config.keys if config.mask_by_row or len(queries.head.shape) > 0 else 2048
        lane = tl.arange(0, STEP)[None, :]
        end = tl.minimum(walk.stop * config.keys, queries.span.k_length)
        first, position = end, walk.start * config.keys
        while position < first:
            keys = position + lane
            seen = _load_pairs(rule.masks.dense, queries, keys, config.mask_by_row, MASKED=True)
            first = tl.minimum(first, tl.min(tl.where(seen, keys, end)))
            position += STEP
        last, position = first - 1, (end + (STEP - 1)) // STEP * STEP
        while position > last + 1:
            position -= STEP
            keys = position + lane
            seen = _load_pairs(rule.masks.dense, queries, keys, config.mask_by_row, MASKED=True)
            last = tl.maximum(last, tl.max(tl.where(seen, keys, -1)))
        stop = tl.where(first < end, last // config.keys + 1, 0)
        walk = narrowed(walk, first // config.keys, stop)
    return walk


@triton.jit
def hides_all(rule: Rule, queries: Queries, keys: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Whether a padding mask hides every one of these keys."""
    hidden = False
    if given(rule.masks.dense) and not config.mask_by_row:
        hidden = tl.max(_load_pairs(rule.masks.dense, queries, keys, BY_ROW=False, MASKED=True).to(tl.int32)) == 0
    return hidden
