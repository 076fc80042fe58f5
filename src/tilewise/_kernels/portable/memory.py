"""Loads and stores of tiles whose head dim is padded to a power of two."""

import triton
import triton.language as tl

from tilewise._kernels.shared.blocks import clamp
from tilewise._kernels.shared.sequences import Pages, Span, page_entry
from tilewise._kernels.shared.views import View, across, address

_UNZIP = (
    "{.reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;"
    "cvt.rn.f16x2.FORMATx2 $0, even; cvt.rn.f16x2.FORMATx2 $1, odd;}"
)
_UNZIP_E4M3, _UNZIP_E5M2 = (tl.constexpr(_UNZIP.replace("FORMAT", name)) for name in ("e4m3", "e5m2"))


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
    wanted = first_key + tl.arange(0, config.keys) < span.k_length if EDGE else None
    return load_rows(view, key_rows(view, pages, span, kv_head, first_key, config), wanted, DIM, WIDTH)


@triton.jit
def key_rows(
    view: View, pages: Pages, span: Span, kv_head: tl.tensor, first_key: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Where each row of a block of keys or values starts."""
    if pages is None:
        starts = run_of_rows(view, span.kv_row, kv_head, span.k_start + first_key, config.keys)
    else:
        lane = tl.arange(0, config.keys)
        slots = (span.k_start + first_key + lane).to(tl.uint32)
        entry = page_entry(pages, span.kv_row, slots, first_key + lane < span.k_length, config.page_size)
        if config.keys % config.page_size == 0:
            # The same for every block, so the compiler takes it out of the loop.
            slots = (span.k_start + lane).to(tl.uint32)
        page = clamp(entry, 0, pages.total - 1).to(tl.uint32)
        starts = address(view, 0, kv_head, slots % config.page_size) + page.to(tl.int64) * view.outer_stride
    return starts


@triton.jit
def load_fp8_pairs(
    view: View,
    pages: Pages,
    span: Span,
    kv_head: tl.tensor,
    first_key: tl.tensor,
    EDGE: tl.constexpr,
    config: tl.constexpr,
) -> tuple:
    """A block of FP8 values in float16: its even columns, and its odd ones.

    Values are transposed on their way to the tensor cores. The hardware does that for 16-bit elements, and leaves bytes
    to be loaded one by one.
    """
    wanted = first_key + tl.arange(0, config.keys) < span.k_length if EDGE else None
    starts = key_rows(view, pages, span, kv_head, first_key, config).to(tl.pointer_type(tl.float16))
    pairs = load_rows(view, starts, wanted, config.v_dim // 2, config.v_width // 2)
    code: tl.constexpr = _UNZIP_E4M3 if view.base.dtype.element_ty.is_fp8e4nv() else _UNZIP_E5M2
    return tl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
