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


@gluon.constexpr_function
def _signal_code(action: str, channel: int) -> str:
    # Triton takes one named barrier for each partition, counting from 0.
    return f"bar.{action} {15 - channel}, 256;"


@gluon.jit
def signal(CHANNEL: gl.constexpr) -> None:
    """Lets the warpgroup that awaits this channel go on. A named barrier is cheaper than Gluon's mbarrier calls."""
    gl.inline_asm_elementwise(_signal_code("arrive", CHANNEL), "=r", [], gl.int32, False, 1)


@gluon.jit
def await_signal(CHANNEL: gl.constexpr) -> None:
    gl.inline_asm_elementwise(_signal_code("sync", CHANNEL), "=r", [], gl.int32, False, 1)


@gluon.jit
def finish_tma_stores() -> None:
    """Waits until earlier TMA stores have landed. Gluon's wait ends once they have read shared memory."""
    gl.inline_asm_elementwise("cp.async.bulk.wait_group 0; fence.proxy.async;", "=r", [], gl.int32, False, 1)


@gluon.jit
def tanh(x: gl.tensor) -> gl.tensor:
    """The hardware's one-instruction tanh, good to 11 bits, which Gluon does not offer."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    """In one instruction, for a normal number. Gluon's division takes seven."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def zero_below(x: gl.tensor, number: gl.tensor, threshold: gl.tensor) -> gl.tensor:
    """x, or 0 where the number is below the threshold. From `where`, ptxas makes all tests first, and packs them."""
    PTX: gl.constexpr = "{.reg .pred below; setp.lt.s32 below, $2, $3; selp.f32 $0, 0f00000000, $1, below;}"
    return gl.inline_asm_elementwise(PTX, "=f,f,r,r", [x, number, threshold], gl.float32, True, 1)


@gluon.constexpr_function
def _hiding_code(count: int) -> str:
    # A lane's scores come in pairs, from its two rows in turn.
    row_by_row = sorted(range(count), key=lambda index: index & 2)
    choices = "".join(
        f"and.b32 bit, ${2 * count + index}, ${3 * count + index}; setp.ne.b32 seen, bit, 0;"
        f"selp.f32 ${index}, ${count + index}, 0fFF800000, seen;"
        for index in row_by_row
    )
    return f"{{.reg .pred seen; .reg .b32 bit; {choices}}}"


@gluon.constexpr_function
def _hiding_operands(count: int) -> str:
    return ",".join(["=&f"] * count + ["f"] * count + ["r"] * 2 * count)


@gluon.jit
def hide_unless_set(scores: gl.tensor, words: gl.tensor, bits: gl.tensor) -> gl.tensor:
    """The scores, or -inf where a word lacks that bit.

    Given a word's tests in order, ptxas makes seven in one instruction, as it does for FlashAttention-4's masks. From
    `where` it makes them one by one, and packs the results again.
    """
    COUNT: gl.constexpr = scores.shape[1] // 2
    CODE: gl.constexpr = _hiding_code(COUNT)
    return gl.inline_asm_elementwise(CODE, _hiding_operands(COUNT), [scores, words, bits], gl.float32, True, COUNT)


@gluon.jit
def pin(x: gl.tensor) -> gl.tensor:
    """Keeps the compiler from moving the arithmetic that made x past this point."""
    return gl.inline_asm_elementwise("", "=r,0", [x], gl.float32, False, 1)


@gluon.jit
def pin_index(x: gl.tensor) -> gl.tensor:
    """Keeps what follows from x from being computed before this point.

    Triton 3.9 would make the descriptors of several products at once, and they do not fit the uniform registers.
    """
    return gl.inline_asm_elementwise("", "=r,0", [x], gl.int32, False, 1)


@gluon.jit
def pin_pairs(x: gl.tensor) -> gl.tensor:
    """Likewise for 16 bits."""
    return gl.inline_asm_elementwise("", "=r,0", [x], x.dtype, False, 2)


@gluon.jit
def round_codes(x: gl.tensor) -> gl.tensor:
    """The bits of x as a float16, or 0 if it is negative, in one instruction for two."""
    return gl.inline_asm_elementwise("cvt.rn.relu.f16x2.f32 $0, $2, $1;", "=r,f,f", [x], gl.int16, True, 2)


