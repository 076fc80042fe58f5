"""Writes a warpgroup's accumulator straight to global memory, where TMA will not do."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._backends.common.views import View, across, address
from tilewise._backends.hopper.scoring import column_numbers, per_row, row_numbers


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
) -> None:
    """x holds the columns from START on, of rows that have DIM."""
    columns = START + column_numbers(x)[None, :]
    pointers = address(view, outer, head, first + row_numbers(x))[:, None] + across(view, columns)
    wanted = per_row(wanted, x)
    if DIM < START + x.shape[1]:
        wanted = wanted & (columns < DIM)
    gl.store(pointers, x.to(view.base.dtype.element_ty), wanted)
