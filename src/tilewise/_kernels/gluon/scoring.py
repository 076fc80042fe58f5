"""Scoring: how a block of products becomes scores, and how their gradient comes back. Every Gluon kernel asks here.

A block's rows are queries and its columns keys, or with `config.by_keys` the other way round.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import by_lane, column_numbers, lane_sums_of, row_numbers, split_columns
from tilewise._kernels.shared.band import Band, first_seen, last_seen
from tilewise._kernels.shared.dropout_draws import draw
from tilewise._kernels.shared.extents import Span
from tilewise._kernels.shared.integers import clamp
from tilewise._kernels.shared.masks import WORDS_PER_ROW, passes_masks, words_of
from tilewise._kernels.shared.rule import Rule, from_base_e, in_base_2, plus_bias, scaled_by
from tilewise._kernels.shared.statistics import INFINITY, LOG2_E
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import across, address
from tilewise._kernels.shared.walks import Block

# Below this, a fused multiply-subtract and a rounded product give weights that agree to 11 bits.
FUSED_LIMIT = gl.constexpr(2.0**13)


class Rows(NamedTuple):
    """The rows of one warpgroup, from `first` on, in one head."""

    sequence: Any
    head: Any
    kv_head: Any
    span: Span
    band: Band
    first: Any
    factor: Any


class Fetched(NamedTuple):
    """What a block's scores need from memory.

    `bits` is empty, or holds its mask, a word a row for each lane. `bias` is empty, or holds its staged tile.
    """

    block: Block
    factor: Any
    bits: Any
    bias: Any


class Scores(NamedTuple):
    """A score in base 2 is `tile` times `factor`. `slope` is its derivative by the scaled product, in base e."""

    tile: Any
    factor: Any
    slope: Any


@gluon.jit
def factor_of_queries(rule: Rule, sequence: gl.tensor, head: gl.tensor, first: gl.tensor) -> gl.tensor:
    return scaled_by(rule.factor, rule.q_scale, sequence, head, gl.maximum(first, 0))


@gluon.jit
def fetch(rule: Rule, rows: Rows, block: Block, bias: gl.tuple, like: gl.tensor, config: gl.constexpr) -> Fetched:
    """Called while the products are being made, which hides the wait. `like` has their shape and layout."""
    bits: gl.tuple = ()
    if rule.masks.bits is not None:
        like = lane_sums_of(like)
        words = words_of(rule.masks, block, config) + (rows.first & (config.tile_rows - 1)) * WORDS_PER_ROW
        words += row_numbers(like)[:, None] * WORDS_PER_ROW + column_numbers(like)[None, :]
        bits = (gl.load(words, block.masked, -1),)
    factor = scaled_by(rows.factor, rule.k_scale, rows.sequence, rows.kv_head, block.number * config.block_columns)
    return Fetched(block, factor, bits, bias)


@gluon.jit
def score_block(
    products: gl.tensor, fetched: Fetched, rule: Rule, rows: Rows, masked: gl.base_value, config: gl.constexpr
) -> Scores:
    """Applies every option that changes a score. Unless scores are moderate, the caller goes on to `finished`.

    Only a `masked` block may pass the sequence's end. That may be known when compiling.
    """
    tile, factor, slope = products, fetched.factor, 1.0
    first_column = fetched.block.number * config.block_columns
    if rule.cap is not None:
        tile, factor = ptx.tanh(tile * factor), rule.cap
        slope = gl.fma(-tile, tile, 1.0)
    if given(config.score_function):
        tile, slope = _by_function(tile * factor, rule, rows, first_column, masked, config)
        factor = LOG2_E
    if rule.slopes is not None:
        fixed, shift = split_columns(products, first_column)
        diagonal = -rows.span.diagonal if config.by_keys else rows.span.diagonal
        distance = ((rows.first + row_numbers(products) + diagonal)[:, None] - shift).to(gl.float32)
        penalty = gl.abs(distance - fixed.to(gl.float32)) * in_base_2(rule.slopes, rows.sequence, rows.head)
        tile, factor = tile * factor - penalty, 1.0
    if len(fetched.bias) > 0:
        tile, factor = plus_bias(tile, factor, fetched.bias[0].load(products.type.layout)), LOG2_E
    elif given(rule.bias):
        if masked:
            tile = plus_bias(tile, factor, _load_bias(products, rule, rows, first_column, config, MASKED=True))
        else:
            tile = plus_bias(tile, factor, _load_bias(products, rule, rows, first_column, config, MASKED=False))
        factor = LOG2_E
    return Scores(tile, factor, slope)


@gluon.jit
def finished(
    scores: Scores, fetched: Fetched, rule: Rule, rows: Rows, masked: gl.base_value, config: gl.constexpr
) -> gl.tensor:
    """The scores in base 2, and -inf where hidden."""
    if given(rule.bias) or given(config.score_function):
        tile = from_base_e(scores.tile)
    else:
        tile = scores.tile * scores.factor
    if masked:
        tile = hide_unseen(tile, fetched, rule, rows, config)
    return tile


@gluon.jit
def times_slope(weights: gl.tensor, slope: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """What turns a weight's gradient, less delta, into the scaled product's gradient."""
    # Where a pair is hidden, a user's function need not have a derivative.
    if not given(config.score_function) or len(slope.shape) == 0:
        sloped = weights * slope
    elif slope.shape[0] == 1 or slope.shape[1] == 1:
        # This slope does not depend on the score. Where it is not finite and a pair is seen, the weight is NaN.
        sloped = weights * gl.where(gl.abs(slope) < INFINITY, slope, 0.0)
    else:
        sloped = gl.where(weights == 0.0, 0.0, weights * slope)
    return sloped


@gluon.jit
def _by_function(
    scaled: gl.tensor, rule: Rule, rows: Rows, first_column: gl.tensor, masked: gl.base_value, config: gl.constexpr
) -> tuple:
    """Each branch has a call of its own, so that a whole block's loads lie at constant offsets."""
    if masked:
        queries, keys = _positions(scaled, rows, first_column, config, MASKED=True)
        changed, slope = config.score_function(scaled, rows.sequence, rows.head, queries, keys, rule.reads)
    else:
        queries, keys = _positions(scaled, rows, first_column, config, MASKED=False)
        changed, slope = config.score_function(scaled, rows.sequence, rows.head, queries, keys, rule.reads)
    return changed, slope


