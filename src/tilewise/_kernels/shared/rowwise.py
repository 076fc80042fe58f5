"""Small kernels that pass over a tensor once, around the attention kernels of both GPU backends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise._kernels.shared.buffers import allocator, outline_of, plan_buffer
from tilewise._kernels.shared.integers import padded
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import load_rows, run_of_rows, store_rows
from tilewise._kernels.shared.rule import scaled_by
from tilewise._kernels.shared.views import View, optional_view, plain_strides_of, strides_of
from tilewise._problem import Saved, scale_grid

SHUFFLED_RUN = tl.constexpr(8)


class Extent(NamedTuple):
    heads: Any
    length: Any


@dataclass(frozen=True)
class RowTile:
    rows: int
    dim: int
    width: int


@dataclass(frozen=True)
class Cast:
    dim: int
    shuffled: bool


def row_tiles(x: Tensor, rows: int | None = None) -> tuple[int, Extent, RowTile]:
    """How many tiles cover x, and what `rows_of_tile` needs to place them."""
    width = padded(x.shape[3])
    tile = RowTile(rows or min(4096 // width, 128), x.shape[3], width)
    return x.shape[0] * x.shape[1] * triton.cdiv(x.shape[2], tile.rows), Extent(*x.shape[1:3]), tile


@triton.jit
def rows_of_tile(index: tl.tensor, extent: Extent, ROWS: tl.constexpr) -> tuple:
    """The outer index, the head and the first row of a tile, and which of its rows exist."""
    tiles = tl.cdiv(extent.length, ROWS)
    flat_head, first = index // tiles, index % tiles * ROWS
    return flat_head // extent.heads, flat_head % extent.heads, first, first + tl.arange(0, ROWS) < extent.length


@triton.jit
def last_tile_first(extent: Extent, ROWS: tl.constexpr) -> tuple:
    """The attention kernels go from the first head to the last, so going the other way meets them in L2."""
    return rows_of_tile(tl.num_programs(0) - 1 - tl.program_id(0), extent, ROWS)


@triton.jit
def shuffle_columns(x: tl.tensor) -> tl.tensor:
    """Of each 8 columns, the even ones first: the order in which stmatrix stores a float32 accumulator."""
    return x.reshape([x.shape[0], x.shape[1] // SHUFFLED_RUN, 4, 2]).permute([0, 1, 3, 2]).reshape(x.shape)


@triton.jit
def unshuffle_columns(x: tl.tensor) -> tl.tensor:
    return x.reshape([x.shape[0], x.shape[1] // SHUFFLED_RUN, 2, 4]).permute([0, 1, 3, 2]).reshape(x.shape)


def plan_deltas(saved: Saved, cleared: Tensor | None = None) -> Callable[[Saved, Tensor | None], Tensor]:
    """Each row's dO·O, less the gradient of its log-sum-exp. On the way it can zero a tensor with the same tiles."""
    programs, extent, tile = row_tiles(saved.out)
    launch, out_strides, d_out_strides = (
        Launch(delta_kernel, saved.out.device),
        *map(strides_of, (saved.out, saved.d_out)),
    )
    cleared_strides, cleared_tile = ((), None) if cleared is None else (strides_of(cleared), row_tiles(cleared)[2])
    cleared_length = None if cleared is None else cleared.shape[2]
    new_deltas = plan_buffer(saved.out.shape[:3], torch.float32, saved.out.device)

    def run(saved: Saved, cleared: Tensor | None) -> Tensor:
        deltas = new_deltas()
        views = (
            View(saved.out, *out_strides),
            View(saved.d_out, *d_out_strides),
            optional_view(cleared, cleared_strides),
        )
        launch(programs, *views, deltas, extent, cleared_length, tile, cleared_tile)
        return deltas if saved.d_lse is None else deltas.sub_(saved.d_lse)

    return run


@triton.jit
def delta_kernel(
    out: View,
    d_out: View,
    cleared: View,
    deltas: tl.tensor,
    extent: Extent,
    cleared_length: tl.tensor,
    tile: tl.constexpr,
    cleared_tile: tl.constexpr,
) -> None:
    outer, head, first, real = last_tile_first(extent, tile.rows)
    out_tile = load_rows(out, run_of_rows(out, outer, head, first, tile.rows), real, tile.dim, tile.width)
    d_out_tile = load_rows(d_out, run_of_rows(d_out, outer, head, first, tile.rows), real, tile.dim, tile.width)
    if cleared_tile is not None:
        zeros = tl.zeros([tile.rows, cleared_tile.width], tl.float32)
        inside = first + tl.arange(0, tile.rows) < cleared_length
        store_rows(cleared, run_of_rows(cleared, outer, head, first, tile.rows), inside, zeros, cleared_tile.dim)
    index = (outer.to(tl.int64) * extent.heads + head) * extent.length + first + tl.arange(0, tile.rows)
    tl.store(deltas + index, tl.sum(out_tile.to(tl.float32) * d_out_tile.to(tl.float32), 1), real)


def plan_cast(
    source: Tensor, target: Tensor, device: torch.device, scale: Tensor | None = None, shuffled: bool = False
) -> Callable[[Tensor, Tensor, float, Tensor | None], Tensor]:
    """Fills a target with a source times a number, and times its FP8 scales if it has any.

    A `shuffled` source has been through `shuffle_columns`, and is padded to whole runs.
    """
    programs, extent, tile = row_tiles(source)
    launch, source_strides, target_strides = Launch(cast_kernel, device), strides_of(source), strides_of(target)
    scale_strides = () if scale is None else plain_strides_of(scale_grid(scale, *source.shape[:3]))
    cast = Cast(target.shape[3], shuffled)

    def run(source: Tensor, target: Tensor, factor: float, scale: Tensor | None) -> Tensor:
        views = View(source, *source_strides), View(target, *target_strides), optional_view(scale, scale_strides)
        launch(programs, *views, factor, extent, tile, cast)
        return target

    return run


@triton.jit
def cast_kernel(
    source: View, target: View, scales: View, factor: tl.tensor, extent: Extent, tile: tl.constexpr, cast: tl.constexpr
) -> None:
    outer, head, first, real = last_tile_first(extent, tile.rows)
    values = load_rows(source, run_of_rows(source, outer, head, first, tile.rows), real, tile.dim, tile.width)
    values = (values.to(tl.float32) * scaled_by(factor, scales, outer, head, first)).to(target.base.dtype.element_ty)
    if cast.shuffled:
        values = unshuffle_columns(values)
    store_rows(target, run_of_rows(target, outer, head, first, tile.rows), real, values, cast.dim)


def plan_widening(v: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Callable[[Tensor, Tensor | None], Tensor]:
    """FP8 values in 16 bits, with their scales applied."""
    cast, allocate = plan_cast(v, outline_of(v, dtype=dtype), v.device, scale), allocator(v, dtype=dtype)
    return lambda v, scale: cast(v, allocate(), 1.0, scale)
