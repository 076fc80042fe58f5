"""Loads and stores of tiles whose head dim is padded to a power of two."""

import triton
import triton.language as tl

from tilewise._kernels.shared.views import View, across, address


@triton.jit
def load_rows(view: View, starts: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The rows that begin at `starts`, with zeros for the padding and for rows not `wanted`, which may be None."""
    columns = tl.arange(0, WIDTH)[None, :]
    pointers = starts[:, None] + across(view, columns)
    if wanted is None and DIM == WIDTH:
        rows = tl.load(pointers)
    elif wanted is None:
        rows = tl.load(pointers, columns < DIM, 0.0)
    else:
        rows = tl.load(pointers, wanted[:, None] & (columns < DIM), 0.0)
    return rows


@triton.jit
def store_rows(view: View, starts: tl.tensor, wanted: tl.tensor, rows: tl.tensor, DIM: tl.constexpr) -> None:
    columns = tl.arange(0, rows.shape[1])[None, :]
    pointers = starts[:, None] + across(view, columns)
    tl.store(pointers, rows.to(view.base.dtype.element_ty), wanted[:, None] & (columns < DIM))


@triton.jit
def run_of_rows(view: View, outer: tl.tensor, head: tl.tensor, first: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Where COUNT rows in a row start. The part that varies by lane is the same for every block of a loop."""
    return address(view, outer, head, first) + tl.arange(0, COUNT).to(tl.int64) * view.row_stride
