"""A warpgroup's accumulator of dQ, dK or dV: a tuple of pieces, like the forward pass's output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from tilewise._kernels.shared.views import View
from tilewise._kernels.sm90.products import new_output
from tilewise._kernels.sm90.stores import store_rows


@gluon.jit
def new_gradient(DIM: gl.constexpr, WIDTH: gl.constexpr) -> tuple:
    """Head dims from 129 to 192 are spared a quarter of their tile's width."""
    return new_output(128, 64) if (DIM + 63) // 64 == 3 else new_output(WIDTH, 0)


@gluon.jit
def await_gradient(pending: gl.tuple, operands: gl.tuple) -> tuple:
    """The `operands` keep their registers until then."""
    return warpgroup_mma_wait(0, deps=pending + operands)[: len(pending)]


@gluon.jit
def store_gradient(
    view: View, corner: gl.tuple, wanted: gl.tensor, pieces: gl.tuple, scale: gl.tensor, DIM: gl.constexpr
) -> None:
    """`corner` is the outer index, the head and the first row. `scale` may be None."""
    for index in gl.static_range(len(pieces)):
        piece = pieces[index] if scale is None else pieces[index] * scale
        store_rows(view, corner[0], corner[1], corner[2], wanted, piece, DIM, index * pieces[0].shape[1])
