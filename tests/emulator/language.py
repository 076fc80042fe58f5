"""Gluon's names, and the inline PTX, as Python functions."""

from types import SimpleNamespace

import numpy as np
import triton.language as tl

from tests.emulator import narrow
from tests.emulator.machine import Shared
from tests.emulator.values import NUMPY_TYPES, Pointer, Value, raw

# The program that runs, and its count of warps.
current = SimpleNamespace(program=None, warps=None)


def _on_values(function):
    return lambda *arguments: Value(function(*map(raw, arguments)))


def _of_program(name, **fixed):
    return lambda *arguments, **options: getattr(current.program, name)(*arguments, **options, **fixed)


def _nothing(*arguments, **options):
    return None


def _static_assert(condition, message=""):
    assert condition, message


def _multiple_of(x, multiples):
    assert not (raw(x) % max(multiples)).any(), "the compiler is promised an alignment that does not hold"
    return x


def _where(condition, a, b):
    return np.where(condition, *(raw(Value(x)) for x in (a, b)))


def _atomic_add(pointer, amount, sem):
    before = pointer.load()
    pointer.store(before + amount)
    return before


gl = SimpleNamespace(
    **{name: getattr(tl, name) for name in ("int8", "int32", "uint32", "int64", "float16", "float32", "float64")},
    **{name: _on_values(getattr(np, name)) for name in ("abs", "cos", "exp2", "floor", "log", "log2", "sin", "sqrt")},
    **{f"{name}Layout": _nothing for name in ("Blocked", "Slice", "NVMMADistributed", "SwizzledShared", "DotOperand")},
    **{name: getattr(tl, name) for name in ("int16", "bfloat16", "float8e4nv")},
    DistributedLinearLayout=_nothing,
    NVMMASharedLayout=lambda *arguments: "swizzled",
    allocate_shared_memory=Shared.allocate,
    arange=lambda start, stop, layout=None: Value(np.arange(start, stop, dtype=np.int32)),
    associative_scan=lambda x, axis, plus: Value(np.cumsum(raw(x), axis, np.int32)),
    atomic_add=_atomic_add,
    atomic_max=lambda pointer, value, sem: pointer.store(np.fmax(raw(pointer.load()), raw(value))),
    broadcast=lambda a, b: [*map(Value, np.broadcast_arrays(raw(a), raw(b)))],
    cast=lambda x, dtype: Value(x).to(dtype),
    cdiv=lambda a, b: (a + b - 1) // b,
    convert_layout=lambda x, layout, assert_trivial=False: x,
    distributed_type=type(Value.type),
    div_rn=_on_values(np.divide),
    fma=_on_values(lambda a, b, c: np.float64(a) * b + c),
    full=lambda shape, value, dtype, layout: Value(np.full(shape, raw(value), NUMPY_TYPES[dtype])),
    join=_on_values(lambda a, b: np.stack([a, b], -1)),
    load=Pointer.load,
    max=_on_values(np.fmax.reduce),
    maximum=_on_values(np.fmax),
    min=_on_values(np.fmin.reduce),
    minimum=_on_values(np.fmin),
    multiple_of=_multiple_of,
    num_programs=lambda axis: Value(current.program.count),
    num_warps=lambda: current.warps,
    program_id=lambda axis: Value(current.program.index),
    split=lambda x: (x[..., 0], x[..., 1]),
    sqrt_rn=_on_values(np.sqrt),
    static_assert=_static_assert,
    static_range=range,
    store=Pointer.store,
    sum=_on_values(np.sum),
    to_tensor=Value,
    warp_specialize=lambda partitions, warps, registers: current.program.specialize(partitions),
    where=_on_values(_where),
    zeros_like=_on_values(np.zeros_like),
    zeros=lambda shape, dtype, layout: Value(np.zeros(shape, NUMPY_TYPES[dtype])),
)


def _draw(counter, last):
    drawn = counter.load()
    counter.store(0 if drawn >= last else drawn + 1)
    return drawn


# What stands in for a global of a kernel's module, by its name there.
STAND_INS = {
    "gl": gl,
    "tl": gl,
    "mbarrier": SimpleNamespace(
        MBarrierLayout=_nothing,
        init=lambda cell, count: cell.barrier.start(count),
        wait=lambda cell, parity, pred=True: current.program.wait(cell, parity) if pred else None,
        arrive=lambda cell, pred=True: current.program.arrive(cell) if pred else None,
        expect=_of_program("arrive"),
    ),
    "tma": SimpleNamespace(store_wait=_of_program("await_stores")),
    "async_copy": SimpleNamespace(
        commit_group=_of_program("commit_copies"),
        wait_group=_of_program("await_copies"),
        mbarrier_arrive=_of_program("arrive_after_copies"),
    ),
    "copy_async": _of_program("copy"),
    "tma_load": _of_program("load"),
    "tma_store": _of_program("store"),
    "tma_add": _of_program("store", add=True),
    "mma_v2": _on_values(lambda a, b, total: a.astype(np.float32) @ b.astype(np.float32) + total),
    "warpgroup_mma": _of_program("multiply"),
    "warpgroup_mma_wait": _of_program("await_products"),
    "fence_async_shared": _nothing,
    "sync_partition": _nothing,
    "reinterpret": Shared.reinterpret,
    "given": lambda x: x is not None,
    "ptx": SimpleNamespace(
        uniform=lambda x: x,
        pin=lambda x: x,
        pin_index=lambda x: x,
        pin_pairs=lambda x: x,
        draw=_draw,
        await_earlier_kernels=_nothing,
        signal=_of_program("signal"),
        await_signal=_of_program("await_signal"),
        finish_tma_stores=_of_program("await_stores"),
        reciprocal=lambda x: 1.0 / x,
        tanh=_on_values(np.tanh),
        zero_below=_on_values(lambda x, number, threshold: np.where(number < threshold, np.float32(0), x)),
        hide_unless_set=_on_values(lambda scores, words, bits: np.where(words & bits, scores, np.float32(-np.inf))),
        round_codes=_on_values(narrow.round_codes),
        low_bytes=_on_values(lambda x: x.astype(np.uint8).view(narrow.E4M3)),
        rough_maximum=_on_values(np.fmax),
        split_bytes=lambda x: (x.to(tl.int8), (x >> 8).to(tl.int8)),
        split_fma=lambda *operands: map(Value, narrow.split_fma(*map(raw, operands))),
        keep_branch=_nothing,
        any_in_warp=lambda flags, in_a_lane=2: Value(np.any(raw(flags))),
        add_to=lambda pointer, amount: _atomic_add(pointer, amount, None),
    ),
}
