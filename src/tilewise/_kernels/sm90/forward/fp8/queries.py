"""Quantises a tile of 16-bit queries where it lies in shared memory, with a scale for each row."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from tilewise._kernels.gluon.rings import Ring, acquire, current
from tilewise._kernels.shared.versions import reinterpret, sync_partition
from tilewise._kernels.sm90.products import ROWS, accumulator_layout, piece_of

_LARGEST_E4M3 = gl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
_LEAST_SCALE = gl.constexpr(torch.finfo(torch.float32).tiny)


@gluon.jit
def quantize_queries(queries: Ring, config: gl.constexpr) -> tuple:
    """The same ring as e4m3 tiles of twice the width, whose first half holds the queries, and the rows' scales."""
    SHAPE: gl.constexpr = [queries.slots.shape[0], ROWS, 2 * config.qk_width]
    slots = reinterpret(queries.slots, gl.float8e4nv, SHAPE, gl.NVMMASharedLayout(128, 8, 2))
    quantized = Ring(slots, queries.full, queries.empty, queries.turn)
    rows = acquire(queries).load(accumulator_layout(config.qk_width)).to(gl.float32)
    scales = gl.maximum(gl.max(gl.abs(rows), 1) * (1 / _LARGEST_E4M3), _LEAST_SCALE)
    sync_partition()
    piece_of(current(quantized), 0, config.qk_width).store((rows * (1.0 / scales)[:, None]).to(gl.float8e4nv))
    fence_async_shared()
    sync_partition()
    return quantized, scales
