"""Writes tokens to a cache by slot, and quantises them if it holds FP8. A slot that does not exist is passed over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewise._kernels import WriteSlots
from tilewise._kernels.shared import token_scales
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import padded
from tilewise._kernels.shared.launch import Launch, Order
from tilewise._kernels.shared.rows import load_rows, store_rows
from tilewise._kernels.shared.versions import given
from tilewise._kernels.shared.views import Stride, View, address, optional_view, plain_strides_of, strides_of
from tilewise._problem import Write

_ELEMENTS_AT_ONCE = 2048
_LEAST_SCALE = tl.constexpr(token_scales.LEAST_SCALE)


class Move(NamedTuple):
    """`scale` may be None."""

    tokens: View
    cache: View
    scale: Any


class Slots(NamedTuple):
    numbers: Any
    stride: Any
    page_size: Any
    total: Any


@dataclass(frozen=True)
class Columns:
    dim: int
    width: int
    heads_at_once: int
    scales_each_token: bool


def plan_write(writes: Sequence[Write], slots: Tensor) -> WriteSlots:
    pages, heads, page_size, _ = writes[0].cache.shape
    overlapped = required_gpu(slots.device).capability >= 90
    launch, count = Launch(write_kernel, slots.device, launch_pdl=overlapped), len(slots)
    extent = Stride(slots.stride(0)), Stride(page_size), Stride(pages * page_size)
    strides = [
        (strides_of(tokens[:, :, None]), strides_of(cache), () if scale is None else _strides_of_scale(scale))
        for tokens, cache, scale in writes
    ]
    columns, order = (_columns(writes[0]), _columns(writes[-1])), Order(overlapped)

    def run(writes: Sequence[Write], slots: Tensor) -> None:
        keys, *values = (Move._make(map(optional_view, *pair)) for pair in zip(writes, strides, strict=True))
        places = Slots(slots, *extent)
        launch(count * len(writes), keys, values[0] if values else None, places, heads, *columns, order)

    return run if count and heads and pages * page_size else lambda writes, slots: None


def _strides_of_scale(scale: Tensor) -> tuple[Any, ...]:
    return plain_strides_of(scale if scale.ndim == 3 else scale[None])


def _columns(write: Write) -> Columns:
    dim = write.cache.shape[3]
    heads_at_once = min(_ELEMENTS_AT_ONCE // padded(dim), 8)
    return Columns(dim, padded(dim), heads_at_once, write.scale is not None and write.scale.ndim == 3)


@triton.jit
def write_kernel(
    keys: Move,
    values: Move,
    slots: Slots,
    heads: tl.tensor,
    of_keys: tl.constexpr,
    of_values: tl.constexpr,
    order: tl.constexpr,
) -> None:
    """A program for each token's keys, and one for its values. So a small step waits for memory only once."""
    if order.overlaps:
        gdc_wait()
        gdc_launch_dependents()
    program = tl.program_id(0)
    if given(values):
        if program % 2 == 0:
            _write(keys, program // 2, slots, heads, of_keys)
        else:
            _write(values, program // 2, slots, heads, of_values)
    else:
        _write(keys, program, slots, heads, of_keys)


@triton.jit
def _write(move: Move, token: tl.tensor, slots: Slots, count: tl.tensor, columns: tl.constexpr) -> None:
    slot = tl.load(slots.numbers + tl.full([columns.heads_at_once], token, tl.int32) * slots.stride).to(tl.int64)
    for first in range(0, count, columns.heads_at_once):
        heads = first + tl.arange(0, columns.heads_at_once)
        real = heads < count
        rows = load_rows(move.tokens, address(move.tokens, token, heads, 0), real, columns.dim, columns.width)
        page, offset = slot // slots.page_size, slot % slots.page_size
        real &= (slot >= 0) & (slot < slots.total)
        if move.cache.base.dtype.element_ty.is_fp8():
            LIMIT: tl.constexpr = 448.0 if move.cache.base.dtype.element_ty.is_fp8e4nv() else 57344.0
            rows = rows.to(tl.float32)
            if columns.scales_each_token:
                scales = tl.maximum(tl.max(tl.abs(rows), 1) * (1 / LIMIT), _LEAST_SCALE)
                tl.store(address(move.scale, page, heads, offset), scales, real)
                rows = tl.div_rn(rows, scales[:, None])
            elif move.scale is not None:
                rows = tl.div_rn(rows, tl.load(address(move.scale, 0, heads, 0), real, 1.0)[:, None])
            rows = tl.clamp(rows, -LIMIT, LIMIT, propagate_nan=tl.PropagateNan.ALL)
        store_rows(move.cache, address(move.cache, page, heads, offset), real, rows, columns.dim)
