"""A bias that TMA brings into shared memory. It turns with a ring, whose barrier takes one more arrival for it."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon.descriptors import load_tile
from tilewise._kernels.gluon.rings import Ring, as_matrix, expect, slot_of, tile_buffers


class StagedBias(NamedTuple):
    """A slot is queries by keys, whichever of the two a kernel holds."""

    descriptor: Any
    slots: Any


@gluon.jit
def new_staged_bias(descriptor: gl.base_value, SLOTS: gl.constexpr) -> StagedBias:
    return StagedBias(descriptor, tile_buffers(descriptor, SLOTS, descriptor.block_shape[2], descriptor.block_shape[3]))


@gluon.jit
def fill_bias(
    bias: StagedBias, ring: Ring, sequence: gl.tensor, head: gl.tensor, first_query: gl.tensor, first_key: gl.tensor
) -> None:
    """Once the ring's slot is known to be free. `bias` may be None."""
    if bias is not None:
        sizes = bias.descriptor.shape
        corner = (gl.minimum(sequence, sizes[0] - 1), gl.minimum(head, sizes[1] - 1), first_query)
        full = expect(ring, bias.descriptor.block_type.nbytes)
        load_tile(bias.descriptor, corner, 0, full, bias.slots.index(slot_of(ring)), first_key)


@gluon.jit
def staged_rows(bias: StagedBias, ring: Ring, FIRST: gl.constexpr, COUNT: gl.constexpr, BY_KEYS: gl.constexpr) -> tuple:
    """A warpgroup's rows of the ring's slot, laid out like its scores. Without a staged bias the tuple is empty."""
    staged: gl.tuple = ()
    if bias is not None:
        tile = as_matrix(bias.slots.index(slot_of(ring)))
        staged = (tile.slice(FIRST, COUNT, dim=1).permute([1, 0]) if BY_KEYS else tile.slice(FIRST, COUNT),)
    return staged
