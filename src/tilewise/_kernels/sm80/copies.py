"""Moves tiles between global and shared memory, 16 bytes a lane."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.shared.versions import copy_async
from tilewise._kernels.shared.views import View, address


@gluon.constexpr_function
def _swizzled(width: int) -> gl.NVMMASharedLayout:
    """In strips of 64 columns, so that tiles of all widths share the registers that hold a lane's addresses."""
    return gl.NVMMASharedLayout(min(2 * width, 128), 16, 2)


@gluon.constexpr_function
def _row_layout(rows: int, warps: int) -> gl.BlockedLayout:
    down = min(rows // 4, warps)
    return gl.BlockedLayout([1, 8], [4, 8], [down, warps // down], [1, 0])


@gluon.jit
def new_tile(view: View, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(view.base.dtype.element_ty, [ROWS, WIDTH], _swizzled(WIDTH))


@gluon.jit
def _pointers(view: View, corner: gl.tuple, count: gl.tensor, like: gl.base_value, DIM: gl.constexpr) -> tuple:
    """To the tile that starts at an outer index, a head and a row, and which lie in its first `count` rows."""
    LAYOUT: gl.constexpr = _row_layout(like.shape[0], gl.num_warps())
    rows = gl.arange(0, like.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, like.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    # With the lane's part kept apart, the rest is constants, and takes no register for each row.
    OF_LANE: gl.constexpr = 4 * gl.num_warps() - 1
    fixed_rows, lane_rows, stride = rows & (-1 - OF_LANE), rows & OF_LANE, view.row_stride.to(gl.int32)
    wanted = fixed_rows < count - lane_rows
    if DIM < like.shape[1]:
        wanted &= columns < DIM
    pointers = address(view, corner[0], corner[1], corner[2]) + (lane_rows * stride + columns)
    return pointers + fixed_rows * stride, wanted


@gluon.jit
def start_copy(
    target: gl.shared_memory_descriptor, view: View, corner: gl.tuple, count: gl.tensor, DIM: gl.constexpr
) -> None:
    """Rows past `count` are not read. They and the padding arrive as zeros."""
    pointers, wanted = _pointers(view, corner, count, target, DIM)
    copy_async(target, pointers, wanted)


@gluon.jit
def store_tile(view: View, corner: gl.tuple, count: gl.tensor, tile: gl.tensor, DIM: gl.constexpr) -> None:
    pointers, wanted = _pointers(view, corner, count, tile, DIM)
    gl.store(pointers, gl.convert_layout(tile.to(view.base.dtype.element_ty), pointers.type.layout), wanted)
