"""Both products take 16-bit operands, which puts them on the tensor cores. Their sums stay in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.ladder._sizes import TENSOR_CORE_TILE, padded
from tilewise.ladder._tiles import hide, load_tile, store_tile, strided


@triton.jit
def _tensor_cores(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, lengths: tl.tuple, scale: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, DIM)
    query_tile = load_tile(q, rows, columns)
    row_max = tl.full([ROWS, 1], -float("inf"), tl.float32)
    row_sum = tl.zeros([ROWS, 1], tl.float32)
    output = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(0, lengths[1], KEYS):
        keys = start + tl.arange(0, KEYS)
        key_tile = load_tile(k, keys, columns)
        scores = tl.dot(query_tile, key_tile.T) * scale
        scores = hide(scores, rows, keys, lengths, CAUSAL)
        new_max = tl.maximum(row_max, tl.max(scores, 1)[:, None])
        correction = tl.exp(row_max - new_max)
        weights = tl.exp(scores - new_max)
        row_sum = row_sum * correction + tl.sum(weights, 1)[:, None]
        value_tile = load_tile(v, keys, columns)
        output = tl.dot(weights.to(value_tile.dtype), value_tile, output * correction)
        row_max = new_max
    store_tile(out, rows, columns, output / row_sum)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    batch, heads, query_count, dim = q.shape
    rows, keys = TENSOR_CORE_TILE
    out = torch.empty_like(q)
    _tensor_cores[triton.cdiv(query_count, rows), heads, batch](
        strided(q), strided(k), strided(v), strided(out), (query_count, k.shape[2]), dim**-0.5,
        rows, keys, padded(dim), causal,
        num_warps=8, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip
    return out
