"""wgmma's products, over a head dim that need be no power of two.

Gluon's shapes are powers of two, and TMA pads a tile with zeros for free, but the tensor cores would pay for the
padding. So a product takes the FIRST columns and then the REST, if any: 64 and 32 for head dim 96. Each piece is one
group to wait for, and an output is a tuple with an accumulator for each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import per_row

# The rows of one warpgroup's wgmma.
ROWS = gl.constexpr(64)


@gluon.constexpr_function
def accumulator_layout(columns: int, operand_bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


@gluon.jit
def blank(COLUMNS: gl.constexpr, OPERAND_BITS: gl.constexpr = 16) -> gl.tensor:
    """An accumulator of zeros."""
    return gl.zeros([ROWS, COLUMNS], gl.float32, accumulator_layout(COLUMNS, OPERAND_BITS))


@gluon.jit
def as_operand(x: gl.tensor, accumulator: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """x in 16 bits, as a product's left operand. Unless the conversion is pinned here, ptxas repacks and spills."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator.type.layout, 2)
    return ptx.pin_pairs(gl.convert_layout(x.to(dtype), LAYOUT, assert_trivial=True))


@gluon.jit
def start_scores(
    rows: gl.shared_memory_descriptor, columns: gl.shared_memory_descriptor, FIRST: gl.constexpr, REST: gl.constexpr
) -> gl.base_value:
    """`rows` times the transpose of `columns`."""
    start = blank(columns.shape[0], rows.dtype.primitive_bitwidth)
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
    out: gl.tuple = (blank(FIRST),)
    if REST:
        out += (blank(REST),)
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
