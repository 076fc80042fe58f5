"""Tiled attention: the correction that mends the sum mends the output too, so one pass does everything."""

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
        output = output * correction + weights.to(v.dtype) @ v[:, :, start : start + KEYS_PER_BLOCK]
        row_max = new_max
    return (output / row_sum).to(q.dtype)
