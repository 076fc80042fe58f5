"""FlashAttention-1 (Dao et al., 2022), in the order of its Algorithm 1: one program a head, keys in the outer loop.

Scores never leave the chip. The output, maximum and sum of every query do, once for each block of keys.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.ladder._sizes import fp32_tile, padded
from tilewise.ladder._tiles import hide, load_tile, store_tile, strided


@triton.jit
def _keys_outer(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, out: tl.tuple, maxima: tl.tuple, sums: tl.tuple,
    lengths: tl.tuple, scale: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, DIM)
    only_column = tl.arange(0, 1)
    for start in range(0, lengths[1], KEYS):
        keys = start + tl.arange(0, KEYS)
        key_tile = load_tile(k, keys, columns).to(tl.float32)
        value_tile = load_tile(v, keys, columns).to(tl.float32)
        for first_row in range(0, lengths[0], ROWS):
            rows = first_row + tl.arange(0, ROWS)
            query_tile = load_tile(q, rows, columns).to(tl.float32)
            row_max = load_tile(maxima, rows, only_column)
            row_sum = load_tile(sums, rows, only_column)
            output = load_tile(out, rows, columns)

            scores = tl.dot(query_tile, key_tile.T, input_precision="ieee") * scale
            scores = hide(scores, rows, keys, lengths, CAUSAL)
            new_max = tl.maximum(row_max, tl.max(scores, 1)[:, None])
            correction = tl.exp(row_max - new_max)
            weights = tl.exp(scores - new_max)
            new_sum = row_sum * correction + tl.sum(weights, 1)[:, None]
            output = tl.dot(weights, value_tile, output * (row_sum * correction), input_precision="ieee") / new_sum

            # Several threads read each maximum and sum, and one writes it: all must read before it does.
            tl.debug_barrier()
            store_tile(maxima, rows, only_column, new_max)
            store_tile(sums, rows, only_column, new_sum)
            store_tile(out, rows, columns, output)
        # The next block of keys reads what other threads have just written.
        tl.debug_barrier()


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    batch, heads, query_count, dim = q.shape
    rows, keys = fp32_tile(dim)
    out = torch.zeros_like(q, dtype=torch.float32)
    maxima = out.new_full((batch, heads, query_count, 1), -torch.inf)
    sums = torch.zeros_like(maxima)
    _keys_outer[1, heads, batch](
        strided(q), strided(k), strided(v), strided(out), strided(maxima), strided(sums),
        (query_count, k.shape[2]), dim**-0.5, rows, keys, padded(dim), causal,
        num_warps=4, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip
    return out.to(q.dtype)
