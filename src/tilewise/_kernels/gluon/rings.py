"""Rings of shared-memory slots between the loading warp and the warpgroups that compute.

Each side holds a copy of a ring, whose `turn` counts the slots that it has passed since the kernel began, and gives
both the slot and the barrier's phase. Triton puts a barrier over the warpgroup before each `arrive`, and that alone
makes a release safe; a test checks for it.

Every barrier that is made must be passed to a partition. Triton gives the memory of an unused one to other data without
invalidating it, and the GPU then corrupts that data when it switches between processes. A test checks for this too.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewise._kernels.gluon.descriptors import load_tile


class Ring(NamedTuple):
    slots: Any
    full: Any
    empty: Any
    turn: Any


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), count=ARRIVALS)
    return made


@gluon.jit
def tile_buffers(
    descriptor: gl.base_value, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
) -> gl.base_value:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, 1, 1, HEIGHT, WIDTH], descriptor.layout)


@gluon.jit
def matrices(dtype: gl.constexpr, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr) -> gl.base_value:
    """Tiles of 16-bit elements for the tensor cores, which threads fill. They have 64 columns or more."""
    return gl.allocate_shared_memory(dtype, [COUNT, HEIGHT, WIDTH], gl.NVMMASharedLayout(128, 16, 2))


@gluon.jit
def vectors(dtype: gl.constexpr, COUNT: gl.constexpr, LENGTH: gl.constexpr) -> gl.base_value:
    return gl.allocate_shared_memory(dtype, [COUNT, LENGTH], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def new_ring(slots: gl.base_value, COUNT: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    return Ring(slots, barriers(COUNT, WRITERS), barriers(COUNT, READERS), gl.to_tensor(0))


@gluon.jit
def unreleased_ring(slots: gl.base_value, COUNT: gl.constexpr, WRITERS: gl.constexpr) -> Ring:
    """For writers who know by other means that a slot is free."""
    full = barriers(COUNT, WRITERS)
    return Ring(slots, full, full, gl.to_tensor(0))


@gluon.jit
def tile_ring(
    descriptor: gl.base_value,
    COUNT: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    READERS: gl.constexpr,
    WRITERS: gl.constexpr = 1,
) -> Ring:
    return new_ring(tile_buffers(descriptor, COUNT, HEIGHT, WIDTH), COUNT, WRITERS, READERS)


@gluon.jit
def moved(ring: Ring, turns: gl.tensor) -> Ring:
    return Ring(ring.slots, ring.full, ring.empty, ring.turn + turns)


@gluon.jit
def alongside(ring: Ring, leader: Ring) -> Ring:
    """A ring that is filled whenever another is shares its count, which spares a register."""
    return Ring(ring.slots, ring.full, ring.empty, leader.turn)


@gluon.jit
def slot_of(ring: Ring) -> gl.tensor:
    """Unsigned, which saves the sign fix-up of a remainder."""
    return (ring.turn.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(ring: Ring) -> gl.tensor:
    return (ring.turn.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def await_empty(ring: Ring) -> None:
    mbarrier.wait(ring.empty.index(slot_of(ring)), _phase_of(ring) ^ 1)


@gluon.jit
def await_full(ring: Ring) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring)), _phase_of(ring))


@gluon.jit
def await_full_if(ring: Ring, condition: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring)), _phase_of(ring), pred=condition)


@gluon.jit
def publish(ring: Ring) -> None:
    mbarrier.arrive(ring.full.index(slot_of(ring)))


@gluon.jit
def publish_if(ring: Ring, condition: gl.tensor) -> None:
    mbarrier.arrive(ring.full.index(slot_of(ring)), pred=condition)


@gluon.jit
def release(ring: Ring) -> None:
    mbarrier.arrive(ring.empty.index(slot_of(ring)))


@gluon.jit
def release_if(ring: Ring, condition: gl.tensor) -> None:
    """Without a branch, which would make ptxas spill the operands of the products in flight."""
    mbarrier.arrive(ring.empty.index(slot_of(ring)), pred=condition)


@gluon.jit
def as_matrix(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    """TMA's tiles have two more axes, of one element each."""
    return tile if len(tile.shape) == 2 else tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def acquire(ring: Ring) -> gl.shared_memory_descriptor:
    await_full(ring)
    return as_matrix(ring.slots.index(slot_of(ring)))


@gluon.jit
def current(ring: Ring) -> gl.shared_memory_descriptor:
    return ring.slots.index(slot_of(ring))


@gluon.jit
def held_at(tiles: gl.base_value, slot: gl.tensor, step: gl.tensor) -> gl.shared_memory_descriptor:
    """A tile that stays while a loop runs over blocks.

    The shifted step is always 0. Without it, every wgmma descriptor of the tile leaves the loop, and spills.
    """
    return as_matrix(tiles.index(slot + (step >> 30)))


@gluon.jit
def held(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    return held_at(ring.slots, slot_of(ring), step)


@gluon.jit
def expect(ring: Ring, BYTES: gl.constexpr) -> gl.shared_memory_descriptor:
    """The barrier that the copies of these bytes into the slot are to complete."""
    full = ring.full.index(slot_of(ring))
    mbarrier.expect(full, BYTES)
    return full


@gluon.jit
def fill(ring: Ring, descriptor: gl.base_value, corner: gl.tuple, row: gl.tensor) -> None:
    await_empty(ring)
    load_tile(descriptor, corner, row, expect(ring, descriptor.block_type.nbytes), ring.slots.index(slot_of(ring)))


@gluon.jit
def cells(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for integers that one warp tells the others."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 1], mbarrier.MBarrierLayout())


@gluon.jit
def write_cell(room: gl.shared_memory_descriptor, index: gl.tensor, value: gl.tensor, WARPS: gl.constexpr = 1) -> None:
    room.index(index).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [WARPS], [0])))


@gluon.jit
def read_cell(room: gl.shared_memory_descriptor, index: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    return gl.max(room.index(index).load(gl.BlockedLayout([1], [32], [WARPS], [0])), 0)
