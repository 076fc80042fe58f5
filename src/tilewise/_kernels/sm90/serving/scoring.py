"""Scoring for packed rows, each of which has a query and a head of its own."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import column_numbers, per_row, row_numbers, split_columns
from tilewise._kernels.shared.band import band_of_keys, first_seen, last_seen
from tilewise._kernels.shared.pieces import Piece, packed_rows
from tilewise._kernels.shared.rule import Rule, in_base_2, scaled_by
from tilewise._kernels.shared.statistics import INFINITY
from tilewise._kernels.shared.trees import along_paths
from tilewise._kernels.sm90.products import blank
from tilewise._kernels.sm90.serving.dealing import Step

_RUN = gl.constexpr(32)


class Sight(NamedTuple):
    """What each row sees: the keys from `lowest` to `highest`. No block in the `whole` range needs a mask.

    `alibi` is empty, or has the rows' positions and slopes. `tree` is empty, or has their rows of levels, and the span.
    """

    factors: Any
    lowest: Any
    highest: Any
    whole: Any
    alibi: Any
    tree: Any


@gluon.jit
def sight_of(piece: Piece, step: Step, rule: Rule, units: gl.tensor, like: gl.tensor, first_row: gl.tensor) -> Sight:
    """`units` is what the rows' queries have been divided by."""
    rows, span = packed_rows(piece, first_row + row_numbers(like), step.shape), piece.span
    band, positions = band_of_keys(step.shape, span), rows.query
    tree: gl.tuple = ()
    alibi: gl.tuple = ()
    if step.levels is not None:
        levels = step.levels + (piece.sequence.to(gl.int64) * step.shape.q_length + positions) * step.shape.q_length
        tree, positions = (levels, span), gl.load(levels + positions).to(gl.int32)
    if rule.slopes is not None:
        alibi = (positions + span.diagonal, in_base_2(rule.slopes, piece.sequence, rows.head))
    factor = scaled_by(rule.factor, rule.k_scale, piece.sequence, piece.kv_head, 0)
    # A masked block is scaled before its maximum is taken, which a negative factor needs.
    whole = ptx.uniform(piece.walk.whole_start), ptx.uniform(gl.where(factor < 0.0, 0, piece.walk.whole_stop))
    # A draft's ancestors lie in slots up to its own, which may be past its position.
    highest = gl.minimum(
        last_seen(band, positions) if step.levels is None else rows.query + span.diagonal, band.columns - 1
    )
    factors = gl.zeros_like(positions).to(gl.float32) + factor * units
    return Sight(factors, gl.maximum(first_seen(band, positions), 0), highest, whole, alibi, tree)


@gluon.jit
def _capped(products: gl.tensor, sight: Sight, rule: Rule) -> tuple:
    tile, factors = products, sight.factors
    if rule.cap is not None:
        tile, factors = ptx.tanh(tile * factors[:, None]), gl.zeros_like(factors) + rule.cap
    return tile, factors


@gluon.jit
def score_block(products: gl.tensor, block: gl.tensor, sight: Sight, rule: Rule, config: gl.constexpr) -> tuple:
    """A tile, and the rows' factors that make it scores in base 2. It has -inf where a key is hidden."""
    tile, factors = _capped(products, sight, rule)
    ones, masked = gl.zeros_like(factors) + 1.0, (block < sight.whole[0]) | (block >= sight.whole[1])
    first_key = block * config.keys
    fixed, shift = split_columns(tile, first_key)
    if len(sight.alibi) > 0:
        if len(sight.tree) > 0:
            keys = along_paths(sight.tree[0][:, None], first_key + column_numbers(tile)[None, :], sight.tree[1])
            distances = (sight.alibi[0][:, None] - keys).to(gl.float32)
        else:
            distances = (sight.alibi[0][:, None] - shift).to(gl.float32) - fixed.to(gl.float32)
        tile, factors = tile * factors[:, None] - gl.abs(distances) * sight.alibi[1][:, None], ones
    if masked:
        tile = gl.where(fixed <= sight.highest[:, None] - shift, tile * factors[:, None], -INFINITY)
        if config.windowed:
            tile = gl.where(fixed >= sight.lowest[:, None] - shift, tile, -INFINITY)
        if len(sight.tree) > 0:
            tile = _without_other_paths(tile, first_key, sight)
        factors = ones
    return tile, factors


@gluon.jit
def _without_other_paths(scores: gl.tensor, first_key: gl.tensor, sight: Sight) -> gl.tensor:
    """Looks up only the runs of keys that hold drafts. Each gives a row a word, with a bit for each hidden key."""
    run_like, span = blank(_RUN), sight.tree[1]
    in_run = column_numbers(run_like)[None, :]
    fixed, shift = split_columns(scores, 0)
    first = ptx.uniform(gl.maximum(span.diagonal - first_key, 0) & -_RUN)
    for start in range(first, ptx.uniform(gl.minimum(span.k_length - first_key, scores.shape[1])), _RUN):
        keys = along_paths(per_row(sight.tree[0], run_like), first_key + start + in_run, span)
        hidden = (keys < per_row(sight.lowest, run_like)) | (keys >= span.k_length)
        word = per_row(gl.sum(gl.where(hidden, 1 << in_run, 0), 1), scores) >> shift
        word = gl.where(fixed & -_RUN == start, word, 0)
        scores = gl.where(word & (1 << (fixed & (_RUN - 1))) != 0, -INFINITY, scores)
    return scores


@gluon.jit
def score_chosen(products: gl.tensor, present: gl.shared_memory_descriptor, sight: Sight, rule: Rule) -> tuple:
    """The same for chosen keys. The loader has applied the band, and says which are `present`."""
    tile, factors = _capped(products, sight, rule)
    absent = present.load(gl.BlockedLayout([2], [32], [4], [0])) == 0
    if ptx.any_in_warp(absent) | ptx.any_in_warp(factors < 0.0):
        seen = present.load(gl.SliceLayout(0, tile.type.layout)) != 0
        tile, factors = gl.where(seen[None, :], tile * factors[:, None], -INFINITY), gl.zeros_like(factors) + 1.0
    return tile, factors
