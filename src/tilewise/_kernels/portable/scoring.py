"""Each score option, written once for the forward, decode and backward kernels.

Index tensors are two-dimensional and broadcast against each other, so the same code serves transposed scores.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.blocks import Blocks, Shape, band_of_keys, is_seen, narrowed
from tilewise._kernels.shared.rule import Rule, in_base_2
from tilewise._kernels.shared.sequences import Span
from tilewise._kernels.shared.statistics import INFINITY, LOG2_E, LOWEST
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import View, across, address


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
def _load_pairs(view: View, queries: Queries, keys: tl.tensor, BY_ROW: tl.constexpr, EDGE: tl.constexpr) -> tl.tensor:
    """A tile of the mask or the bias. If it is the same for every query, only one row is loaded."""
    rows = tl.minimum(queries.rows, queries.span.q_length - 1) if BY_ROW else 0
    pointers = address(view, queries.sequence, queries.head, rows) + across(view, keys)
    return tl.load(pointers, keys < queries.span.k_length, 0) if EDGE else tl.load(pointers)


@triton.jit
def scores_of(
    scaled: tl.tensor,
    rule: Rule,
    shape: Shape,
    queries: Queries,
    keys: tl.tensor,
    EDGE: tl.constexpr,
    config: tl.constexpr,
) -> tuple:
    """Scores in base 2, -inf where hidden, from q·k times the rule's factor. Also the softcap's slope."""
    span = queries.span
    scores, cap_slope = scaled, 1.0
    if rule.cap is not None:
        squashed = tanh(scaled)
        scores, cap_slope = squashed * rule.cap, tl.fma(-squashed, squashed, 1.0)
    if rule.slopes is not None:
        distance = tl.abs(queries.rows + (span.k_length - span.q_length) - keys).to(tl.float32)
        scores -= distance * in_base_2(rule.slopes, queries.sequence, queries.head)
    if given(rule.bias):
        bias = _load_pairs(rule.bias, queries, keys, config.bias_by_row, EDGE).to(tl.float32)
        # The lowest finite bias, a common stand-in for a mask, must not overflow to -inf in base 2.
        scores += tl.where((bias < LOWEST / 2) & (bias > -INFINITY), LOWEST, bias * LOG2_E)
    if given(rule.mask):
        scores = tl.where(_load_pairs(rule.mask, queries, keys, config.mask_by_row, EDGE), scores, -INFINITY)
    if EDGE:
        seen = is_seen(band_of_keys(shape, span.q_length, span.k_length), queries.rows, keys)
        scores = tl.where(seen, scores, -INFINITY)
    return scores, cap_slope


@triton.jit
def without_masked_ends(blocks: Blocks, rule: Rule, queries: Queries, config: tl.constexpr) -> Blocks:
    """Drops the key blocks at each end that the mask hides from all these queries: padding, as a rule."""
    if given(rule.mask):
        STEP: tl.constexpr = config.keys if config.mask_by_row or len(queries.head.shape) > 0 else 2048
        lane = tl.arange(0, STEP)[None, :]
        end = tl.minimum(blocks.stop * config.keys, queries.span.k_length)
        first, position = end, blocks.start * config.keys
        while position < first:
            keys = position + lane
            seen = _load_pairs(rule.mask, queries, keys, config.mask_by_row, True)
            first = tl.minimum(first, tl.min(tl.where(seen, keys, end)))
            position += STEP
        last, position = first - 1, (end + (STEP - 1)) // STEP * STEP
        while position > last + 1:
            position -= STEP
            keys = position + lane
            seen = _load_pairs(rule.mask, queries, keys, config.mask_by_row, True)
            last = tl.maximum(last, tl.max(tl.where(seen, keys, -1)))
        stop = tl.where(first < end, last // config.keys + 1, 0)
        blocks = narrowed(blocks, first // config.keys, stop)
    return blocks


@triton.jit
def hides_all(rule: Rule, queries: Queries, keys: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Whether a padding mask hides every one of these keys."""
    hidden = False
    if given(rule.mask) and not config.mask_by_row:
        hidden = tl.max(_load_pairs(rule.mask, queries, keys, False, True).to(tl.int32)) == 0
    return hidden
