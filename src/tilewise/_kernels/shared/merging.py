"""Joins the parts of the units that a step's schedule has split, by their maxima."""

from collections.abc import Callable
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewise._kernels.shared import pieces
from tilewise._kernels.shared.extents import Shape, shape_of
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.pieces import Outputs, packed_rows, partial_rows, read_piece
from tilewise._kernels.shared.rule import in_base_2
from tilewise._kernels.shared.statistics import LOWEST, close_rows, row_index, store_stats
from tilewise._kernels.shared.views import View, across, address
from tilewise._problem import Problem

_PARTS_AT_ONCE = tl.constexpr(32)
_MOST_COLUMNS, _PROGRAMS_PER_PROCESSOR = 128, 8


@dataclass(frozen=True)
class Merging:
    """A warp takes `columns` of one row at a time."""

    packed: bool
    v_dim: int
    v_width: int
    columns: int


def plan_merging(problem: Problem, entries: int, v_width: int) -> Callable[[Tensor, Outputs, View | None], None]:
    merging = Merging(problem.packed, problem.v_dim, v_width, min(v_width, _MOST_COLUMNS))
    launch, shape = Launch(merging_kernel, problem.device, num_warps=1, launch_pdl=True), shape_of(problem)
    rows = (1 if problem.packed else problem.sequences) * problem.heads * problem.q_length
    programs = min(rows * v_width // merging.columns, _PROGRAMS_PER_PROCESSOR * required_gpu(problem.device).processors)
    return lambda table, outputs, sinks: launch(programs, table, entries, outputs, shape, sinks, merging)


@triton.jit
def merging_kernel(
    table: tl.tensor, entries: tl.tensor, outputs: Outputs, shape: Shape, sinks: View, merging: tl.constexpr
) -> None:
    """The table is whole when this starts, so a program finds its first row while the parts are still being made."""
    gdc_launch_dependents()
    STRIPS: tl.constexpr = merging.v_width // merging.columns
    most_rows = tl.load(table + pieces.MOST_SPLIT_ROWS)
    for job in range(tl.program_id(0), tl.load(table + pieces.SPLIT_UNITS) * most_rows * STRIPS, tl.num_programs(0)):
        piece = read_piece(table, entries + job // STRIPS // most_rows, merging.packed)
        row = packed_rows(piece, job // STRIPS % most_rows, shape)
        if row.real:
            gdc_wait()
            columns = job % STRIPS * merging.columns + tl.arange(0, merging.columns)
            out, row_max, row_sum = _merged(outputs, piece.slot, piece.parts, row.number, columns, merging.v_width)
            sink = None if sinks is None else in_base_2(sinks, piece.sequence, row.head)
            inverse, row_max, row_sum = close_rows(row_max, row_sum, sink)
            start = address(outputs.out, piece.span.q_row, row.head, piece.span.q_start + row.query)
            tl.store(start + across(outputs.out, columns), out * inverse, columns < merging.v_dim)
            index = row_index(shape, piece.span, row.head, row.query)
            store_stats(outputs.stats, index, job % STRIPS == 0, row_max, row_sum)
    # So that this kernel never ends before the one ahead of it.
    if tl.program_id(0) == 0:
        gdc_wait()


@triton.jit
def _merged(
    outputs: Outputs, first_slot: tl.tensor, parts: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple:
    out, row_max, row_sum = tl.zeros(columns.shape, tl.float32), tl.full([], LOWEST, tl.float32), 0.0
    for first in range(0, parts, _PARTS_AT_ONCE):
        part = first + tl.arange(0, _PARTS_AT_ONCE)
        starts, real = partial_rows(outputs, first_slot + part, row), part < parts
        outs = tl.load(starts[:, None] + columns[None, :], real[:, None], 0.0)
        maxima, sums = tl.load(starts + WIDTH, real, LOWEST), tl.load(starts + WIDTH + 1, real, 0.0)
        new_max = tl.maximum(row_max, tl.max(maxima))
        weights, correction = tl.exp2(maxima - new_max), tl.exp2(row_max - new_max)
        out = out * correction + tl.sum(outs * weights[:, None], 0)
        row_max, row_sum = new_max, row_sum * correction + tl.sum(sums * weights)
    return out, row_max, row_sum
