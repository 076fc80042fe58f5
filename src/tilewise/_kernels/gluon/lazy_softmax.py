"""A step of online softmax that is right for any scores, and so needs no second pass.

Each lane takes the maximum of its own scores, without a shuffle. A row's maximum moves up only when one lies more than
a tolerance above it, so the output is seldom rescaled. Credit for that goes to FlashAttention-4. No row's bits depend
on another's.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import lane_maxima_of, lane_sums_of, per_row
from tilewise._kernels.gluon.scoring import FUSED_LIMIT
from tilewise._kernels.gluon.softmax import Softmax
from tilewise._kernels.shared.statistics import INFINITY


@gluon.jit
def lazy_step(
    tile: gl.tensor, factors: gl.tensor, row_max: gl.tensor, lane_sums: gl.tensor, TOLERANCE: gl.constexpr
) -> tuple:
    """The new state, the factor that the output so far still needs, and whether this warp may have one that is not 1.

    Scores in base 2 are `tile` times the rows' `factors`, which are not negative.
    """
    tile, factors, row_max, lane_sums, correction, rose = raise_lazily(tile, factors, row_max, lane_sums, TOLERANCE)
    weights = gl.exp2(gl.fma(tile, factors[:, None], -row_max[:, None]))
    return Softmax(weights, row_max, lane_sums + lane_sums_of(weights)), correction, rose


@gluon.jit
def raise_lazily(
    tile: gl.tensor,
    factors: gl.tensor,
    row_max: gl.tensor,
    lane_sums: gl.tensor,
    TOLERANCE: gl.constexpr,
    ROWS_IN_A_LANE: gl.constexpr = 2,
) -> tuple:
    """The step up to its weights, which a fused multiply-subtract may make from the tile and factors returned."""
    highest = lane_maxima_of(tile) * per_row(factors, lane_sums)
    tolerated = gl.where(gl.abs(row_max) < FUSED_LIMIT, row_max + TOLERANCE, -INFINITY)
    correction = gl.zeros_like(row_max) + 1.0
    rose = ptx.any_in_warp(highest > per_row(tolerated, highest), ROWS_IN_A_LANE)
    if rose:
        block_max = gl.convert_layout(gl.max(highest, 1), row_max.type.layout, assert_trivial=True)
        new_max = gl.where(block_max - row_max > TOLERANCE, block_max, row_max)
        row_max, correction = new_max, gl.exp2(row_max - new_max)
        lane_sums *= per_row(correction, lane_sums)
        # Huge scores must be rounded as their maximum was.
        huge = gl.abs(row_max) >= FUSED_LIMIT
        tile, factors = tile * gl.where(huge, factors, 1.0)[:, None], gl.where(huge, 1.0, factors)
    return tile, factors, row_max, lane_sums, correction, rose
