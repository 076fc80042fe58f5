"""The gathering key source: a warpgroup copies a block row by row, so that its keys may lie anywhere.

A row without an offset is never read, and arrives as zeros. FP8 rows first land in a staging tile, and are
widened from there.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewise._kernels.gluon.lookups import one_each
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
    IN_16_BYTES: gl.constexpr = 128 // target.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = _row_layout(target.shape[1], IN_16_BYTES, 8)
    offsets = gl.convert_layout(offsets, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, target.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    offsets, columns = gl.broadcast(offsets, columns)
    # A call whose rows do not start on 16 bytes never gets here. Triton 3.9 loses track of that, and would not compile.
    offsets = gl.multiple_of(offsets, [IN_16_BYTES, IN_16_BYTES])
    wanted = offsets >= 0
    if DIM < target.shape[1]:
        wanted &= columns < DIM
    copy_async(target, view.base + offsets + (FIRST + columns), wanted)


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
def new_staging(
    view: View, SLOTS: gl.constexpr, WIDTH: gl.constexpr, GROUPS: gl.constexpr, config: gl.constexpr
) -> Staging:
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(16, 1, 1, [1, 0])
    rows = gl.allocate_shared_memory(view.base.dtype.element_ty, [SLOTS, config.keys, WIDTH], PLAIN)
    scales: gl.tuple = ()
    for _ in gl.static_range(GROUPS):
        scales += (vectors(gl.float32, SLOTS, config.keys),)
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
    async_copy.commit_group()


@gluon.jit
def await_stages(BUT_THE_LAST: gl.constexpr) -> None:
    async_copy.wait_group(BUT_THE_LAST)
    sync_partition()


@gluon.jit
def widen(target: gl.shared_memory_descriptor, staging: Staging, step: gl.tensor, config: gl.constexpr) -> None:
    """Patch by patch, to spare registers. Each is read while the one before it is converted."""
    COLUMNS: gl.constexpr = min(target.shape[1] // max(len(staging.scales), 1), 128)
    ROWS: gl.constexpr = min(128 * config.widened_at_once // COLUMNS, target.shape[0])
    DOWN: gl.constexpr = target.shape[0] // ROWS
    PATCHES: gl.constexpr = DOWN * (target.shape[1] // COLUMNS)
    slot = _slot_for(staging, step)
    upcoming = _read_patch(staging, slot, 0, ROWS, 0, COLUMNS)
    for index in gl.static_range(PATCHES):
        patch = upcoming
        if index + 1 < PATCHES:
            upcoming = _read_patch(
                staging, slot, (index + 1) % DOWN * ROWS, ROWS, (index + 1) // DOWN * COLUMNS, COLUMNS
            )
        wide = patch[0].to(gl.float32) * patch[1][:, None] if len(patch) > 1 else patch[0]
        target.slice(index % DOWN * ROWS, ROWS).slice(index // DOWN * COLUMNS, COLUMNS, dim=1).store(
            wide.to(target.dtype)
        )


@gluon.jit
def _read_patch(
    staging: Staging,
    slot: gl.tensor,
    ROW: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMN: gl.constexpr,
    COLUMNS: gl.constexpr,
) -> tuple:
    """Its elements, and then its rows' scales, if any."""
    LAYOUT: gl.constexpr = _row_layout(COLUMNS, 8, 16)
    patch: gl.tuple = (staging.rows.index(slot).slice(ROW, ROWS).slice(COLUMN, COLUMNS, dim=1).load(LAYOUT),)
    if len(staging.scales) > 0:
        scales = staging.scales[COLUMN * len(staging.scales) // staging.rows.shape[2]]
        patch += (scales.index(slot).slice(ROW, ROWS).load(gl.SliceLayout(1, LAYOUT)),)
    return patch


@gluon.jit
def await_widened(rings: gl.tuple, config: gl.constexpr) -> None:
    """For those who multiply. In the loader, the fence would also wait for every copy that is on its way."""
    if config.staged_blocks:
        for index in gl.static_range(len(rings)):
            await_full(rings[index])
        fence_async_shared()


@gluon.jit
def widen_into(ring: Ring, staging: Staging, step: gl.tensor, scales_apart: gl.tuple, config: gl.constexpr) -> None:
    """The loader must end two stages in each step, even if it has nothing left to put in them.

    `scales_apart` is empty, or has slots that get the rows' scales, which are then not applied.
    """
    await_stages(2 * config.staged_blocks - 1)
    await_empty(ring)
    if len(scales_apart) > 0:
        scales_apart[0].index(slot_of(ring)).store(staging.scales[0].index(_slot_for(staging, step)).load(one_each()))
        widen(current(ring), Staging(staging.rows, ()), step, config)
    else:
        widen(current(ring), staging, step, config)
    publish(ring)
