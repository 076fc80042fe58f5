"""FlashAttention-2 (Dao, 2023): the loop carries the output unnormalised, and one division ends it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.ladder._sizes import fp32_tile, padded
from tilewise.ladder._tiles import hide, load_tile, store_tile, strided


@triton.jit
def _normalise_once(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, lengths: tl.tuple, scale: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, DIM)
    query_tile = load_tile(q, rows, columns).to(tl.float32)
    row_max = tl.full([ROWS, 1], -float("inf"), tl.float32)
    row_sum = tl.zeros([ROWS, 1], tl.float32)
    output = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(0, lengths[1], KEYS):
        keys = start + tl.arange(0, KEYS)
        key_tile = load_tile(k, keys, columns).to(tl.float32)
        scores = tl.dot(query_tile, key_tile.T, input_precision="ieee") * scale
        scores = hide(scores, rows, keys, lengths, CAUSAL)
        new_max = tl.maximum(row_max, tl.max(scores, 1)[:, None])
        correction = tl.exp(row_max - new_max)
        weights = tl.exp(scores - new_max)
        row_sum = row_sum * correction + tl.sum(weights, 1)[:, None]
        value_tile = load_tile(v, keys, columns).to(tl.float32)
        output = tl.dot(weights, value_tile, output * correction, input_precision="ieee")
        row_max = new_max
    store_tile(out, rows, columns, output / row_sum)


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    batch, heads, query_count, dim = q.shape
    rows, keys = fp32_tile(dim)
    out = torch.empty_like(q)
    _normalise_once[triton.cdiv(query_count, rows), heads, batch](
        strided(q), strided(k), strided(v), strided(out), (query_count, k.shape[2]), dim**-0.5,
        rows, keys, padded(dim), causal,
        num_warps=4, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip
    return out
