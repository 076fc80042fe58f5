"""The key source: how a block of keys or values reaches a program, from a contiguous tensor or from pages."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.extents import Span
from tilewise._kernels.shared.integers import clamp
from tilewise._kernels.shared.rows import load_rows, run_of_rows
from tilewise._kernels.shared.sequences import Pages, page_entry
from tilewise._kernels.shared.views import View, address

_UNZIP = (
    "{.reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;"
    "cvt.rn.f16x2.FORMATx2 $0, even; cvt.rn.f16x2.FORMATx2 $1, odd;}"
)
_UNZIP_E4M3, _UNZIP_E5M2 = (tl.constexpr(_UNZIP.replace("FORMAT", name)) for name in ("e4m3", "e5m2"))


class KeySource(NamedTuple):
    k: View
    v: View
    pages: Pages | None


@triton.jit
def load_keys(
    view: View,
    pages: Pages,
    span: Span,
    kv_head: tl.tensor,
    first_key: tl.tensor,
    MASKED: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """A block of keys or values. Only a MASKED block can pass the sequence's end, where a cache may hold NaN."""
    wanted = first_key + tl.arange(0, config.keys) < span.k_length if MASKED else None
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
    MASKED: tl.constexpr,
    config: tl.constexpr,
) -> tuple:
    """A block of FP8 values in float16: its even columns, and its odd ones.

    Values are transposed on their way to the tensor cores. The hardware does that for 16-bit elements, and leaves bytes
    to be loaded one by one.
    """
    wanted = first_key + tl.arange(0, config.keys) < span.k_length if MASKED else None
    starts = key_rows(view, pages, span, kv_head, first_key, config).to(tl.pointer_type(tl.float16))
    pairs = load_rows(view, starts, wanted, config.v_dim // 2, config.v_width // 2)
    code: tl.constexpr = _UNZIP_E4M3 if view.base.dtype.element_ty.is_fp8e4nv() else _UNZIP_E5M2
    return tl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
