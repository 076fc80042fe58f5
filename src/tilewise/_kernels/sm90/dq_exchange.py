"""dQ inside the key sweep. Both warpgroups put their dS in shared memory, and each multiplies half of it with the keys.

The halves are added to a float32 sum in global memory by TMA, in whatever order the programs get there. A fence
is dear, so `share` and `stage` leave it to their caller, who needs only one for both.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma, warpgroup_mma

from tilewise._kernels.portable.rowwise import shuffle_columns
from tilewise._kernels.shared.sequences import Span
from tilewise._kernels.shared.versions import tma_add
from tilewise._kernels.sm90.descriptors import Port, origin
from tilewise._kernels.sm90.pipeline import (
    ROWS,
    Ring,
    accumulator_layout,
    as_matrix,
    await_full,
    barriers,
    slot_of,
)

# A half is this many queries by this many columns: half the rows at head dim 64, and half the columns at 128.
HALF_SIDE = gl.constexpr(64)


class Exchange(NamedTuple):
    ring: Ring
    staging: Any
    port: Port


@gluon.jit
def new_ring(dtype: gl.constexpr, config: gl.constexpr) -> Ring:
    slots = gl.allocate_shared_memory(dtype, [2, config.keys, config.rows], gl.NVMMASharedLayout(128, 16))
    full = barriers(2, 2)
    # `share` says why nobody waits for a slot to be empty.
    return Ring(slots, full, full)


@gluon.jit
def share(exchange: Exchange, turn: gl.tensor, d_products: gl.tensor, HALF: gl.constexpr) -> None:
    """The slot is free: `start` awaited the other warpgroup's last dS, which it published after reading this one."""
    exchange.ring.slots.index(slot_of(exchange.ring, turn)).slice(HALF * ROWS, ROWS).store(d_products)


@gluon.jit
def start(exchange: Exchange, turn: gl.tensor, keys: gl.shared_memory_descriptor, HALF: gl.constexpr) -> gl.base_value:
    await_full(exchange.ring, turn)
    d_products = exchange.ring.slots.index(slot_of(exchange.ring, turn))
    if d_products.shape[1] > HALF_SIDE:
        d_products = d_products.slice(HALF * HALF_SIDE, HALF_SIDE, dim=1)
    else:
        keys = keys.slice(HALF * HALF_SIDE, HALF_SIDE, dim=1)
    zeros = gl.zeros([HALF_SIDE, HALF_SIDE], gl.float32, accumulator_layout(HALF_SIDE))
    return warpgroup_mma(d_products.permute([1, 0]), keys, zeros, use_acc=False, is_async=True)


@gluon.jit
def stage(exchange: Exchange, dq: gl.tensor, HALF: gl.constexpr) -> None:
    """Shuffled, each lane's columns lie side by side, and its stores are wide and free of bank conflicts."""
    tma.store_wait(0)
    as_matrix(exchange.staging.index(HALF)).store(shuffle_columns(dq))


@gluon.jit
def add_staged(exchange: Exchange, span: Span, head: gl.tensor, block: gl.tensor, HALF: gl.constexpr) -> None:
    QUERIES: gl.constexpr = exchange.ring.slots.shape[2]
    first, second, row = origin(exchange.port, span.q_row, head, span.q_start, span.q_length)
    row += block * QUERIES + HALF * HALF_SIDE % QUERIES
    COLUMN: gl.constexpr = 0 if QUERIES > HALF_SIDE else HALF * HALF_SIDE
    tma_add(exchange.port.descriptor, [first, second, row, COLUMN], exchange.staging.index(HALF))
