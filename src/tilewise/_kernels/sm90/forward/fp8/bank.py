"""Keeps a long sum out of the FP8 tensor cores, which cut each addend 13 bits below the sum's first.

A second accumulator in float32 does not fit the registers. So after each run of keys the sum is split in float32: its
first 8 bits go to a tile in shared memory, the bank, and the accumulator starts again from the small remainder.
The split loses nothing. The bank is the tile through which the output leaves later.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import halves_of, per_row
from tilewise._kernels.shared.versions import sync_partition
from tilewise._kernels.sm90.products import accumulator_layout

# More columns at once would spill.
_COLUMNS_AT_ONCE = gl.constexpr(32)


@gluon.jit
def open_bank(bank: gl.shared_memory_descriptor, like: gl.tensor) -> None:
    tma.store_wait(0)
    sync_partition()
    bank.store(gl.zeros_like(like).to(bank.dtype))


@gluon.jit
def deposit(bank: gl.shared_memory_descriptor, factors: gl.tensor, out: gl.tensor) -> gl.tensor:
    """The remainder. `factors` bring what the bank held to the output's maximum."""
    if out.shape[1] <= _COLUMNS_AT_ONCE:
        leading, remainder = ptx.split_fma(bank.load(out.type.layout), per_row(factors, out), out)
        bank.store(leading)
    else:
        HALF: gl.constexpr = out.shape[1] // 2
        left, right = halves_of(out)
        left = deposit(bank.slice(0, HALF, dim=1), factors, _as_accumulator(left))
        right = deposit(bank.slice(HALF, HALF, dim=1), factors, _as_accumulator(right))
        remainder = _as_accumulator(gl.join(left, right).permute([0, 2, 1]).reshape(out.shape))
    return remainder


@gluon.jit
def with_balance(bank: gl.shared_memory_descriptor, factors: gl.tensor, out: gl.tensor) -> gl.tensor:
    return gl.fma(bank.load(out.type.layout).to(gl.float32), per_row(factors, out), out)


@gluon.jit
def _as_accumulator(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, accumulator_layout(x.shape[1], 8), assert_trivial=True)
