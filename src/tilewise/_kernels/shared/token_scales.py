"""What a write by slot does to tokens before it casts them, in plain PyTorch."""

import torch
from torch import Tensor

from tilewise._problem import FP8_DTYPES, Write

LEAST_SCALE = torch.finfo(torch.float32).tiny


def divided(write: Write) -> tuple[Tensor, Tensor | None]:
    """The tokens, within the cache's range. If each gets a scale of its own, also those: (tokens, kv_heads, 1)."""
    tokens, cache, scale = write
    if cache.dtype not in FP8_DTYPES:
        return tokens, None
    tokens, limit, own = tokens.float(), torch.finfo(cache.dtype).max, None
    if scale is not None and scale.ndim == 3:
        own = (tokens.abs().amax(2, keepdim=True) * (1 / limit)).clamp(min=LEAST_SCALE)
        tokens = tokens / own
    elif scale is not None:
        tokens = tokens / scale[..., None]
    return tokens.clamp(-limit, limit), own