@gluon.jit
def _load_bias(
    like: gl.tensor, rule: Rule, rows: Rows, first_column: gl.tensor, config: gl.constexpr, MASKED: gl.constexpr
) -> gl.tensor:
    queries, keys = _positions(like, rows, first_column, config, MASKED)
    starts = address(rule.bias, rows.sequence, rows.head, queries if config.bias_by_row else 0)
    return gl.load(starts + across(rule.bias, keys))


@gluon.jit
def _positions(
    like: gl.tensor, rows: Rows, first_column: gl.tensor, config: gl.constexpr, MASKED: gl.constexpr
) -> tuple:
    """Of the queries and the keys. Past a sequence's ends they repeat, so that no tensor is read out of bounds."""
    row_count = rows.span.k_length if config.by_keys else rows.span.q_length
    by_row = clamp(rows.first + row_numbers(like), 0, row_count - 1)[:, None]
    by_column = first_column + column_numbers(like)[None, :]
    if MASKED:
        by_column = gl.minimum(by_column, rows.band.columns - 1)
    return (by_column, by_row) if config.by_keys else (by_row, by_column)


@gluon.jit
def hide_unseen(scores: gl.tensor, fetched: Fetched, rule: Rule, rows: Rows, config: gl.constexpr) -> gl.tensor:
    """A mask's bits cover the band too."""
    first_column = fetched.block.number * config.block_columns
    if rule.masks.bits is not None:
        scores = _hide_by_bits(scores, fetched.bits[0], config)
    else:
        # With one side to test, words gain half a percent and cost the hot loop two spills.
        if config.tests_words and config.windowed:
            scores = _hide_by_bits(scores, _bits_of_window(lane_sums_of(scores), rows, first_column), config)
        else:
            scores = _hide_outside_band(scores, rows, first_column, config)
        # The whole blocks of a list have passed the masks.
        if config.has_masks and (rule.masks.lists is None or fetched.block.masked):
            queries, keys = _positions(scores, rows, first_column, config, MASKED=True)
            seen = passes_masks(rule.masks, rows.sequence, rows.head, queries, keys, first_column, config)
            scores = gl.where(seen, scores, -INFINITY)
    return scores


