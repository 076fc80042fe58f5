"""Textbook attention. The matrix of scores goes to memory and back between every two steps."""

import torch
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    query_count, key_count = q.shape[2], k.shape[2]
    scores = (q * q.shape[3] ** -0.5) @ k.mT
    if causal:
        keys = torch.arange(key_count, device=q.device)
        scores.masked_fill_(keys > keys[key_count - query_count :, None], -torch.inf)
    return scores.softmax(3) @ v
