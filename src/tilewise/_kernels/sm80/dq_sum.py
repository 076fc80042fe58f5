"""The float32 sum that the key sweep adds dQ to, and the kernel that turns it into dq.

It lies in cells of 8 rows by 8 columns, each with its even rows first. What a warp adds in one instruction then fills
one 128-byte line, which makes the backward pass 5 to 19% faster than plain rows do.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import row_numbers, split_columns
from tilewise._kernels.shared.buffers import allocator, outline_of, plan_buffer
from tilewise._kernels.shared.extents import Span
from tilewise._kernels.shared.integers import padded
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.rows import load_rows, run_of_rows, store_rows
from tilewise._kernels.shared.rowwise import Cast, Extent, last_tile_first, row_tiles
from tilewise._kernels.shared.views import View, address, strides_of
from tilewise._kernels.sm80.products import plus_product, product_layout, transposed
from tilewise._problem import Problem


class PlannedSum(NamedTuple):
    """`outline` has q's rows, padded to whole cells. `finish` gives dq."""

    outline: Tensor
    allocate: Callable[[], Tensor]
    finish: Callable[[Tensor], Tensor]


def plan_sum(problem: Problem, q: Tensor, block_rows: int) -> PlannedSum:
    length, width = q.shape[2] + -q.shape[2] % 8, padded(problem.qk_dim, 64)
    outline = torch.empty(*q.shape[:2], length, width, dtype=torch.float32, device="meta")
    # A sequence's last block adds zeros to whatever rows follow it.
    allocate = plan_buffer([outline.numel() + block_rows * width], torch.float32, problem.device)
    launch, (programs, _, tile) = Launch(finish_dq_kernel, problem.device), row_tiles(outline)
    sum_strides, dq_strides, allocate_dq = strides_of(outline), strides_of(outline_of(q)), allocator(q)
    rest = float(problem.scale), Extent(*q.shape[1:3]), tile, Cast(problem.qk_dim, shuffled=False)

    def finish(dq_sum: Tensor) -> Tensor:
        dq = allocate_dq()
        launch(programs, View(dq_sum, *sum_strides), View(dq, *dq_strides), *rest)
        return dq

    return PlannedSum(outline, allocate, finish)


@gluon.jit
def add_to_sum(
    dq_sum: View,
    span: Span,
    head: gl.tensor,
    first: gl.tensor,
    keys: gl.shared_memory_descriptor,
    d_products: gl.shared_memory_descriptor,
    config: gl.constexpr,
) -> None:
    """Adds the dQ of the block of queries from `first` on. It is made transposed, so eight lanes hold a cell's row."""
    gl.static_assert(config.rows * config.dq_warps >= 8 * gl.num_warps(), "two warps would add the same elements")
    dq = gl.zeros([config.qk_width, config.rows], gl.float32, product_layout(config.dq_warps, gl.num_warps()))
    dq = plus_product(dq, transposed(keys), d_products, config.keys)
    OF_LANE: gl.constexpr = 7 | (config.dq_warps - 1) * 16
    columns = row_numbers(dq)[:, None]
    fixed_rows, lane_rows = split_columns(dq, 0)
    pointers = address(dq_sum, span.q_row, head, (span.q_start & -8) + first)
    pointers += _offsets((span.q_start & 7) + lane_rows + (fixed_rows & 1), columns & OF_LANE, config.qk_width)
    pointers += _offsets(fixed_rows & -2, columns & (-1 - OF_LANE), config.qk_width)
    ptx.add_to(pointers, gl.where(fixed_rows < span.q_length - first - lane_rows, dq, 0.0))


@gluon.jit
def _offsets(rows: gl.tensor, columns: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    return (rows >> 3) * (8 * WIDTH) + (rows & 1) * 32 + (rows & 6) * 4 + ((columns >> 3) * 64 + (columns & 7))


@triton.jit
def finish_dq_kernel(
    dq_sum: View, dq: View, scale: tl.tensor, extent: Extent, tile: tl.constexpr, cast: tl.constexpr
) -> None:
    outer, head, first, real = last_tile_first(extent, tile.rows)
    in_a_cell = first + (tl.arange(0, tile.rows) & -8) < extent.length
    cells = load_rows(dq_sum, run_of_rows(dq_sum, outer, head, first, tile.rows), in_a_cell, tile.width, tile.width)
    cells = (cells * scale).to(dq.base.dtype.element_ty).reshape([tile.rows // 8, tile.width // 8, 2, 4, 8])
    rows = cells.permute([0, 3, 2, 1, 4]).reshape([tile.rows, tile.width])
    store_rows(dq, run_of_rows(dq, outer, head, first, tile.rows), real, rows, cast.dim)
