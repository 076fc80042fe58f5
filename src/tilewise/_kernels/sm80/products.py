"""Matrix products by `mma.sync`. Each operand goes through registers, and a warp loads all that it multiplies."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from tilewise._kernels.gluon.fragments import halves_of

# Operands are loaded this deep at a time. Loaded whole they spill, and the key sweep is 8% slower.
_STEP = gl.constexpr(16)


@gluon.constexpr_function
def product_layout(warps_down: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps_down, warps // warps_down], [16, 8])


@gluon.constexpr_function
def _is_shared(kind: object) -> bool:
    return not isinstance(kind, gl.distributed_type)


@gluon.jit
def as_left_operand(x: gl.base_value, total: gl.tensor) -> gl.tensor:
    """From shared memory, or from another product whose warps each hold whole rows."""
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    return x.load(LAYOUT) if _is_shared(x.type) else gl.convert_layout(x, LAYOUT, assert_trivial=True)


@gluon.jit
def plus_product(
    total: gl.tensor, left: gl.base_value, right: gl.shared_memory_descriptor, DEPTH: gl.constexpr
) -> gl.tensor:
    """Of the first DEPTH columns of `left`, beyond which lies only padding."""
    HALF: gl.constexpr = right.shape[0] // 2
    if right.shape[0] <= _STEP:
        total = mma_v2(as_left_operand(left, total), right.load(gl.DotOperandLayout(1, total.type.layout, 2)), total)
    else:
        if _is_shared(left.type):
            first, second = left.slice(0, HALF, dim=1), left.slice(HALF, HALF, dim=1)
        else:
            first, second = halves_of(left)
        total = plus_product(total, first, right.slice(0, HALF), min(DEPTH, HALF))
        if DEPTH > HALF:
            total = plus_product(total, second, right.slice(HALF, HALF), DEPTH - HALF)
    return total


@gluon.jit
def transposed(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.permute([1, 0])
