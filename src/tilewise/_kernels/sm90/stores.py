"""Writes a warpgroup's accumulator straight to global memory, where TMA will not do."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import column_numbers, per_row, row_numbers
from tilewise._kernels.shared.views import View, across, address


@gluon.constexpr_function
def _wide_layout(columns: int, run: int) -> gl.DistributedLinearLayout:
    """The accumulator's rows, with a run of 4 or 8 adjacent columns in each lane instead of 2."""
    by_lane = (8, 4) if run == 4 else (8, 16)
    registers = [[0, 1 << power] for power in range(columns.bit_length() - 1) if 1 << power not in by_lane] + [[8, 0]]
    lanes = [[0, by_lane[0]], [0, by_lane[1]], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def in_runs_of_8(x: gl.tensor) -> gl.tensor:
    """In one step, Triton would go through shared memory, and there is none to spare. Two take shuffles alone."""
    x = ptx.pin_pairs(gl.convert_layout(x, _wide_layout(x.shape[1], 4)))
    return gl.convert_layout(x, _wide_layout(x.shape[1], 8))


@gluon.jit
def store_rows(
    view: View,
    outer: gl.tensor,
    head: gl.tensor,
    first: gl.tensor,
    wanted: gl.tensor,
    x: gl.tensor,
    DIM: gl.constexpr,
    START: gl.constexpr = 0,
    WIDE: gl.constexpr = True,
) -> None:
    """x holds the columns from START on, of rows that have DIM. WIDE spends instructions to store 16 bytes at once."""
    x = x.to(view.base.dtype.element_ty)
    if WIDE and view.column_stride is None:
        x = in_runs_of_8(x)
    columns = START + column_numbers(x)[None, :]
    pointers = address(view, outer, head, first + row_numbers(x))[:, None] + across(view, columns)
    wanted = per_row(wanted, x)
    if DIM < START + x.shape[1]:
        wanted = wanted & (columns < DIM)
    gl.store(pointers, x, wanted)
