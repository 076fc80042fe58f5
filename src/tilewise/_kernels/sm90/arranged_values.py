"""v as FP8 wgmma needs it, which cannot transpose: each block of keys is one tile, with a row for each column of v.

The tiles of a head follow one another. Every sequence starts a new one, and zeros fill its last.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewise._kernels.shared.buffers import plan_memory_for
from tilewise._kernels.shared.integers import block_of
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import load_rows, run_of_rows
from tilewise._kernels.shared.sequences import packed_range
from tilewise._kernels.shared.statistics import INFINITY
from tilewise._kernels.shared.views import View, strides_of
from tilewise._problem import FP8_DTYPES, Problem, Tensors

_LARGEST_E4M3 = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_LEAST_SCALE = torch.finfo(torch.float32).tiny


class Extent(NamedTuple):
    """`offsets` is None unless the sequences are packed. `blocks` counts the tiles of one head."""

    offsets: Any
    sequences: Any
    heads: Any
    length: Any
    blocks: Any


@dataclass(frozen=True)
class Block:
    keys: int
    dim: int
    width: int


def plan_arranging(
    problem: Problem, tensors: Tensors, keys: int, width: int
) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
    """The tensors with outlines of the arranged v and its scales, and a function that makes those.

    A 16-bit v is quantised on the way, with a scale for each sequence and head.
    """
    v, device, quantizes = tensors.v, problem.device, tensors.v.dtype not in FP8_DTYPES
    blocks = problem.k_length // keys + problem.sequences if problem.packed else triton.cdiv(problem.k_length, keys)
    dtype = torch.float8_e4m3fn if quantizes else v.dtype
    outline = torch.empty((*v.shape[:2], blocks * width, keys), dtype=dtype, device="meta")
    scales = torch.empty((problem.sequences, problem.kv_heads), dtype=torch.float32, device="meta")
    new_tiles, new_scales = plan_memory_for(outline, device), plan_memory_for(scales, device)
    programs, sizes = v.shape[0] * v.shape[1] * blocks, (problem.sequences, problem.kv_heads, problem.k_length, blocks)
    strides, tile_strides, block = strides_of(v), strides_of(outline), Block(keys, problem.v_dim, width)
    warps = 8 if keys * width > 128 * 128 else 4
    measure, arrange = (Launch(kernel, device, num_warps=warps) for kernel in (measure_kernel, arrange_kernel))

    def run(t: Tensors) -> Tensors:
        source, extent, tiles, own_scales = View(t.v, *strides), Extent(t.k_offsets, *sizes), new_tiles(), None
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
def first_packed_block(sequence: tl.tensor, start: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Leaves room for a ragged block at the end of each earlier sequence."""
    return block_of(start, KEYS) + sequence


@triton.jit
def measure_kernel(v: View, scales: tl.tensor, extent: Extent, block: tl.constexpr) -> None:
    head_of_sequence, values = _load_block(v, tl.program_id(0), extent, block)
    sizes = tl.abs(values.to(tl.float32))
    largest = tl.max(tl.where(sizes < INFINITY, sizes, 0.0))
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
    within = tl.arange(0, block.width)[:, None] * block.keys + tl.arange(0, block.keys)[None, :]
    tl.store(tiles.base + index.to(tl.int64) * (block.width * block.keys) + within, in_operand_order(values.T))


@triton.jit
def _load_block(v: View, index: tl.tensor, extent: Extent, block: tl.constexpr) -> tuple:
    """The head, counted over all sequences, that the index-th tile belongs to, and its rows of v."""
    flat_head, number = index // extent.blocks, index % extent.blocks
    outer, head = flat_head // extent.heads, flat_head % extent.heads
    first, end = number * block.keys, extent.length
    if extent.offsets is not None:
        sequence = _sequence_of_block(extent, number, block.keys)
        start, length = packed_range(extent.offsets, sequence, extent.sequences, extent.length)
        within = tl.maximum(number - first_packed_block(sequence, start, block.keys), 0)
        flat_head, first, end = sequence * extent.heads + head, start + within * block.keys, start + length
    real = first + tl.arange(0, block.keys) < end
    return flat_head, load_rows(v, run_of_rows(v, outer, head, first, block.keys), real, block.dim, block.width)


@triton.jit
def _sequence_of_block(extent: Extent, number: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The last sequence whose tiles start at or before this one."""
    low, high = number * 0, extent.sequences - 1
    while low < high:
        middle = (low + high + 1) // 2
        start, _ = packed_range(extent.offsets, middle, extent.sequences, extent.length)
        started = first_packed_block(middle, start, KEYS) <= number
        low, high = tl.where(started, middle, low), tl.where(started, high, middle - 1)
    return low
