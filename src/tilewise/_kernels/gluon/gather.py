"""The gathering key source: a warpgroup copies a block row by row, so that its keys may lie anywhere.

A row without an offset is never read, and arrives as zeros. FP8 rows first land in a staging tile, and the same
warpgroup widens them from there.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.rings import Ring, await_empty, await_full, current, publish, slot_of, vectors
from tilewise._kernels.shared.versions import copy_async, sync_partition
from tilewise._kernels.shared.views import View


class Staging(NamedTuple):
    """Slots of FP8 rows. `scales` is empty, or has slots of the rows' scales for each equal group of columns."""

    rows: Any
    scales: Any


@gluon.constexpr_function
def _row_layout(width: int, run: int, most_lanes: int) -> gl.BlockedLayout:
    lanes = min(width // run, most_lanes)
    return gl.BlockedLayout([1, run], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def copy_rows(
    target: gl.shared_memory_descriptor, view: View, offsets: gl.tensor, FIRST: gl.constexpr, DIM: gl.constexpr
) -> None:
    """Starts to copy DIM columns from FIRST on. Eight lanes take 128 bytes of a row. The padding gets zeros."""
    LAYOUT: gl.constexpr = _row_layout(target.shape[1], 128 // target.dtype.primitive_bitwidth, 8)
    offsets = gl.convert_layout(offsets, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, target.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    offsets, columns = gl.broadcast(offsets, columns)
    wanted = offsets >= 0
    if DIM < target.shape[1]:
        wanted &= columns < DIM
    copy_async(target, view.base + offsets + (FIRST + columns), wanted)


@gluon.jit
def prefetch_rows(view: View, offsets: gl.tensor, DIM: gl.constexpr, MODE: gl.constexpr) -> None:
    """Two threads have each row."""
    BYTES: gl.constexpr = view.base.dtype.element_ty.primitive_bitwidth // 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [2, 2], [0, 1])
    offsets = gl.convert_layout(offsets, gl.SliceLayout(1, LAYOUT), assert_trivial=True)[:, None]
    halves = gl.arange(0, 2, gl.SliceLayout(0, LAYOUT))[None, :]
    if MODE == 1:
        ptx.prefetch_bulk(
            view.base + offsets + halves * (DIM // 2), gl.where(offsets + halves >= 0, DIM * BYTES // 2, 0)
        )
    else:
        for first in gl.static_range(0, DIM, 256 // BYTES):
            columns = first + halves * (128 // BYTES)
            ptx.prefetch(view.base + offsets + columns, (offsets >= 0) & (columns < DIM))


@gluon.jit
def publish_on_arrival(ring: Ring) -> None:
    """The slot is full once all copies that have been started so far have landed."""
    async_copy.mbarrier_arrive(ring.full.index(slot_of(ring)))
    publish(ring)


@gluon.jit
def gather_into(ring: Ring, view: View, offsets: gl.tensor, FIRST: gl.constexpr, DIM: gl.constexpr) -> None:
    await_empty(ring)
    copy_rows(current(ring), view, offsets, FIRST, DIM)
    publish_on_arrival(ring)


@gluon.jit
def new_staging(view: View, WIDTH: gl.constexpr, GROUPS: gl.constexpr, config: gl.constexpr) -> Staging:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(16, 1, 1, [1, 0])
    rows = gl.allocate_shared_memory(view.base.dtype.element_ty, [config.staged_blocks, config.keys, WIDTH], PLAIN)
    scales: gl.tuple = ()
    for _ in gl.static_range(GROUPS):
        scales += (vectors(gl.float32, config.staged_blocks, config.keys),)
    return Staging(rows, scales)


@gluon.jit
def _slot_for(staging: Staging, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % staging.rows.shape[0]).to(gl.int32)


@gluon.jit
def stage_rows(
    staging: Staging, step: gl.tensor, view: View, offsets: gl.tensor, FIRST: gl.constexpr, DIM: gl.constexpr
) -> None:
    copy_rows(staging.rows.index(_slot_for(staging, step)), view, offsets, FIRST, DIM)


@gluon.jit
def stage_scales(staging: Staging, step: gl.tensor, view: View, offsets: gl.tensor, FIRST_GROUP: gl.constexpr) -> None:
    for group in gl.static_range(len(staging.scales)):
        pointers = view.base + (FIRST_GROUP + group) * view.column_stride + offsets
        copy_async(staging.scales[group].index(_slot_for(staging, step)), pointers, offsets >= 0)


@gluon.jit
def end_stage() -> None:
    """Each step of a loader ends two stages, even if it has nothing left to put in them."""
    async_copy.commit_group()


@gluon.jit
def await_oldest_stage(config: gl.constexpr) -> None:
    async_copy.wait_group(2 * config.staged_blocks - 1)
    sync_partition()


@gluon.jit
def widen(target: gl.shared_memory_descriptor, staging: Staging, step: gl.tensor, config: gl.constexpr) -> None:
    HEIGHT: gl.constexpr = target.shape[0]
    WIDTH: gl.constexpr = target.shape[1]
    GROUPS: gl.constexpr = len(staging.scales)
    COLUMNS: gl.constexpr = min(WIDTH // max(GROUPS, 1), 128)
    ROWS: gl.constexpr = min(128 * config.widened_at_once // COLUMNS, HEIGHT)
    LAYOUT: gl.constexpr = _row_layout(COLUMNS, 8, 16)
    slot = _slot_for(staging, step)
    for row in gl.static_range(0, HEIGHT, ROWS):
        for column in gl.static_range(0, WIDTH, COLUMNS):
            part = staging.rows.index(slot).slice(row, ROWS).slice(column, COLUMNS, dim=1).load(LAYOUT)
            if GROUPS:
                scales = staging.scales[column * GROUPS // WIDTH].index(slot).slice(row, ROWS)
                part = part.to(gl.float32) * scales.load(gl.SliceLayout(1, LAYOUT))[:, None]
            target.slice(row, ROWS).slice(column, COLUMNS, dim=1).store(part.to(target.dtype))


@gluon.jit
def await_widened(rings: gl.tuple, config: gl.constexpr) -> None:
    """For those who multiply. In the loader, the fence would also wait for every copy that is on its way."""
    if config.staged_blocks:
        for index in gl.static_range(len(rings)):
            await_full(rings[index])
        fence_async_shared()


@gluon.jit
def widen_into(ring: Ring, staging: Staging, step: gl.tensor, config: gl.constexpr) -> None:
    await_oldest_stage(config)
    await_empty(ring)
    widen(current(ring), staging, step, config)
    publish(ring)
