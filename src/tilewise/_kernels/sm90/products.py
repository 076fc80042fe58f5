"""Products over a head dim that is no power of two.

Gluon's shapes are powers of two, and TMA pads a tile with zeros for free, but the tensor cores would pay for the
padding. So a product takes the FIRST columns and then the REST, if any: 64 and 32 for head dim 96. Each piece is one
group to wait for, and an output is a tuple with an accumulator for each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.sm90.pipeline import ROWS, accumulator_layout
from tilewise._kernels.sm90.scoring import per_row


@gluon.jit
def start_scores(
    rows: gl.shared_memory_descriptor, columns: gl.shared_memory_descriptor, FIRST: gl.constexpr, REST: gl.constexpr
) -> gl.base_value:
    """`rows` times the transpose of `columns`."""
    COUNT: gl.constexpr = columns.shape[0]
    start = gl.zeros([ROWS, COUNT], gl.float32, accumulator_layout(COUNT, rows.dtype.primitive_bitwidth))
    a, b = piece_of(rows, 0, FIRST), piece_of(columns, 0, FIRST).permute([1, 0])
    pending = warpgroup_mma(a, b, start, use_acc=False, is_async=True)
    if REST:
        a_rest, b_rest = piece_of(rows, FIRST, REST), piece_of(columns, FIRST, REST).permute([1, 0])
        pending = warpgroup_mma(a_rest, b_rest, pending, is_async=True)
    return pending


@gluon.jit
def piece_of(
    tile: gl.shared_memory_descriptor, START: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    return tile if WIDTH == tile.shape[1] else tile.slice(START, WIDTH, dim=1)


@gluon.jit
def new_output(FIRST: gl.constexpr, REST: gl.constexpr) -> tuple:
    out: gl.tuple = (gl.zeros([ROWS, FIRST], gl.float32, accumulator_layout(FIRST)),)
    if REST:
        out += (gl.zeros([ROWS, REST], gl.float32, accumulator_layout(REST)),)
    return out


@gluon.jit
def start_output(weights: gl.tensor, values: gl.shared_memory_descriptor, out: gl.tuple) -> tuple:
    """Adds `weights` times `values` to the output."""
    pending: gl.tuple = ()
    for index in gl.static_range(len(out)):
        operand = gl.convert_layout(weights, gl.DotOperandLayout(0, out[index].type.layout, 2), assert_trivial=True)
        piece = piece_of(values, index * out[0].shape[1], out[index].shape[1])
        pending += (warpgroup_mma(operand, piece, out[index], is_async=True),)
    return pending


@gluon.jit
def scaled_output(out: gl.tuple, factors: gl.tensor) -> tuple:
    scaled: gl.tuple = ()
    for index in gl.static_range(len(out)):
        scaled += (out[index] * per_row(factors, out[index]),)
    return scaled


@gluon.jit
def finish_output(pending: gl.tuple) -> tuple:
    if len(pending) == 1:
        out = (warpgroup_mma_wait(0, deps=[pending[0]]),)
    else:
        out = warpgroup_mma_wait(0, deps=[pending[0], pending[1]])
    return out


@gluon.jit
def with_rows_like(out: gl.tuple, row_max: gl.tensor, row_sum: gl.tensor) -> tuple:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, out[0].type.layout)
    row_max = gl.convert_layout(row_max, BY_ROW, assert_trivial=True)
    return out, row_max, gl.convert_layout(row_sum, BY_ROW, assert_trivial=True)
