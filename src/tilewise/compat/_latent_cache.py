"""FlashMLA's cache, whose values are the first columns of its keys, read in place in each of its formats."""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import check_rank, flag
from tilewise._api.cached import cached_attention
from tilewise._problem import FP8_DTYPES
from tilewise.compat._packing import check_beside
from tilewise.compat._qv import cached_with_qv
from tilewise.compat._wrapping import forward_only, outside_autocast

# A quantised token: FP8 values, a float32 scale for each quarter of them, and the rotary columns in bfloat16.
_VALUES, _ROTARY = 512, 64
_SCALES_END = _VALUES + 4 * 4
_TOKEN_BYTES = _SCALES_END + 2 * _ROTARY


def checked_cache(name: str, cache: Any, q: Tensor, v_dim: int, is_fp8: Any) -> Tensor:
    """The cache as (pages, kv_heads, page size, width), with any bytes seen as FP8."""
    check_rank(name, cache, "(pages, page size, kv_heads, width)")
    check_beside(name, cache, "q", q)
    if cache.dtype in (torch.uint8, torch.int8):
        cache = cache.view(torch.float8_e4m3fn)
    if is_fp8 is not None and flag("is_fp8_kvcache", is_fp8) != (cache.dtype in FP8_DTYPES):
        raise ValueError(
            f"is_fp8_kvcache is {bool(is_fp8)}, but {name} holds {cache.dtype}; leave is_fp8_kvcache unset"
        )
    if cache.shape[3] != q.shape[3]:
        _check_quantised_tokens(name, cache, q, v_dim)
    return cache.transpose(1, 2)


def _check_quantised_tokens(name: str, cache: Tensor, q: Tensor, v_dim: int) -> None:
    if cache.dtype != torch.float8_e4m3fn or cache.shape[3] != _TOKEN_BYTES:
        raise ValueError(
            f"{name} has tokens of {cache.shape[3]} elements of {cache.dtype}; they must have q's head dim, "
            f"{q.shape[3]}, or be DeepSeek V3.2's {_TOKEN_BYTES} bytes"
        )
    if (q.shape[3], v_dim, q.dtype) != (_VALUES + _ROTARY, _VALUES, torch.bfloat16):
        raise ValueError(
            f"q is {q.dtype} with head dim {q.shape[3]}, and head_dim_v is {v_dim}; {name}'s tokens of "
            f"{_TOKEN_BYTES} bytes need torch.bfloat16, {_VALUES + _ROTARY} and {_VALUES}"
        )
    if cache.stride(3) != 1 or any(step % 4 for step in (*cache.stride()[:3], cache.storage_offset())):
        raise ValueError(f"{name}'s tokens are not runs of bytes that start at a multiple of 4; clone it")


def attend_to_pages(
    q: Tensor, cache: Tensor, v_dim: int, lengths: Tensor | int, descale: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of (batch, heads, queries, dim) against a `checked_cache`."""
    call: Any = cached_attention
    inputs = q, cache, descale
    if cache.shape[3] == q.shape[3]:
        k, v = cache, cache[..., :v_dim]
        options |= {"k_scale": descale, "v_scale": descale}
    elif descale is not None:
        raise ValueError(
            f"descale_k is given, but tokens of {_TOKEN_BYTES} bytes hold their own scales; leave it unset"
        )
    else:
        call, k, v = cached_with_qv, cache[..., _SCALES_END:].view(torch.bfloat16), cache[..., :_VALUES]
        options |= {"qv": q[..., :_VALUES], "v_scale": cache[..., _VALUES:_SCALES_END].view(torch.float32)}
        q = q[..., _VALUES:]
    call = forward_only(outside_autocast(call, q, k), "flash_mla_with_kvcache", *inputs)
    return call(q, k, v, lengths, return_lse=True, **options)


def attend_to_slots(
    q: Tensor, cache: Tensor, v_dim: int, slots: Tensor, descale: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor]:
    """As `attend_to_pages`, with each query's keys as page * page size + offset, in (batch, queries, k).

    Every sequence gets the whole cache, so that a slot is a position.
    """
    batch, (pages, kv_heads, page_size, width) = q.shape[0], cache.shape
    if cache.stride(0) == page_size * cache.stride(2) or pages == 1 or cache.numel() == 0:
        cache = cache.transpose(0, 1).view(1, kv_heads, pages * page_size, width).expand(batch, -1, -1, -1)
    else:
        options["block_table"] = torch.arange(pages, dtype=torch.int32, device=q.device).expand(batch, -1)
    indices = slots[:, None].expand(-1, kv_heads, -1, -1)
    return attend_to_pages(q, cache, v_dim, pages * page_size, descale, indices=indices, causal=False, **options)
