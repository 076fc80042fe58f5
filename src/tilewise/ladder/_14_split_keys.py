"""A side rung: Flash-Decoding (Dao et al., 2023).

One query a head makes one program a head, too few to keep memory busy. So the keys are split as well. Each program
attends to its share, and a second kernel merges the shares by the same correction as the loop's.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewise.ladder._sizes import DECODE_TILE, padded
from tilewise.ladder._tiles import hide, load_tile, store_tile, strided

# Two for each of an H100's 132 SMs.
PROGRAMS_WANTED = 264
# A row may see no key of a share. With -inf as its maximum, it would compute -inf minus -inf.
LOWEST = tl.constexpr(-3e38)


@triton.jit
def _attend_to_share(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, outputs: tl.tuple, maxima: tl.tuple, sums: tl.tuple,
    lengths: tl.tuple, scale: tl.tensor, keys_per_share: tl.tensor,
    ROWS: tl.constexpr, KEYS: tl.constexpr, DIM: tl.constexpr, CAUSAL: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(lengths[0], ROWS)
    share = tl.program_id(0) // blocks
    rows = tl.program_id(0) % blocks * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, DIM)
    query_tile = load_tile(q, rows, columns)
    row_max = tl.full([ROWS, 1], LOWEST, tl.float32)
    row_sum = tl.zeros([ROWS, 1], tl.float32)
    output = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(share * keys_per_share, tl.minimum((share + 1) * keys_per_share, lengths[1]), KEYS):
        keys = start + tl.arange(0, KEYS)
        key_tile = load_tile(k, keys, columns)
        scores = tl.dot(query_tile, key_tile.T) * scale
        scores = hide(scores, rows, keys, lengths, CAUSAL)
        new_max = tl.maximum(row_max, tl.max(scores, 1)[:, None])
        correction = tl.exp2(row_max - new_max)
        weights = tl.exp2(scores - new_max)
        row_sum = row_sum * correction + tl.sum(weights, 1)[:, None]
        value_tile = load_tile(v, keys, columns)
        output = tl.dot(weights.to(value_tile.dtype), value_tile, output * correction)
        row_max = new_max
    slots = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    store_tile(outputs, slots, columns, output)
    store_tile(maxima, slots, tl.arange(0, 1), row_max)
    store_tile(sums, slots, tl.arange(0, 1), row_sum)


@triton.jit
def _merge_shares(
    outputs: tl.tuple, maxima: tl.tuple, sums: tl.tuple, out: tl.tuple, slots_per_share: tl.tensor,
    SHARES: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    slots = tl.arange(0, SHARES) * slots_per_share + tl.program_id(0)
    columns = tl.arange(0, DIM)
    row_sum = load_tile(sums, slots, tl.arange(0, 1))
    row_max = tl.where(row_sum == 0, LOWEST, load_tile(maxima, slots, tl.arange(0, 1)))
    correction = tl.exp2(row_max - tl.max(row_max))
    output = tl.sum(load_tile(outputs, slots, columns) * correction, 0) / tl.sum(row_sum * correction)
    store_tile(out, tl.program_id(0) + tl.arange(0, 1), columns, output[None, :])


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, split: bool) -> Tensor:
    batch, heads, query_count, dim = q.shape
    rows, keys = DECODE_TILE
    blocks = triton.cdiv(query_count, rows)
    shares = min(max(PROGRAMS_WANTED // (batch * heads * blocks), 1), 64) if split else 1
    keys_per_share = triton.cdiv(k.shape[2], shares * keys) * keys
    shares = triton.cdiv(k.shape[2], keys_per_share)
    partials = [
        strided(q.new_empty(batch, heads, shares * blocks * rows, width, dtype=torch.float32)) for width in (dim, 1, 1)
    ]
    out = torch.empty_like(q)
    _attend_to_share[shares * blocks, heads, batch](
        strided(q), strided(k), strided(v), *partials, (query_count, k.shape[2]), math.log2(math.e) * dim**-0.5,
        keys_per_share, rows, keys, padded(dim), causal,
        num_warps=4, num_stages=3, enable_fp_fusion=True,
    )  # fmt: skip
    _merge_shares[query_count, heads, batch](
        *partials, strided(out), blocks * rows, padded(shares), padded(dim), enable_fp_fusion=True
    )
    return out
