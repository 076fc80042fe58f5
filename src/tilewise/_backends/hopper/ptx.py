"""All the inline PTX, each piece with the reason that Gluon alone will not do."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """Tells ptxas that x is the same in every lane, which keeps what follows from it in uniform registers."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def draw(counter: gl.tensor, last: gl.tensor) -> gl.tensor:
    """Counts up, and wraps to 0 after `last`. Gluon has no wrapping atomic."""
    PTX: gl.constexpr = """{
        .reg .pred leader;
        elect.sync _|leader, -1;
        @leader atom.global.inc.u32 $0, [$1], $2;
        selp.b32 $0, $0, 0, leader;
        redux.sync.or.b32 $0, $0, -1;
    }"""
    return gl.inline_asm_elementwise(PTX, "=r,l,r", [counter, last], gl.int32, False, 1)


@gluon.jit
def finish_tma_stores() -> None:
    """Waits until earlier TMA stores have landed. Gluon's wait ends once they have read shared memory."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; fence.proxy.async;", "=r", [], gl.int32, False, 1)


@gluon.jit
def tanh(x: gl.tensor) -> gl.tensor:
    """The hardware's one-instruction tanh, good to 11 bits, which Gluon does not offer."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def pin(x: gl.tensor) -> gl.tensor:
    """Keeps the compiler from moving the arithmetic that made x past this point."""
    return gl.inline_asm_elementwise("", "=r,0", [x], gl.float32, False, 1)


@gluon.jit
def as_operand(x: gl.tensor, accumulator: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """x in 16 bits, as the left operand of a product. Unless the conversion is pinned here, ptxas repacks and spills."""
    x = gl.convert_layout(x.to(dtype), gl.DotOperandLayout(0, accumulator.type.layout, 2), assert_trivial=True)
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, 2)


@gluon.jit
def rise_of(lane_sums: gl.tensor) -> tuple:
    """Each row's largest lane sum as a power of two, 2^rise: the rise, and its inverse. They are 0 and 1 for a row
    under 256, which float16 holds with room to spare. A warp with no other row skips the shuffles."""
    gl.static_assert(lane_sums.shape[0] == 64, "the code assumes one warpgroup, with two rows in each lane")
    return gl.inline_asm_elementwise(
        _rise_code(), "=&r,=&r,=&r,=&r,r,r", [lane_sums], (gl.float32, gl.float32), False, 2
    )


@gluon.constexpr_function
def _rise_code() -> str:
    for_each_row = "".join(
        f"shfl.sync.bfly.b32 other, ${row + 4}, 1, 31, -1; max.f32 top, other, ${row + 4};"
        "shfl.sync.bfly.b32 other, top, 2, 31, -1; max.f32 top, top, other; setp.gt.f32 large, top, 256.0;"
        "shr.u32 top, top, 23; min.s32 top, top, 253; sub.s32 top, top, 127; selp.b32 top, top, 0, large;"
        f"cvt.rn.f32.s32 ${row}, top; sub.s32 top, 127, top; shl.b32 ${row + 2}, top, 23;"
        for row in range(2)
    )
    return (
        "{.reg .pred large; .reg .b32 top, other; mov.f32 $0, 0.0; mov.f32 $1, 0.0; mov.f32 $2, 1.0; mov.f32 $3, 1.0;"
        "max.f32 top, $4, $5; setp.gt.f32 large, top, 256.0; vote.sync.any.pred large, large, -1;"
        f"@!large bra.uni DONE; {for_each_row} DONE: }}"
    )


@gluon.constexpr_function
def _rescale_code(count: int) -> str:
    # A lane holds two rows of a wgmma tile, in pairs, so its elements 0 and 2 have the two factors.
    products = "".join(f"mul.f32 ${index}, ${index}, ${2 * count + index};" for index in range(count))
    return (
        f"{{.reg .pred moved; setp.neu.f32 moved, ${2 * count}, 1.0; setp.neu.or.f32 moved, ${2 * count + 2}, 1.0, moved;"
        f"vote.sync.any.pred moved, moved, -1; @!moved bra.uni DONE; {products} DONE: }}"
    )


@gluon.constexpr_function
def _rescale_constraints(count: int) -> str:
    return ",".join(["=r"] * count + [str(index) for index in range(count)] + ["r"] * count)


@gluon.jit
def rescale_if_moved(x: gl.tensor, factors: gl.tensor) -> gl.tensor:
    """x times its rows' factors, unless all those of the warp are 1. Gluon has no branch by warp."""
    gl.static_assert(x.shape[0] == 64, "the code assumes one warpgroup, with two rows in each lane")
    COUNT: gl.constexpr = x.shape[1] // 2
    return gl.inline_asm_elementwise(
        _rescale_code(COUNT), _rescale_constraints(COUNT), [x, factors], gl.float32, False, COUNT
    )
