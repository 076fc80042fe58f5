"""A write of keys and values to a cache, by slot."""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import check_rank, refuse_gradient, required_tensor, scale_tensor
from tilewise._ops.writes import write
from tilewise._problem import Write


def write_cache(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> None:
    """Writes each token to its slot, in place, and quantises it if the cache holds FP8.

    Args:
        k: (tokens, kv_heads, dim).
        v: (tokens, kv_heads, v_dim). It and v_cache are None for a latent cache, whose keys hold the values.
        k_cache: (pages, kv_heads, page size, dim), as `cached_attention` takes it. A contiguous cache's rows are pages.
        v_cache: Like k_cache, with v's head dim.
        slots: int32 or int64, (tokens,), each page * page size + offset. A token whose slot is -1, or otherwise not in
            the cache, is passed over. Two tokens must not share a slot.
        k_scale: For an FP8 cache, what k is divided by: a number or (kv_heads,). One of (pages, kv_heads, page size) is
            written instead, with the scale that fits each token. Likewise v_scale.
    """
    writes = [_write("k", k, k_cache, k_scale)]
    if v is not None or v_cache is not None or v_scale is not None:
        writes.append(_write("v", v, v_cache, v_scale))
    write(writes, required_tensor("slots", slots))


def _write(name: str, tokens: Any, cache: Any, scale: Any) -> Write:
    check_rank(name, tokens, "(tokens, kv_heads, dim)")
    check_rank(f"{name}_cache", cache, "(pages, kv_heads, page size, dim)")
    write = Write(tokens, cache, None if scale is None else scale_tensor(f"{name}_scale", scale, cache))
    if torch.is_grad_enabled():
        for suffix, tensor in zip(("", "_cache", "_scale"), write, strict=True):
            if tensor is not None and tensor.requires_grad:
                refuse_gradient("write_cache", name + suffix)
    return write
