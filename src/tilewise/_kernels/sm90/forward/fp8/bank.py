"""Keeps a long sum out of the FP8 tensor cores, which cut each addend 13 bits below the sum's first.

A second accumulator does not fit the registers. So after each run of keys, the sum is added in float32 to a tile in
shared memory, the bank, through which the output leaves later. Where there is room for only 16 bits, the bank keeps a
sum's first 8, and the accumulator goes on from the small remainder. That split loses nothing, but takes three times the
instructions.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewise._kernels.gluon import ptx
from tilewise._kernels.gluon.fragments import halves_of, per_row
from tilewise._kernels.shared.rowwise import shuffle_columns, unshuffle_columns
from tilewise._kernels.shared.versions import reinterpret, sync_partition
from tilewise._kernels.sm90.products import ROWS, accumulator_layout

# Runs of 2048 are 2 to 3% faster, but a mean in v then comes out 3.5% small, not 1.6%.
KEYS_PER_RUN = gl.constexpr(1024)
# More columns at once would spill.
_COLUMNS_AT_ONCE = gl.constexpr(128)


@gluon.constexpr_function
def keeps_remainder(dtype: Any) -> bool:
    return bool(dtype.primitive_bitwidth == 16)


@gluon.jit
def banks_in(staging: gl.shared_memory_descriptor, config: gl.constexpr) -> gl.shared_memory_descriptor:
    """One for each warpgroup. A sum that is not yet divided would overflow float16."""
    dtype: gl.constexpr = gl.float32 if config.wide_bank else gl.bfloat16
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(
        min(128, config.v_width * dtype.primitive_bitwidth // 8), dtype.primitive_bitwidth
    )
    return reinterpret(staging, dtype, [config.groups, ROWS, config.v_width], LAYOUT)


@gluon.jit
def deposit(bank: gl.shared_memory_descriptor, is_first: gl.tensor, factors: gl.tensor, out: gl.tensor) -> gl.tensor:
    """The remainder, if the bank keeps one. `factors` bring what it held to the output's level."""
    if is_first:
        # The last tile's output may still be leaving through it.
        tma.store_wait(0)
        sync_partition()
    if keeps_remainder(bank.dtype):
        if is_first:
            bank.store(gl.zeros_like(out).to(bank.dtype))
        out = _split(bank, factors, out)
    else:
        total = shuffle_columns(out)
        if not is_first:
            total = gl.fma(bank.load(total.type.layout), per_row(factors, total), total)
        bank.store(total)
        # Never read. Any other value would need registers of its own.
        out = _as_accumulator(unshuffle_columns(total))
    return out


@gluon.jit
def _split(bank: gl.shared_memory_descriptor, factors: gl.tensor, out: gl.tensor) -> gl.tensor:
    if out.shape[1] > _COLUMNS_AT_ONCE:
        HALF: gl.constexpr = out.shape[1] // 2
        left, right = halves_of(out)
        left = _split(bank.slice(0, HALF, dim=1), factors, _as_accumulator(left))
        right = _split(bank.slice(HALF, HALF, dim=1), factors, _as_accumulator(right))
        out = _as_accumulator(gl.join(left, right).permute([0, 2, 1]).reshape(out.shape))
    else:
        leading, out = ptx.split_fma(bank.load(out.type.layout), per_row(factors, out), out)
        bank.store(leading)
    return out


@gluon.jit
def with_balance(bank: gl.shared_memory_descriptor, factors: gl.tensor, out: gl.tensor) -> gl.tensor:
    banked = _as_banked(out, bank)
    total = gl.fma(bank.load(banked.type.layout).to(gl.float32), per_row(factors, banked), banked)
    if not keeps_remainder(bank.dtype):
        total = _as_accumulator(unshuffle_columns(total))
    return total


@gluon.jit
def _as_banked(x: gl.tensor, bank: gl.shared_memory_descriptor) -> gl.tensor:
    return x if keeps_remainder(bank.dtype) else shuffle_columns(x)


@gluon.jit
def _as_accumulator(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, accumulator_layout(x.shape[1], 8), assert_trivial=True)
