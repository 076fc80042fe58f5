"""The key source: how a block of keys or values reaches a program: a run or chosen by index, contiguous or from pages.

A block's `place` is its first key, or for chosen keys, the position of each.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._kernels.shared.band import band_of_keys, in_band
from tilewise._kernels.shared.extents import Shape, Span
from tilewise._kernels.shared.integers import clamp
from tilewise._kernels.shared.rows import load_rows, run_of_rows
from tilewise._kernels.shared.sequences import Pages, page_entry
from tilewise._kernels.shared.sources import KeySource
from tilewise._kernels.shared.views import View, across, address

_UNZIP = (
    "{.reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;"
    "cvt.rn.f16x2.FORMATx2 $0, even; cvt.rn.f16x2.FORMATx2 $1, odd;}"
)
_UNZIP_E4M3, _UNZIP_E5M2 = (tl.constexpr(_UNZIP.replace("FORMAT", name)) for name in ("e4m3", "e5m2"))


class Chosen(NamedTuple):
    """The `count` indices of the query in `row`."""

    first: Any
    stride: Any
    count: Any
    row: Any


@triton.jit
def chosen_keys(chosen: Chosen, first: tl.tensor, span: Span, shape: Shape, config: tl.constexpr) -> tl.tensor:
    """A block of positions. An entry that is empty, or that the band hides, is put past the sequence's end."""
    entries = first + tl.arange(0, config.keys)
    keys = tl.maximum(tl.load(chosen.first + entries * chosen.stride, entries < chosen.count, -1), -1) - span.skipped
    return tl.where((keys >= 0) & in_band(band_of_keys(shape, span), chosen.row, keys), keys, span.k_length)


@triton.jit
def keys_at(place: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return place if len(place.shape) > 0 else place + tl.arange(0, config.keys)


@triton.jit
def load_keys(
    view: View,
    pages: Pages,
    span: Span,
    kv_head: tl.tensor,
    place: tl.tensor,
    MASKED: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    config: tl.constexpr,
    FIRST_COLUMN: tl.constexpr = 0,
) -> tl.tensor:
    """A block of keys or values. Only a MASKED block can pass the sequence's end, where a cache may hold NaN."""
    wanted = keys_at(place, config) < span.k_length if MASKED else None
    starts = key_rows(view, pages, span, kv_head, place, config)
    return load_rows(view, starts + across(view, FIRST_COLUMN) if FIRST_COLUMN else starts, wanted, DIM, WIDTH)


@triton.jit
def load_token_scales(
    scales: View, pages: Pages, span: Span, kv_head: tl.tensor, place: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    return tl.load(key_rows(scales, pages, span, kv_head, place, config), keys_at(place, config) < span.k_length, 0.0)


@triton.jit
def load_values(
    source: KeySource,
    span: Span,
    kv_head: tl.tensor,
    place: tl.tensor,
    MASKED: tl.constexpr,
    WIDE: tl.constexpr,
    config: tl.constexpr,
) -> tl.tensor:
    """Scales for groups of columns cannot wait for the product, so such values come scaled, and rounded to WIDE."""
    values = load_keys(source.v, source.pages, span, kv_head, place, MASKED, config.v_dim, config.v_width, config)
    if config.v_groups:
        GROUPS: tl.constexpr = config.v_groups
        scales = load_keys(source.v_scales, source.pages, span, kv_head, place, MASKED, GROUPS, GROUPS, config)
        in_groups = values.to(tl.float32).reshape([config.keys, GROUPS, config.v_width // GROUPS])
        values = (in_groups * scales[:, :, None]).reshape([config.keys, config.v_width]).to(WIDE)
    return values


@triton.jit
def key_rows(
    view: View, pages: Pages, span: Span, kv_head: tl.tensor, place: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    """Where each row of a block of keys or values starts."""
    if pages is None and len(place.shape) > 0:
        starts = address(view, span.kv_row, kv_head, span.k_start + place)
    elif pages is None:
        starts = run_of_rows(view, span.kv_row, kv_head, span.k_start + place, config.keys)
    else:
        slots = keys_at(span.k_start + place, config).to(tl.uint32)
        entry = page_entry(pages, span.kv_row, slots, keys_at(place, config) < span.k_length, config.page_size)
        if config.keys % config.page_size == 0 and len(place.shape) == 0:
            # The same for every block, so the compiler takes it out of the loop.
            slots = keys_at(span.k_start, config).to(tl.uint32)
        page = clamp(entry, 0, pages.total - 1).to(tl.uint32)
        starts = address(view, 0, kv_head, slots % config.page_size) + page.to(tl.int64) * view.outer_stride
    return starts


@triton.jit
def load_fp8_pairs(
    view: View,
    pages: Pages,
    span: Span,
    kv_head: tl.tensor,
    place: tl.tensor,
    MASKED: tl.constexpr,
    config: tl.constexpr,
) -> tuple:
    """A block of FP8 values in float16: its even columns, and its odd ones.

    Values are transposed on their way to the tensor cores. The hardware does that for 16-bit elements, and leaves bytes
    to be loaded one by one.
    """
    wanted = keys_at(place, config) < span.k_length if MASKED else None
    starts = key_rows(view, pages, span, kv_head, place, config).to(tl.pointer_type(tl.float16))
    pairs = load_rows(view, starts, wanted, config.v_dim // 2, config.v_width // 2)
    code: tl.constexpr = _UNZIP_E4M3 if view.base.dtype.element_ty.is_fp8e4nv() else _UNZIP_E5M2
    return tl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
