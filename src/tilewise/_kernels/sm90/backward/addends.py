"""Subtracts the row statistics in the key sweep by one more step of each product.

There a statistic belongs to a column, so every lane would load a quarter of a block's, and those loads would take a
tenth of shared memory's time. Instead the loading warp cuts each float32 into three bfloat16 that sum to it exactly,
and the tensor cores multiply them with ones. A slot has a row of 16 for each query: four columns for the scores, four
for dP, and zeros.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from tilewise._kernels.gluon.fragments import leading_bits
from tilewise._kernels.sm90.products import ROWS

TO_SCORES, TO_D_WEIGHTS = gl.constexpr(0), gl.constexpr(1)


class Addends(NamedTuple):
    """The ones lie in shared memory too. From registers, ptxas now and then serialises every wgmma."""

    slots: Any
    ones: Any


@gluon.jit
def allocate(SLOTS: gl.constexpr, QUERIES: gl.constexpr) -> Addends:
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(32, 16)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [1, 0])
    slots = gl.allocate_shared_memory(gl.bfloat16, [SLOTS, QUERIES, 16], SWIZZLED)
    for slot in gl.static_range(SLOTS):
        slots.index(slot).store(gl.zeros([QUERIES, 16], gl.bfloat16, LAYOUT))
    ones = gl.allocate_shared_memory(gl.bfloat16, [2, ROWS, 16], SWIZZLED)
    owner = gl.arange(0, 16, gl.SliceLayout(0, LAYOUT))[None, :] >> 2
    for which in gl.static_range(2):
        chosen = gl.where(owner == which, gl.full([ROWS, 16], 1, gl.float32, LAYOUT), 0.0)
        ones.index(which).store(chosen.to(gl.bfloat16))
    return Addends(slots, ones)


@gluon.jit
def write(addends: Addends, slot: gl.tensor, to_scores: gl.tensor, to_d_weights: gl.tensor) -> None:
    """For the loading warp, which owes a fence before the tensor cores read them."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [32, 1], [1, 1], [1, 0])
    BY_QUERY: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    column = gl.arange(0, 8, gl.SliceLayout(0, LAYOUT))[None, :]
    whole = gl.where(
        column >> 2 == TO_SCORES,
        gl.convert_layout(to_scores, BY_QUERY, assert_trivial=True)[:, None],
        gl.convert_layout(to_d_weights, BY_QUERY, assert_trivial=True)[:, None],
    )
    first = leading_bits(whole)
    second = leading_bits(whole - first)
    pieces = gl.where(column & 3 == 2, whole - first - second, 0.0)
    pieces = gl.where(column & 3 == 0, first, gl.where(column & 3 == 1, second, pieces))
    addends.slots.index(slot).slice(0, 8, dim=1).store(pieces.to(gl.bfloat16))


@gluon.jit
def start_adding(addends: Addends, slot: gl.tensor, WHICH: gl.constexpr, pending: gl.base_value) -> gl.base_value:
    """One more group to wait for."""
    return warpgroup_mma(addends.ones.index(WHICH), addends.slots.index(slot).permute([1, 0]), pending, is_async=True)
