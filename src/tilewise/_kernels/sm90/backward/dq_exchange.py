"""dQ inside the key sweep. Both warpgroups put their dS in shared memory, and each multiplies half of it with the keys.

The halves are added to a float32 sum in global memory by TMA, in whatever order the programs get there. A fence
is dear, so `share` and `stage` leave it to their caller, who needs only one for both.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma

from tilewise._kernels.gluon.descriptors import Port, query_origin
from tilewise._kernels.gluon.rings import Ring, as_matrix, slot_of, tile_buffers, unreleased_ring
from tilewise._kernels.shared.extents import Span
from tilewise._kernels.shared.rowwise import shuffle_columns
from tilewise._kernels.shared.versions import tma_add
from tilewise._kernels.sm90.products import ROWS, blank

# A half is this many queries by this many columns: half the rows at head dim 64, and half the columns at 128.
HALF_SIDE = gl.constexpr(64)


class Exchange(NamedTuple):
    """The ring turns with the stream of queries."""

    ring: Ring
    staging: Any
    port: Port


@gluon.jit
def new_ring(dtype: gl.constexpr, config: gl.constexpr) -> Ring:
    slots = gl.allocate_shared_memory(dtype, [2, config.keys, config.rows], gl.NVMMASharedLayout(128, 16))
    # `share` says why nobody waits for a slot to be empty.
    return unreleased_ring(slots, 2, 2)


@gluon.jit
def new_staging(dq_sum: gl.base_value) -> gl.shared_memory_descriptor:
    return tile_buffers(dq_sum, 2, HALF_SIDE, HALF_SIDE)


@gluon.jit
def share(ring: Ring, d_products: gl.tensor, HALF: gl.constexpr) -> None:
    """The slot is free: this step awaited the other warpgroup's last dS, which it published after reading this one."""
    ring.slots.index(slot_of(ring)).slice(HALF * ROWS, ROWS).store(d_products)


@gluon.jit
def start(ring: Ring, keys: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.base_value:
    """The caller has awaited the slot."""
    d_products = ring.slots.index(slot_of(ring))
    if d_products.shape[1] > HALF_SIDE:
        d_products = d_products.slice(HALF * HALF_SIDE, HALF_SIDE, dim=1)
    else:
        keys = keys.slice(HALF * HALF_SIDE, HALF_SIDE, dim=1)
    return warpgroup_mma(d_products.permute([1, 0]), keys, blank(HALF_SIDE), use_acc=False, is_async=True)


@gluon.jit
def stage(exchange: Exchange, dq: gl.tensor, HALF: gl.constexpr) -> None:
    """Shuffled, its stores are wide, free of bank conflicts, and need no register moved first."""
    tma.store_wait(0)
    as_matrix(exchange.staging.index(HALF)).store(shuffle_columns(dq))


@gluon.jit
def add_staged(exchange: Exchange, span: Span, head: gl.tensor, block: gl.tensor, HALF: gl.constexpr) -> None:
    QUERIES: gl.constexpr = exchange.ring.slots.shape[2]
    first, second, row = query_origin(exchange.port, span, head)
    row += block * QUERIES + HALF * HALF_SIDE % QUERIES
    COLUMN: gl.constexpr = 0 if QUERIES > HALF_SIDE else HALF * HALF_SIDE
    tma_add(exchange.port.descriptor, [first, second, row, COLUMN], exchange.staging.index(HALF))
