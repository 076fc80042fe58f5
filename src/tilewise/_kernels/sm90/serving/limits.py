"""Tries a range of limits for a piece's blocks, and takes the one under which the last processor should end first."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.shared.statistics import INFINITY
from tilewise._kernels.sm90.serving.loads import (
    COHORT,
    QUESTIONS,
    Batch,
    Load,
    parts_under,
    questions,
    reloaded,
    to_all_questions,
)

# Limits go from no limit, through twice a processor's share, down to a fifth of it.
_LIMITS_PER_HALVING, _NO_LIMIT = gl.constexpr(4.25), gl.constexpr(2.0**24)


@gluon.jit
def best_limit(batch: Batch, load: Load, tiling: gl.constexpr) -> tuple:
    """The most blocks that a piece should have, and the most that any then has."""
    works, lengths = gl.zeros_like(load.tiles).to(gl.float32), gl.zeros_like(load.tiles) + 1
    for first in range(batch.first, batch.stop, COHORT):
        load = reloaded(load, batch, first, tiling)
        works += load.tiles.to(gl.float32) * _mean_blocks(load)
        lengths = gl.maximum(lengths, gl.where(load.tiles > 0, load.longest, 1))
    limit, longest = gl.to_tensor(_NO_LIMIT), gl.max(lengths, 0).to(gl.float32)
    if not tiling.invariant:
        share = gl.sum(works, 0) * batch.room.kv_heads / batch.room.processors
        times = _estimated_times(_limit_for(questions(), share), longest, batch, load, tiling)
        # Positive floats are ordered as their bits are, and the last of those make way for the limit's number.
        best = gl.min(times.to(gl.int32, bitcast=True) & -QUESTIONS | questions(), 0) & (QUESTIONS - 1)
        limit = _limit_for(best, share)
    return limit, gl.minimum(longest, limit)


@gluon.jit
def _mean_blocks(load: Load) -> gl.tensor:
    return (load.longest + load.shortest).to(gl.float32) * 0.5


@gluon.jit
def _limit_for(number: gl.tensor, share: gl.tensor) -> gl.tensor:
    limit = gl.floor(share * gl.exp2((5 - number).to(gl.float32) * (1 / _LIMITS_PER_HALVING))) + 1.0
    return gl.where(number == 0, _NO_LIMIT, limit)


@gluon.jit
def _estimated_times(
    limits: gl.tensor, longest: gl.tensor, batch: Batch, load: Load, tiling: gl.constexpr
) -> gl.tensor:
    """In blocks: a processor's share, the dearest piece, or the rounds that the long pieces take, whichever is most."""
    room, work, long_from = batch.room, gl.zeros_like(limits), gl.minimum(limits, longest)[:, None] * 0.5
    dearest, slots, long_pieces, long_work = work, work, work, work
    for first in range(batch.first, batch.stop, COHORT):
        load = reloaded(load, batch, first, tiling)
        units = to_all_questions((load.tiles * room.kv_heads).to(gl.float32))
        most = to_all_questions(gl.where(load.tiles > 0, load.longest, 1).to(gl.float32))
        mean = to_all_questions(_mean_blocks(load))
        merging = to_all_questions(1.25 + load.rows.to(gl.float32) * (tiling.merge_cost / tiling.rows))
        parts = gl.minimum(parts_under(most, limits[:, None]), room.most_parts.to(gl.float32))
        count, each, overhead = units * parts, ptx.reciprocal(parts), gl.where(parts > 1.0, merging, 1.0)
        cost, long_count = mean * each + overhead, gl.where(mean * each > long_from, count, 0.0)
        work += gl.sum(count * cost, 1)
        dearest = gl.maximum(dearest, gl.max(most * each + overhead, 1))
        slots += gl.sum(gl.where(parts > 1.0, count, 0.0), 1)
        long_pieces += gl.sum(long_count, 1)
        long_work += gl.sum(long_count * cost, 1)
    rounds = parts_under(long_pieces, room.processors.to(gl.float32))
    times = gl.maximum(gl.maximum(work / room.processors, dearest), rounds * long_work / gl.maximum(long_pieces, 1.0))
    return gl.where(slots <= room.slots, times, INFINITY)
