"""The interface of FlashAttention-3 (Shah et al., github.com/Dao-AILab/flash-attention), running on tilewise.

docs/adapters.md lists what differs.
"""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import PACKED, Window, check_rank, optional_tensor
from tilewise._api.dense import attention
from tilewise._api.varlen import varlen_attention
from tilewise._problem import FP8_DTYPES
from tilewise.compat._flash import BATCHED, attend_to_cache, heads_first, score_options, split_qkv, with_their_names
from tilewise.compat._packing import locate_tokens, used_first

# The release whose interface this is.
__version__ = "3.0.0"

__all__ = ["flash_attn_func", "flash_attn_qkvpacked_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


@with_their_names()
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`tilewise.attention` on (batch, seq, heads, dim). Each descale is (batch, kv_heads).

    With return_attn_probs it gives the output and the log-sum-exp.
    """
    _refuse(qv, attention_chunk, pack_gqa, sm_margin, num_splits)
    q, k, v = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    found = attention(
        q,
        k,
        v,
        q_scale=_for_each_head("q_descale", q_descale, q.shape[0], q.shape[1]),
        k_scale=k_descale,
        v_scale=v_descale,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **score_options(softmax_scale, causal, window_size, softcap),
    )
    return (found[0].transpose(1, 2), found[1]) if return_attn_probs else found.transpose(1, 2)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv as (batch, seq, 3, heads, dim), or (batch, seq, num_heads_q + 2 * kv_heads, dim)."""
    q, k, v = split_qkv(qkv, num_heads_q)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


@with_their_names()
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`tilewise.varlen_attention` on (tokens, heads, dim). The offsets say all that the two maximum lengths do.

    seqused_q and seqused_k keep only the first tokens of each sequence; the other queries get zeros.
    """
    _refuse(qv, attention_chunk, pack_gqa, sm_margin, num_splits)
    q = _widened("q", q, q_descale, cu_seqlens_q)
    k, v = _widened("k", k, k_descale, cu_seqlens_k), _widened("v", v, v_descale, cu_seqlens_k)
    if seqused_q is not None:
        q_order, cu_seqlens_q = _used_first("seqused_q", cu_seqlens_q, seqused_q, q)
        q = q[q_order]
    if seqused_k is not None:
        k_order, cu_seqlens_k = _used_first("seqused_k", cu_seqlens_k, seqused_k, k)
        k, v = k[k_order], v[k_order]
    options = score_options(softmax_scale, causal, window_size, softcap)
    found = varlen_attention(
        q, k, v, cu_seqlens_q, cu_seqlens_k, deterministic=deterministic, return_lse=return_attn_probs, **options
    )
    if seqused_q is None:
        return found
    restore = q_order.argsort()
    return (found[0][restore], found[1][:, restore]) if return_attn_probs else found[restore]


@with_their_names(block_table="page_table")
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """`tilewise.cached_attention` on (batch, seq, heads, dim), or on (tokens, heads, dim) with cu_seqlens_q.

    With return_softmax_lse it gives the output, the log-sum-exp, and two empty tensors in place of the partial sums.
    """
    _refuse(qv, attention_chunk, pack_gqa, sm_margin)
    if scheduler_metadata is not None:
        raise ValueError("scheduler_metadata plans FlashAttention-3's own kernel; leave it unset")
    _check_new_offsets(cu_seqlens_q, cu_seqlens_k_new, k is not None)
    q = _widened("q", q, q_descale, cu_seqlens_q)
    # FP8 tokens come in the cache's units, and the cache divides what it is given by its scale.
    if isinstance(k, Tensor) and k.dtype in FP8_DTYPES:
        k = _widened("k", k, k_descale, cu_seqlens_q)
    if isinstance(v, Tensor) and v.dtype in FP8_DTYPES:
        v = _widened("v", v, v_descale, cu_seqlens_q)
    out, lse = attend_to_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens,
        q_offsets=cu_seqlens_q,
        block_table=optional_tensor("page_table", page_table),
        cache_rows=cache_batch_idx,
        left_padding=cache_leftpad,
        rotary_interleaved=rotary_interleaved,
        rotary_starts=rotary_seqlens,
        k_scale=k_descale,
        v_scale=v_descale,
        splits=num_splits or None,
        return_lse=return_softmax_lse,
        **score_options(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip
    return out if lse is None else (out, lse, lse.new_empty(0), lse.new_empty(0))


def _refuse(qv: Any, attention_chunk: int, pack_gqa: Any, sm_margin: int, num_splits: int = 1) -> None:
    if qv is not None:
        raise ValueError("qv is not supported; append it to q, and v to k, along the head dim")
    if attention_chunk:
        raise ValueError("attention_chunk is not supported; make each chunk a sequence of flash_attn_varlen_func")
    if pack_gqa is not None:
        raise ValueError("pack_gqa cannot be set, as each kernel has its own way with grouped heads; leave it None")
    if sm_margin:
        raise ValueError("sm_margin is not supported, as the kernels use every multiprocessor; leave it 0")
    if num_splits > 1:
        raise ValueError(f"num_splits is {num_splits}, which only flash_attn_with_kvcache takes; leave it unset")


def _check_new_offsets(q_offsets: Tensor | None, new_offsets: Tensor | None, appending: bool) -> None:
    wanted = q_offsets if appending else None
    if new_offsets is not wanted and (wanted is None or new_offsets is None or not torch.equal(new_offsets, wanted)):
        raise ValueError(
            "cu_seqlens_k_new must equal cu_seqlens_q when k is given, and be None otherwise; pack k and v as q is"
        )


def _for_each_head(name: str, descale: Tensor | None, sequences: int, heads: int) -> Tensor | None:
    if descale is None:
        return None
    if descale.ndim != 2 or descale.shape[0] != sequences or descale.shape[1] == 0 or heads % descale.shape[1]:
        raise ValueError(f"{name} has shape {tuple(descale.shape)}; it must be ({sequences}, kv_heads)")
    return descale[..., None].expand(-1, -1, heads // descale.shape[1]).flatten(1)


def _widened(name: str, x: Tensor, descale: Tensor | None, offsets: Tensor | None) -> Tensor:
    """FP8 tokens as the bfloat16 values that they stand for, since only the dense call takes them as they are."""
    check_rank(name, x, BATCHED if offsets is None else PACKED)
    if x.dtype not in FP8_DTYPES:
        if descale is not None:
            raise ValueError(f"{name}_descale is given, but {name} is {x.dtype}; scales go with FP8 tensors only")
        return x
    sequences = x.shape[0] if offsets is None else offsets.shape[0] - 1
    descale = _for_each_head(f"{name}_descale", descale, sequences, x.shape[-2])
    if descale is None:
        return x.bfloat16()
    by_token = descale[:, None] if offsets is None else descale[locate_tokens(offsets, x.shape[0])[0]]
    return (x.float() * by_token[..., None]).bfloat16()


def _used_first(name: str, offsets: Tensor, used: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    if used.shape != (offsets.shape[0] - 1,):
        raise ValueError(f"{name} has shape {tuple(used.shape)}; it must be ({offsets.shape[0] - 1},)")
    return used_first(offsets, used, tokens.shape[0])
