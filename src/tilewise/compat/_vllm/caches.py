"""Cuts a layer's cache, which is (pages, kv_heads, page size, key and value), into what tilewise's calls take."""

from typing import Any

import torch
from torch import Tensor

TOKEN_SCALES = "fp8_per_token_head"
FP8_CACHES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
    TOKEN_SCALES: torch.float8_e4m3fn,
}
# A token's two float32 scales follow its value. The rest of these bytes keep the next token aligned.
SCALE_BYTES = 16


def parts_of(kv_cache: Tensor, kind: str, key_dim: int, layer: Any) -> dict[str, Any]:
    """The arguments that name the cache, in `write_cache` and in `cached_attention`."""
    scales = {}
    if kind == TOKEN_SCALES:
        kv_cache, tail = kv_cache[..., :-SCALE_BYTES], kv_cache[..., -SCALE_BYTES:].view(torch.float32)
        scales = {"k_scale": tail[..., 0], "v_scale": tail[..., 1]}
    elif kind in FP8_CACHES:
        scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
    if scales:
        kv_cache = kv_cache.view(FP8_CACHES[kind])
    k_cache, v_cache = kv_cache.split_with_sizes((key_dim, kv_cache.shape[3] - key_dim), 3)
    return {"k_cache": k_cache, "v_cache": v_cache, **scales}
