"""Online softmax (Milakov and Gimelshein, 2018): a row's maximum and sum, found together a block at a time.

Only one block of scores exists at once. A second pass computes them again to weigh the values.
"""

import torch
from torch import Tensor

KEYS_PER_BLOCK = 512


def _scores(q: Tensor, k: Tensor, start: int, causal: bool) -> Tensor:
    query_count, key_count = q.shape[2], k.shape[2]
    scores = (q * q.shape[3] ** -0.5) @ k[:, :, start : start + KEYS_PER_BLOCK].mT
    if causal:
        keys = torch.arange(key_count, device=q.device)
        scores.masked_fill_(keys[start : start + KEYS_PER_BLOCK] > keys[key_count - query_count :, None], -torch.inf)
    return scores


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    row_max = q.new_full((*q.shape[:3], 1), -torch.inf, dtype=wide)
    row_sum = torch.zeros_like(row_max)
    output = torch.zeros_like(q, dtype=wide)
    for start in range(0, k.shape[2], KEYS_PER_BLOCK):
        scores = _scores(q, k, start, causal)
        new_max = torch.maximum(row_max, scores.amax(3, keepdim=True))
        correction = torch.exp(row_max - new_max)
        weights = torch.exp(scores - new_max)
        row_sum = row_sum * correction + weights.sum(3, keepdim=True)
        row_max = new_max
    for start in range(0, k.shape[2], KEYS_PER_BLOCK):
        weights = torch.exp(_scores(q, k, start, causal) - row_max)
        output = output + weights.to(v.dtype) @ v[:, :, start : start + KEYS_PER_BLOCK]
    return (output / row_sum).to(q.dtype)
