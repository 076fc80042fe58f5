"""A side rung: both products in FP8, the simple way. It is a warning, not a kernel to use.

The weights are rounded to FP8, where all under 2^-10 of the row's largest become 0. The output is summed inside the
tensor core, which keeps fewer bits for FP8 than fp32 has. The production kernel avoids both: its second product
stays in 16 bits.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewise import quantize_fp8
from tilewise.ladder._sizes import TENSOR_CORE_TILE, padded
from tilewise.ladder._tiles import hide, store_tile, strided


def _described(x: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(x, [1, 1, rows, columns])


@triton.jit
def _fp8(
    q: tl.tensor_descriptor, k: tl.tensor_descriptor, v: tl.tensor_descriptor, out: tl.tuple,
    scales: tl.tuple, lengths: tl.tuple, scale: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    # The last queries see the most keys. They start first, so that short programs fill the gaps at the end.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    batch, head = tl.program_id(2), tl.program_id(1)
    query_tile = q.load([batch, head, first_row, 0]).reshape(ROWS, DIM)
    flat_head = batch * tl.num_programs(1) + head
    scale *= tl.load(scales[0] + flat_head) * tl.load(scales[1] + flat_head)
    row_max = tl.full([ROWS, 1], -float("inf"), tl.float32)
    row_sum = tl.zeros([ROWS, 1], tl.float32)
    output = tl.zeros([ROWS, DIM], tl.float32)
    seen_by_all = first_row + 1 + lengths[1] - lengths[0] if CAUSAL else lengths[1]
    seen_by_any = tl.minimum(seen_by_all + ROWS - 1, lengths[1])
    bounds = (0, seen_by_all // KEYS * KEYS, seen_by_any)
    # The loop is compiled twice: with no mask for the blocks that every row sees whole, then with one for the rest.
    for masked in tl.static_range(2):
        for start in range(bounds[masked], bounds[masked + 1], KEYS):
            keys = start + tl.arange(0, KEYS)
            key_tile = k.load([batch, head, start, 0]).reshape(KEYS, DIM)
            scores = tl.dot(query_tile, key_tile.T) * scale
            if masked:
                scores = hide(scores, rows, keys, lengths, CAUSAL)
            new_max = tl.maximum(row_max, tl.max(scores, 1)[:, None])
            correction = tl.exp2(row_max - new_max)
            weights = tl.exp2(scores - new_max)
            row_sum = row_sum * correction + tl.sum(weights, 1)[:, None]
            value_tile = v.load([batch, head, 0, start]).reshape(DIM, KEYS).T
            output = tl.dot(weights.to(value_tile.dtype), value_tile, output * correction)
            row_max = new_max
    store_tile(out, rows, tl.arange(0, DIM), output / row_sum * tl.load(scales[2] + flat_head))


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    batch, heads, query_count, dim = q.shape
    rows, keys = TENSOR_CORE_TILE
    width = padded(dim, least=32)
    out = torch.empty_like(q)
    (q, q_scale), (k, k_scale), (v, v_scale) = (quantize_fp8(x.contiguous(), per="head") for x in (q, k, v))
    # FP8 tensor cores want the summed axis contiguous, which for v is the keys. TMA wants rows on 16 bytes.
    v = v.new_empty(batch, heads, dim, triton.cdiv(k.shape[2], 16) * 16)[..., : k.shape[2]].copy_(v.mT)
    _fp8[triton.cdiv(query_count, rows), heads, batch](
        _described(q, rows, width), _described(k, keys, width), _described(v, width, keys), strided(out),
        (q_scale, k_scale, v_scale), (query_count, k.shape[2]), math.log2(math.e) * dim**-0.5,
        rows, keys, width, causal,
        num_warps=8, num_stages=3, enable_fp_fusion=True,
    )  # fmt: skip
    return out
