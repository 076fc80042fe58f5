"""Rings of shared-memory slots between the loading warp and the warpgroups that compute.

A `turn` counts the fills of a ring since the kernel began, and gives both the slot and the barrier's phase. Triton
puts a barrier over the warpgroup before each `arrive`, and that alone makes a release safe; a test checks for it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from tilewise._kernels.shared.versions import tma_load

# The rows of one warpgroup's wgmma.
ROWS = gl.constexpr(64)


class Ring(NamedTuple):
    slots: Any
    full: Any
    empty: Any


@gluon.constexpr_function
def accumulator_layout(columns: int, operand_bits: int = 16) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // operand_bits])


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
def tile_ring(
    descriptor: gl.base_value, COUNT: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr, READERS: gl.constexpr
) -> Ring:
    return Ring(tile_buffers(descriptor, COUNT, HEIGHT, WIDTH), barriers(COUNT, 1), barriers(COUNT, READERS))


@gluon.jit
def slot_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    """Unsigned, which saves the sign fix-up of a remainder."""
    return (turn.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(ring: Ring, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) // ring.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def await_empty(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.wait(ring.empty.index(slot_of(ring, turn)), _phase_of(ring, turn) ^ 1)


@gluon.jit
def await_full(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.wait(ring.full.index(slot_of(ring, turn)), _phase_of(ring, turn))


@gluon.jit
def publish(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(ring.full.index(slot_of(ring, turn)))


@gluon.jit
def release(ring: Ring, turn: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(slot_of(ring, turn)))


@gluon.jit
def release_if(ring: Ring, turn: gl.tensor, condition: gl.tensor) -> None:
    """Without a branch, which would make ptxas spill the operands of the products in flight."""
    mbarrier.arrive(ring.empty.index(slot_of(ring, turn)), pred=condition)


@gluon.jit
def as_matrix(tile: gl.shared_memory_descriptor) -> gl.shared_memory_descriptor:
    return tile.reshape([tile.shape[2], tile.shape[3]])


@gluon.jit
def acquire(ring: Ring, turn: gl.tensor) -> gl.shared_memory_descriptor:
    await_full(ring, turn)
    return as_matrix(ring.slots.index(slot_of(ring, turn)))


@gluon.jit
def held(ring: Ring, turn: gl.tensor, step: gl.tensor) -> gl.shared_memory_descriptor:
    """A tile that stays while a loop runs over blocks.

    The shifted step is always 0. Without it, every wgmma descriptor of the tile leaves the loop, and spills.
    """
    return as_matrix(ring.slots.index(slot_of(ring, turn) + (step >> 30)))


@gluon.jit
def load_tile(
    descriptor: gl.base_value,
    corner: gl.tuple,
    row: gl.tensor,
    full: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
    COLUMN: gl.constexpr = 0,
) -> None:
    """`row` counts from the `corner` that `descriptors.origin` gave."""
    tma_load(descriptor, [corner[0], corner[1], corner[2] + row, COLUMN], full, target)


@gluon.jit
def fill(ring: Ring, turn: gl.tensor, descriptor: gl.base_value, corner: gl.tuple, row: gl.tensor) -> None:
    slot = slot_of(ring, turn)
    await_empty(ring, turn)
    mbarrier.expect(ring.full.index(slot), descriptor.block_type.nbytes)
    load_tile(descriptor, corner, row, ring.full.index(slot), ring.slots.index(slot))


@gluon.jit
def cells(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for integers that one warp tells the others."""
    return gl.allocate_shared_memory(gl.int32, [COUNT, 1], mbarrier.MBarrierLayout())


@gluon.jit
def write_cell(room: gl.shared_memory_descriptor, index: gl.tensor, value: gl.tensor) -> None:
    room.index(index).store(gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def read_cell(room: gl.shared_memory_descriptor, index: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    return gl.max(room.index(index).load(gl.BlockedLayout([1], [32], [WARPS], [0])), 0)
