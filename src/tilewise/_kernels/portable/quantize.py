"""Rotates, measures and quantises a tensor to FP8: in one pass for scales by block, and in two for scales by head."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise._kernels import Quantize
from tilewise._kernels.shared import rotation
from tilewise._kernels.shared.buffers import outline_of, quantized_buffers
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import padded
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import load_rows, run_of_rows, store_rows
from tilewise._kernels.shared.rowwise import Extent, row_tiles, rows_of_tile
from tilewise._kernels.shared.views import View, across, strides_of
from tilewise._problem import SCALE_BLOCK

_SIGN_MULTIPLIER = tl.constexpr(rotation.SIGN_MULTIPLIER)
# A program makes the rotation's matrix once, for all its tiles.
_PROGRAMS_PER_PROCESSOR = 2
_LEAST_SCALE = tl.constexpr(torch.finfo(torch.float32).tiny)


@dataclass(frozen=True)
class Config:
    """A row is handled in `pieces` of `width` elements. `mixed` is the rotation's width, or 0."""

    rows: int
    dim: int
    width: int
    pieces: int
    mixed: int
    limit: float
    measures: bool
    writes: bool


def plan_quantize(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> Quantize:
    tiles, extent, _ = row_tiles(x, SCALE_BLOCK)
    programs = min(tiles, required_gpu(x.device).processors * _PROGRAMS_PER_PROCESSOR) if rotate else tiles
    dim, mixed = x.shape[3], rotation.rotation_width(x.shape[3]) if rotate else 0
    width = min(padded(dim), rotation.MAX_WIDTH)
    sizes = (SCALE_BLOCK, dim, width, triton.cdiv(dim, width), mixed, torch.finfo(dtype).max)
    first_pass, second_pass = Config(*sizes, True, by_block), Config(*sizes, False, True)
    first, second = (Launch(quantize_kernel, x.device, num_warps=8 if dim > 64 else 4, num_stages=2) for _ in range(2))
    x_strides, quantized_strides = strides_of(x), strides_of(outline_of(x, dtype=dtype))

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        quantized, scales = quantized_buffers(x, dtype, True)
        views = View(x, *x_strides), View(quantized, *quantized_strides)
        first(programs, *views, scales, tiles, extent, first_pass)
        if not by_block:
            scales = scales.amax(2)
            second(programs, *views, scales, tiles, extent, second_pass)
        return quantized, scales

    return run


@triton.jit
def quantize_kernel(
    x: View, quantized: View, scales: tl.tensor, tiles: tl.tensor, extent: Extent, config: tl.constexpr
) -> None:
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        _quantize_tile(index, x, quantized, scales, extent, config)


@triton.jit
def _quantize_tile(
    index: tl.tensor, x: View, quantized: View, scales: tl.tensor, extent: Extent, config: tl.constexpr
) -> None:
    outer, head, first, real = rows_of_tile(index, extent, config.rows)
    sources = run_of_rows(x, outer, head, first, config.rows)
    pieces: tl.tuple = ()
    for piece in tl.static_range(config.pieces):
        starts = sources + across(x, piece * config.width)
        values = load_rows(x, starts, real, min(config.dim - piece * config.width, config.width), config.width)
        pieces += (_rotate(values, config) if config.mixed else values.to(tl.float32),)
    if config.measures:
        largest = 0.0
        for piece in tl.static_range(config.pieces):
            largest = tl.maximum(largest, tl.max(tl.abs(pieces[piece])))
        scale = tl.maximum(largest / config.limit, _LEAST_SCALE)
        tl.store(scales + index, scale)
    else:
        scale = tl.load(scales + outer * extent.heads + head)
    if config.writes:
        targets = run_of_rows(quantized, outer, head, first, config.rows)
        for piece in tl.static_range(config.pieces):
            values = tl.clamp(pieces[piece] * (1.0 / scale), -config.limit, config.limit, tl.PropagateNan.ALL)
            starts = targets + across(quantized, piece * config.width)
            store_rows(quantized, starts, real, values, min(config.dim - piece * config.width, config.width))


@triton.jit
def _rotate(values: tl.tensor, config: tl.constexpr) -> tl.tensor:
    """Times `shared.rotation.rotation_matrix`, repeated along the diagonal. Its ±1 are exact in any dtype."""
    row, column = tl.arange(0, config.width)[:, None], tl.arange(0, config.width)[None, :]
    within = row % config.mixed
    parity = within & column
    parity ^= parity >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    negative = (parity ^ (within * within * _SIGN_MULTIPLIER >> 20)) & 1
    matrix = tl.where(row // config.mixed == column // config.mixed, 1.0 - 2.0 * negative, 0.0).to(values.dtype)
    return tl.dot(values, matrix, input_precision="tf32") * (config.mixed**-0.5)
