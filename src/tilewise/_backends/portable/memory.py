"""Loads and stores of tiles whose head dim is padded to a power of two."""

import triton
import triton.language as tl

from tilewise._backends.common.blocks import clamp
from tilewise._backends.common.sequences import Pages, Span, page_entry
from tilewise._backends.common.views import View, across, address


def padded(dim: int, least: int = 16) -> int:
    return max(triton.next_power_of_2(dim), least)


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


@triton.jit
def load_keys(
    view: View,
    pages: Pages,
    span: Span,
    kv_head: tl.tensor,
    first_key: tl.tensor,
    EDGE: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """A block of keys or values. Only an EDGE block can pass the sequence's end, where a cache may hold NaN."""
    keys = first_key + tl.arange(0, config.keys)
    if pages is None:
        starts = run_of_rows(view, span.kv_row, kv_head, span.k_start + first_key, config.keys)
    else:
        slots = span.k_start + keys
        page = clamp(page_entry(pages, span.kv_row, slots, keys < span.k_length, config.page_size), 0, pages.total - 1)
        starts = address(view, page, kv_head, slots % config.page_size)
    return load_rows(view, starts, keys < span.k_length if EDGE else None, DIM, WIDTH)