@gluon.jit
def low_bytes(x: gl.tensor) -> gl.tensor:
    """Of 16-bit integers, as e4m3, in one instruction for four."""
    return gl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x6420;", "=r,r,r", [x], gl.float8e4nv, False, 4)


@gluon.jit
def rough_maximum(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Only the upper 16 bits count. Two of these in a row are one instruction, which float32 does not offer."""
    return gl.inline_asm_elementwise("max.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.float32, True, 1)


@gluon.jit
def split_bytes(x: gl.tensor) -> tuple:
    """The low and the high bytes of 16-bit integers, in one instruction for four."""
    PTX: gl.constexpr = "prmt.b32 $0, $2, $3, 0x6420; prmt.b32 $1, $2, $3, 0x7531;"
    return gl.inline_asm_elementwise(PTX, "=&r,=r,r,r", [x], (gl.int8, gl.int8), True, 4)


@gluon.jit
def split_fma(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> tuple:
    """a b + c for a in bfloat16, as the nearest bfloat16 and the float32 rest. Triton unpacks and repacks each half."""
    PTX: gl.constexpr = """{
        .reg .b32 low, high;
        shl.b32 low, $3, 16; and.b32 high, $3, 0xffff0000;
        fma.rn.f32 low, low, $4, $6; fma.rn.f32 high, high, $5, $7;
        cvt.rn.bf16x2.f32 $0, high, low;
        shl.b32 $1, $0, 16; and.b32 $2, $0, 0xffff0000;
        sub.f32 $1, low, $1; sub.f32 $2, high, $2;
    }"""
    return gl.inline_asm_elementwise(PTX, "=r,=r,=r,r,r,r,r,r", [a, b, c], (gl.bfloat16, gl.float32), False, 2)


@gluon.jit
def keep_branch() -> None:
    """A loop that runs once. ptxas moves no work across it, and cannot predicate a rare branch that holds it."""
    PTX: gl.constexpr = "{.reg .pred none; AGAIN: activemask.b32 $0; setp.eq.b32 none, $0, 0; @none bra.uni AGAIN;}"
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon.constexpr_function
def _vote_code(flags: int) -> str:
    merged = "".join(f"or.b32 $0, $0, ${flags + index};" for index in range(1, flags - 1))
    return f"""{{
        .reg .pred flagged;
        or.b32 $0, ${flags}, ${2 * flags - 1}; {merged}
        setp.ne.s32 flagged, $0, 0;
        vote.sync.any.pred flagged, flagged, -1;
    """


@gluon.constexpr_function
def _vote_operands(flags: int) -> str:
    return ",".join(["=r"] * flags + ["r"] * flags)


@gluon.jit
def any_in_warp(flags: gl.tensor, IN_A_LANE: gl.constexpr = 2) -> gl.tensor:
    """Whether any flag that this warp holds is set, as a scalar that other warps may disagree on.

    A branch on it may hold no barrier. Gluon makes a scalar only by a reduction over all warps, so the vote is passed
    from one piece of PTX to the next, in a scope that the first opens and the second closes. So a lane must hold
    just IN_A_LANE flags: two where a warp has 16 rows.
    """
    VOTE: gl.constexpr = _vote_code(IN_A_LANE)
    gl.inline_asm_elementwise(VOTE, _vote_operands(IN_A_LANE), [flags.to(gl.int32)], gl.int32, False, IN_A_LANE)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, flagged; }", "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def await_earlier_kernels() -> None:
    """For a kernel that may start before the one ahead of it has ended. It lets the next one start early too."""
    PTX: gl.constexpr = "griddepcontrol.wait; griddepcontrol.launch_dependents;"
    gl.inline_asm_elementwise(PTX, "=r", [], gl.int32, False, 1)


@gluon.jit
def add_to(pointers: gl.tensor, x: gl.tensor) -> None:
    """An atomic addition that returns nothing. It takes no mask, of which ptxas makes a branch for each element."""
    PTX: gl.constexpr = "red.global.add.f32 [$1], $2;"
    gl.inline_asm_elementwise(PTX, "=r,l,f", [pointers.to(gl.int64), x], gl.int32, False, 1)
