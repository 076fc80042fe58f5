"""Indices into a tile of scores that lies in registers. Of each 8 columns of a row, four lanes hold 2 each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def row_numbers(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, like.shape[0], gl.SliceLayout(1, like.type.layout))


@gluon.jit
def column_numbers(like: gl.tensor) -> gl.tensor:
    return gl.arange(0, like.shape[1], gl.SliceLayout(0, like.type.layout))


@gluon.jit
def per_row(values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def by_lane(x: gl.tensor) -> gl.tensor:
    """With the axes row, run of 8 columns, lane, and column within the lane's pair."""
    return x.reshape([x.shape[0], x.shape[1] // 8, 4, 2])


@gluon.jit
def lane_sums_of(x: gl.tensor) -> gl.tensor:
    """Each lane's share of each row's sum, which takes no shuffle."""
    return gl.sum(gl.sum(by_lane(x), 3), 1)


@gluon.jit
def lane_maxima_of(x: gl.tensor) -> gl.tensor:
    return gl.max(gl.max(by_lane(x), 3), 1)


@gluon.constexpr_function
def _column_bits_of_a_lane(layout: object) -> int:
    """With `mma.sync`, warps that lie side by side take turns at runs of 8 columns."""
    side_by_side = layout.warps_per_cta[1] if getattr(layout, "version", None) == [2, 0] else 1  # type: ignore[attr-defined]
    return 6 | (side_by_side - 1) * 8


@gluon.jit
def halves_of(x: gl.tensor) -> tuple:
    """The left and the right columns."""
    return gl.split(x.reshape([x.shape[0], 2, x.shape[1] // 2]).permute([0, 2, 1]))


@gluon.jit
def runs_of(x: gl.tensor) -> tuple:
    """Each 8 columns."""
    if x.shape[1] > 8:
        left, right = halves_of(x)
        runs = runs_of(left) + runs_of(right)
    else:
        runs = (x,)
    return runs


@gluon.jit
def leading_bits(x: gl.tensor) -> gl.tensor:
    """Those of a float32 that a bfloat16 holds."""
    return (x.to(gl.int32, bitcast=True) & -65536).to(gl.float32, bitcast=True)


@gluon.jit
def split_columns(like: gl.tensor, first_column: gl.tensor) -> tuple:
    """The columns' positions as a sum: a part that is known when compiling, and one that is the same within a lane.

    Moved to the row's side of a comparison, the second leaves the compiler constants to compare with, where it would
    otherwise keep a register for each column.
    """
    columns = column_numbers(like)[None, :]
    OF_LANE: gl.constexpr = _column_bits_of_a_lane(like.type.layout)
    return columns & (-1 - OF_LANE), first_column + (columns & OF_LANE)
