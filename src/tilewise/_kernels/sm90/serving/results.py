"""How a piece's result leaves: as the output, or if its unit is split, as a part for the merging kernel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon.fragments import column_numbers, per_row, row_numbers
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.pieces import Outputs, Piece, packed_rows, partial_rows
from tilewise._kernels.shared.rule import Rule, in_base_2, scaled_by
from tilewise._kernels.shared.statistics import close_rows, row_index, store_stats
from tilewise._kernels.shared.views import address
from tilewise._kernels.sm90.products import ROWS
from tilewise._kernels.sm90.stores import in_runs_of_8


@gluon.jit
def close_piece(
    row_max: gl.tensor,
    lane_sums: gl.tensor,
    piece: Piece,
    outputs: Outputs,
    shape: Shape,
    rule: Rule,
    first_row: gl.tensor,
    config: gl.constexpr,
) -> gl.tensor:
    """Stores the rows' statistics, and gives the factors that their output still needs."""
    rows = packed_rows(piece, first_row + gl.arange(0, ROWS, row_max.type.layout), shape)
    row_sum = gl.convert_layout(gl.sum(lane_sums, 1), row_max.type.layout, assert_trivial=True)
    if piece.parts == 1:
        sink = None if rule.sinks is None else in_base_2(rule.sinks, piece.sequence, rows.head)
        factors, row_max, row_sum = close_rows(row_max, row_sum, sink)
        store_stats(outputs.stats, row_index(shape, piece.span, rows.head, rows.query), rows.real, row_max, row_sum)
    else:
        ends = partial_rows(outputs, piece.slot, rows.number) + config.v_width
        gl.store(ends, row_max, rows.real)
        gl.store(ends + 1, row_sum, rows.real)
        factors = gl.zeros_like(row_max) + 1.0
    return scaled_by(factors, rule.v_scale, piece.sequence, piece.kv_head, 0)


@gluon.jit
def store_output(
    out: gl.tuple,
    factors: gl.tensor,
    piece: Piece,
    outputs: Outputs,
    shape: Shape,
    first_row: gl.tensor,
    FIRST_COLUMN: gl.constexpr,
    config: gl.constexpr,
) -> None:
    rows = packed_rows(piece, first_row + row_numbers(out[0]), shape)
    if piece.parts == 1:
        starts = address(outputs.out, piece.span.q_row, rows.head, piece.span.q_start + rows.query)
        for index in gl.static_range(len(out)):
            x = in_runs_of_8((out[index] * per_row(factors, out[index])).to(outputs.out.base.dtype.element_ty))
            _store(starts, rows.real, x, FIRST_COLUMN + index * out[0].shape[1], config.v_dim)
    else:
        starts_of_part = partial_rows(outputs, piece.slot, rows.number)
        for index in gl.static_range(len(out)):
            part = out[index] * per_row(factors, out[index])
            _store(starts_of_part, rows.real, part, FIRST_COLUMN + index * out[0].shape[1], config.v_width)


@gluon.jit
def _store(starts: gl.tensor, real: gl.tensor, x: gl.tensor, START: gl.constexpr, DIM: gl.constexpr) -> None:
    columns, wanted = START + column_numbers(x)[None, :], per_row(real, x)
    if DIM < START + x.shape[1]:
        wanted = wanted & (columns < DIM)
    gl.store(per_row(starts, x) + columns, x, wanted)
