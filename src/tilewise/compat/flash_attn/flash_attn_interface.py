"""flash-attn 2's attention calls. docs/adapters.md lists what differs."""

import inspect
from typing import Any

from torch import Tensor

from tilewise._api.arguments import Window
from tilewise._api.dense import attention
from tilewise._api.varlen import varlen_attention
from tilewise.compat._flash import (
    IN_KV,
    IN_QKV,
    constant,
    heads_first,
    infinite_where_keyless,
    score_options,
    split_count,
    unstack,
    with_flash_names,
)
from tilewise.compat._flash_cache import attend_to_cache
from tilewise.compat._wrapping import outside_autocast
from tilewise.compat.flash_attn import _extension, _passes
from tilewise.compat.flash_attn._pages import attend_to_pages, check_paging

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# Private in flash-attn too, but other packages import them from here.
flash_attn_gpu = _extension
_flash_attn_forward = _wrapped_flash_attn_forward = _passes.forward
_flash_attn_backward = _wrapped_flash_attn_backward = _passes.backward
_flash_attn_varlen_forward = _wrapped_flash_attn_varlen_forward = _passes.varlen_forward
_flash_attn_varlen_backward = _wrapped_flash_attn_varlen_backward = _passes.varlen_backward


@with_flash_names()
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`tilewise.attention` on (batch, seq, heads, dim).

    With return_attn_probs it gives the output, the log-sum-exp, and an empty tensor in place of the dropout mask.
    """
    q, k, v = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    found = outside_autocast(attention, q, k, v)(
        q,
        k,
        v,
        dropout_p=dropout_p,
        alibi_slopes=constant(alibi_slopes),
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **score_options(softmax_scale, causal, window_size, softcap),
    )
    return _with_probs(found[0].transpose(1, 2), found[1]) if return_attn_probs else found.transpose(1, 2)


# The packed forms reword errors in their own way.
_dense = inspect.unwrap(flash_attn_func)


@with_flash_names(**IN_KV)
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with kv as (batch, seq, 2, kv_heads, dim)."""
    k, v = unstack("kv", kv, 2, "batch, seq")
    return _dense(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


@with_flash_names(**IN_QKV)
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv as (batch, seq, 3, heads, dim)."""
    q, k, v = unstack("qkv", qkv, 3, "batch, seq")
    return _dense(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


@with_flash_names(cache_lengths="cu_seqlens_k", k_cache="k", v_cache="v")
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`tilewise.varlen_attention` on (tokens, heads, dim). The offsets say all that the two maximum lengths do.

    With block_table, k and v are (pages, page size, kv_heads, dim), and a backward pass raises.
    """
    options = score_options(softmax_scale, causal, window_size, softcap)
    options.update(alibi_slopes=constant(alibi_slopes), return_lse=return_attn_probs)
    check_paging(k, block_table)
    if block_table is None:
        found = outside_autocast(varlen_attention, q, k, v)(
            q, k, v, cu_seqlens_q, cu_seqlens_k, dropout_p=dropout_p, deterministic=deterministic, **options
        )
        return _with_probs(*found) if return_attn_probs else found
    out, lse = attend_to_pages(q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, dropout_p, options)
    return out if lse is None else _with_probs(out, lse)


_varlen = inspect.unwrap(flash_attn_varlen_func)


@with_flash_names(**IN_KV)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with kv as (tokens, 2, kv_heads, dim)."""
    k, v = unstack("kv", kv, 2, "tokens")
    return _varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


@with_flash_names(q_offsets="cu_seqlens", k_offsets="cu_seqlens", **IN_QKV)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with qkv as (tokens, 3, heads, dim)."""
    q, k, v = unstack("qkv", qkv, 3, "tokens")
    return _varlen(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


# This call has no offsets for an error to speak of.
@with_flash_names(return_lse="return_softmax_lse", **{r"without \w+ it": "it"})
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`tilewise.cached_attention` on (batch, seq, heads, dim), with caches of (rows or pages, slots, kv_heads, dim).

    A cache_seqlens of None means that the cache is full.
    """
    options = score_options(softmax_scale, causal, window_size, softcap)
    options.update(
        block_table=block_table,
        cache_rows=cache_batch_idx,
        left_padding=cache_leftpad,
        rotary_interleaved=rotary_interleaved,
        alibi_slopes=constant(alibi_slopes),
        splits=split_count(num_splits),
        return_lse=return_softmax_lse,
    )
    out, lse = attend_to_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, options, is_local=_is_local
    )
    return out if lse is None else (out, infinite_where_keyless(lse))


def _is_local(window: Window, capacity: int) -> bool:
    return any(side is not None and side < capacity for side in window)


def _with_probs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return out, infinite_where_keyless(lse), out.new_empty(0)