@gluon.jit
def _hide_outside_band(scores: gl.tensor, rows: Rows, first_column: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """Without a left window, only one side needs a test."""
    band, row = rows.band, rows.first + row_numbers(scores)
    fixed, shift = split_columns(scores, first_column)
    if config.by_keys or config.windowed:
        lowest = first_seen(band, row)
        if config.by_keys:
            lowest = gl.where(row < rows.span.k_length, lowest, band.columns)
        scores = gl.where(fixed >= gl.maximum(lowest, 0)[:, None] - shift, scores, -INFINITY)
    if config.windowed or not config.by_keys:
        highest = gl.minimum(last_seen(band, row), band.columns - 1)
        scores = gl.where(fixed <= highest[:, None] - shift, scores, -INFINITY)
    return scores


@gluon.jit
def _bits_of_window(like: gl.tensor, rows: Rows, first_column: gl.tensor) -> gl.tensor:
    """The keys that each query sees, as a word for each lane. `like` has the words' shape and layout."""
    band, query = rows.band, rows.first + row_numbers(like)
    first_of_lane = first_column + 2 * column_numbers(like)[None, :]
    first, end = gl.maximum(first_seen(band, query), 0), gl.minimum(last_seen(band, query) + 1, band.columns)
    return _bits_below(end[:, None] - first_of_lane) & ~_bits_below(first[:, None] - first_of_lane)


@gluon.jit
def _bits_below(column: gl.tensor) -> gl.tensor:
    """Counted from its first, a lane's columns are 0, 1, 8, 9 and so on. Two shifts, since one by 32 is undefined."""
    column = clamp(column, 0, 128)
    even, odd = (column + 7) >> 3, (column + 6) >> 3
    return (1 << even << odd) - 1


@gluon.jit
def _hide_by_bits(scores: gl.tensor, words: gl.tensor, config: gl.constexpr) -> gl.tensor:
    """A lane's columns are its word's bits, in order."""
    words = gl.broadcast(words[:, None, :][:, :, :, None], by_lane(scores))[0].reshape(scores.shape)
    words = gl.convert_layout(words, scores.type.layout, assert_trivial=True)
    fixed, _ = split_columns(scores, 0)
    bits = 1 << (fixed >> 2 | fixed & 1)
    if config.tests_words:
        scores = ptx.hide_unless_set(scores, words, bits)
    else:
        scores = gl.where((words & bits) != 0, scores, -INFINITY)
    return scores


@gluon.jit
def where_kept(x: gl.tensor, like: gl.tensor, rule: Rule, rows: Rows, block: Block, config: gl.constexpr) -> gl.tensor:
    """x, and 0 where dropout drops a weight of this block."""
    if rule.dropout is not None:
        sequence, head, first_column = rows.sequence, rows.head, block.number * config.block_columns
        by_row = draw(rule.dropout, config.by_keys, sequence, head, rows.first, row_numbers(like)[:, None])
        columns = column_numbers(like)[None, :]
        if config.block_columns < 64:
            first_column, columns = first_column & -64, columns + (first_column & 63)
        by_column = draw(rule.dropout, not config.by_keys, sequence, head, first_column, columns)
        x = ptx.zero_below(x, by_row * by_column, rule.dropout.threshold)
    return x


@gluon.jit
def any_huge(rounded_lse: gl.tensor) -> gl.tensor:
    """Whether any of these rows is too large for a fused multiply-subtract. Absent rows hold +inf."""
    huge = (gl.abs(rounded_lse) >= FUSED_LIMIT) & (rounded_lse < INFINITY)
    return ptx.uniform(gl.max(huge.to(gl.int32), 0)) != 0
