"""A pass that lays v out as FP8 wgmma needs it, which cannot transpose.

Each block of keys becomes one tile, with a row for each column of v. A head's tiles follow one another, and zeros fill
its last.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from tilewise._kernels.shared.buffers import plan_memory_for
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import load_rows, run_of_rows
from tilewise._kernels.shared.rowwise import Extent, RowTile, rows_of_tile
from tilewise._kernels.shared.statistics import INFINITY
from tilewise._kernels.shared.views import View, strides_of
from tilewise._problem import FP8_DTYPES, Problem, Tensors

_LARGEST_E4M3 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_LEAST_SCALE = torch.finfo(torch.float32).tiny


def plan_arranging(
    problem: Problem, tensors: Tensors, keys: int, width: int
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """The tensors with outlines of the arranged v and its scales, and a function that makes those.

    A 16-bit v is quantised on the way, with a scale for each sequence and head.
    """
    v, device, quantizes = tensors.v, problem.device, tensors.v.dtype not in FP8_DTYPES
    blocks = triton.cdiv(problem.k_length, keys)
    dtype = torch.float8_e4m3fn if quantizes else v.dtype
    outline = torch.empty((*v.shape[:2], blocks * width, keys), dtype=dtype, device="meta")
    scales = torch.empty((problem.sequences, problem.kv_heads), dtype=torch.float32, device="meta")
    new_tiles, new_scales = plan_memory_for(outline, device), plan_memory_for(scales, device)
    programs, extent = v.shape[0] * v.shape[1] * blocks, Extent(problem.kv_heads, problem.k_length)
    strides, tile_strides, block = strides_of(v), strides_of(outline), RowTile(keys, problem.v_dim, width)
    warps = 8 if keys * width > 128 * 128 else 4
    measure, arrange = (Launch(kernel, device, num_warps=warps) for kernel in (measure_kernel, arrange_kernel))

    def run(t: Tensors) -> Tensors:
        source, tiles, own_scales = View(t.v, *strides), new_tiles(), None
        if quantizes:
            own_scales = new_scales().fill_(_LEAST_SCALE)
            measure(programs, source, own_scales, extent, block)
        arrange(programs, source, View(tiles, *tile_strides), own_scales, extent, block)
        return t._replace(v=tiles, v_scale=own_scales if quantizes else t.v_scale)

    return tensors._replace(v=outline, v_scale=scales if quantizes else tensors.v_scale), run


@triton.jit
def in_operand_order(x: tl.tensor) -> tl.tensor:
    """Each 16 columns as 0, 1, 8, 9, 2, 3, 10, 11 and so on.

    A lane holds two pairs of these scores, and wgmma takes them for four adjacent weights. So v's keys go likewise.
    """
    return x.reshape([x.shape[0], x.shape[1] // 16, 2, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(x.shape)


@triton.jit
def measure_kernel(v: View, scales: tl.tensor, extent: Extent, block: tl.constexpr) -> None:
    head_of_sequence, values = _load_block(v, tl.program_id(0), extent, block)
    sizes = tl.abs(values.to(tl.float32))
    largest = tl.max(tl.max(tl.where(sizes < INFINITY, sizes, 0.0), 1), 0)
    tl.atomic_max(scales + head_of_sequence, largest / _LARGEST_E4M3, sem="relaxed")


@triton.jit
def arrange_kernel(v: View, tiles: View, scales: tl.tensor, extent: Extent, block: tl.constexpr) -> None:
    # The attention kernel starts with the first head, so going the other way meets it in L2.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    head_of_sequence, values = _load_block(v, index, extent, block)
    if scales is not None:
        values = values.to(tl.float32)
        # e4m3 has no infinity, and the conversion would make one finite. Zero times it is NaN.
        values = tl.fma(values, 0.0, values * (1.0 / tl.load(scales + head_of_sequence))).to(tl.float8e4nv)
    within = tl.arange(0, block.width)[:, None] * block.rows + tl.arange(0, block.rows)[None, :]
    tl.store(
        tiles.base + index.to(tl.int64) * (block.width * block.rows) + within, in_operand_order(values.permute([1, 0]))
    )


@triton.jit
def _load_block(v: View, index: tl.tensor, extent: Extent, block: tl.constexpr) -> tuple:
    """The head, counted over all sequences, that the index-th tile belongs to, and its rows of v."""
    sequence, head, first, real = rows_of_tile(index, extent, block.rows)
    starts = run_of_rows(v, sequence, head, first, block.rows)
    return sequence * extent.heads + head, load_rows(v, starts, real, block.dim, block.width)
