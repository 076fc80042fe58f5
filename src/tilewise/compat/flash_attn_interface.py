"""The interface of FlashAttention-3 (Shah et al., github.com/Dao-AILab/flash-attention), running on tilewise.

docs/adapters.md lists what differs.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import PACKED, Window, check_rank, flag, optional_int, required_tensor
from tilewise._api.dense import attention
from tilewise._api.merge import merge_attention
from tilewise._api.varlen import varlen_attention
from tilewise._checks import FLOAT_DTYPES
from tilewise._problem import FP8_DTYPES, MAX_HEAD_DIM
from tilewise.compat._descale import for_each_head, widened
from tilewise.compat._flash import (
    IN_QKV,
    check_tokens,
    heads_first,
    score_options,
    split_count,
    split_qkv,
    with_flash_names,
)
from tilewise.compat._flash_cache import attend_to_cache
from tilewise.compat._packing import check_beside, check_indices, count_sequences, used_first
from tilewise.compat._wrapping import forward_only, outside_autocast

# The release whose interface this is.
__version__ = "3.0.0"

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
]


@with_flash_names()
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
    q, k, v = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    _refuse("attention", q, qv, attention_chunk, pack_gqa, sm_margin, num_splits)
    call = outside_autocast(attention, q, k, v)
    if q.dtype in FP8_DTYPES:
        call = forward_only(call, "FP8 attention", q, k, v, q_descale, k_descale, v_descale)
    found = call(
        q,
        k,
        v,
        q_scale=None if q_descale is None else for_each_head("q", q, q_descale, q.shape[0], q.shape[1], "q"),
        k_scale=k_descale,
        v_scale=v_descale,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **score_options(softmax_scale, causal, window_size, softcap),
    )
    return (
        (found[0].transpose(1, 2).contiguous(), found[1]) if return_attn_probs else found.transpose(1, 2).contiguous()
    )


# The packed form rewords errors in its own way.
_dense = inspect.unwrap(flash_attn_func)


@with_flash_names(**IN_QKV)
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
    if qkv.ndim == 4 and q.shape[2] % k.shape[2]:
        raise ValueError(f"num_heads_q is {num_heads_q}, not a multiple of the {k.shape[2]} key heads left in qkv")
    return _dense(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size, attention_chunk, softcap,
        deterministic=deterministic, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


@with_flash_names()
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
    q = widened("q", q, q_descale, "cu_seqlens_q", cu_seqlens_q)
    k = widened("k", k, k_descale, "cu_seqlens_k", cu_seqlens_k)
    v = widened("v", v, v_descale, "cu_seqlens_k", cu_seqlens_k)
    _refuse("varlen_attention", q, qv, attention_chunk, pack_gqa, sm_margin, num_splits)
    if seqused_q is not None:
        q_order, cu_seqlens_q = _used_first("q", q, cu_seqlens_q, seqused_q)
        q = q[q_order]
    if seqused_k is not None:
        k_order, cu_seqlens_k = _used_first("k", k, cu_seqlens_k, seqused_k)
        check_rank("v", v, PACKED)
        if v.shape[0] != k.shape[0]:
            raise ValueError(f"k has {k.shape[0]} tokens and v has {v.shape[0]}; they must be equal")
        k, v = k[k_order], v[k_order]
    options = score_options(softmax_scale, causal, window_size, softcap)
    found = outside_autocast(varlen_attention, q, k, v)(
        q, k, v, cu_seqlens_q, cu_seqlens_k, deterministic=deterministic, return_lse=return_attn_probs, **options
    )
    out, lse = found if return_attn_probs else (found, None)
    if seqused_q is not None:
        restore = q_order.argsort()
        out, lse = out[restore], None if lse is None else lse[:, restore]
    return out.contiguous() if lse is None else (out.contiguous(), lse)


@with_flash_names(block_table="page_table", return_lse="return_softmax_lse")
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

    cu_seqlens_k_new packs k and v likewise. It is fastest when it is the same tensor as cu_seqlens_q.

    With return_softmax_lse it gives the output, the log-sum-exp, and two empty tensors in place of the partial sums.
    """
    q = widened("q", q, q_descale, "cu_seqlens_q", cu_seqlens_q)
    _refuse("cached_attention", q, qv, attention_chunk, pack_gqa, sm_margin)
    if scheduler_metadata is not None:
        raise ValueError("scheduler_metadata plans FlashAttention-3's own kernel; leave it unset")
    # FP8 tokens come in the cache's units, and the cache divides what it is given by its scale.
    if isinstance(k, Tensor) and k.dtype in FP8_DTYPES:
        k = widened("k", k, k_descale, "cu_seqlens_k_new", cu_seqlens_k_new)
    if isinstance(v, Tensor) and v.dtype in FP8_DTYPES:
        v = widened("v", v, v_descale, "cu_seqlens_k_new", cu_seqlens_k_new)
    options = score_options(softmax_scale, causal, window_size, softcap)
    options.update(
        block_table=page_table,
        cache_rows=cache_batch_idx,
        left_padding=cache_leftpad,
        rotary_interleaved=rotary_interleaved,
        k_scale=k_descale,
        v_scale=v_descale,
        splits=split_count(num_splits),
        return_lse=return_softmax_lse,
    )
    out, lse = attend_to_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, options,
        q_offsets=cu_seqlens_q,
        new_offsets=cu_seqlens_k_new,
        rotary_starts=rotary_seqlens,
        is_local=None if rotary_cos is None else functools.partial(_is_local, q, max_seqlen_q),
    )  # fmt: skip
    return out.contiguous() if lse is None else (out.contiguous(), lse, lse.new_empty(0), lse.new_empty(0))


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`tilewise.merge_attention` on (splits, batch, seq, heads, dim) and (splits, batch, seq, heads).

    It gives the output, written to `out` if that is given, and the log-sum-exp, (batch, seq, heads).
    """
    check_beside("lse_partial", lse_partial, "out_partial", required_tensor("out_partial", out_partial))
    if out_partial.ndim != 5 or out_partial.shape[0] == 0 or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            f"out_partial has shape {tuple(out_partial.shape)} and lse_partial {tuple(lse_partial.shape)}; they must "
            "be (splits, batch, seq, heads, dim) and (splits, batch, seq, heads), with at least one split"
        )
    if out_partial.dtype not in FLOAT_DTYPES or lse_partial.dtype != torch.float32:
        raise TypeError(f"out_partial is {out_partial.dtype} and lse_partial {lse_partial.dtype}; cast both to float32")
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype in FLOAT_DTYPES):
        raise TypeError("out_dtype must be torch.float16, torch.bfloat16, torch.float32 or None")
    if out is None:
        out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype)
    check_beside("out", out, "out_partial", out_partial)
    if out.shape != out_partial.shape[1:] or out.dtype not in FLOAT_DTYPES or out_dtype not in (None, out.dtype):
        raise ValueError(
            f"out is {out.dtype} of shape {tuple(out.shape)}; it must be floats in any out_dtype that is given, "
            f"of shape {tuple(out_partial.shape[1:])}, like one split of out_partial"
        )
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient, so it cannot be overwritten; leave it unset")
    merged, lse = merge_attention(list(zip(out_partial.float(), lse_partial, strict=True)))
    # As an attention call's own log-sum-exp, it has its sequence last in memory.
    return out.copy_(merged), lse.transpose(1, 2).contiguous().transpose(1, 2)


def _refuse(
    core_call: str, q: Tensor, qv: Any, attention_chunk: int, pack_gqa: Any, sm_margin: int, num_splits: Any = None
) -> None:
    if qv is not None:
        advice = "qv is not supported; append it to q, and the values to the keys, along the head dim"
        dim = sum(x.shape[-1] for x in (q, qv) if isinstance(x, Tensor) and x.ndim and not x.is_nested)
        if dim > MAX_HEAD_DIM:
            advice += (
                f". That makes {dim}, too wide for the kernels, so then call tilewise.{core_call}(..., backend='torch')"
            )
        raise ValueError(advice)
    if flag("attention_chunk", attention_chunk):
        raise ValueError("attention_chunk is not supported; make each chunk a sequence of flash_attn_varlen_func")
    if pack_gqa is not None:
        raise ValueError("pack_gqa cannot be set, as each kernel has its own way with grouped heads; leave it None")
    if flag("sm_margin", sm_margin):
        raise ValueError("sm_margin is not supported, as the kernels use every multiprocessor; leave it 0")
    if (optional_int("num_splits", num_splits) or 0) > 1:
        raise ValueError(f"num_splits is {num_splits}, which only flash_attn_with_kvcache takes; leave it unset")


def _is_local(q: Tensor, max_seqlen_q: int | None, window: Window, capacity: int) -> bool:
    """FlashAttention-3 turns off each side that can hide no key, which is sooner than flash-attn 2 does."""
    queries = q.shape[1] if q.ndim == 4 else optional_int("max_seqlen_q", max_seqlen_q) or q.shape[0]
    left, right = window
    return (left is not None and left < capacity - 1) or (right is not None and right < queries - 1)


def _used_first(name: str, x: Tensor, offsets: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    offsets_name = f"cu_seqlens_{name}"
    check_tokens(name, x, offsets_name, required_tensor(offsets_name, offsets))
    check_indices(f"seqused_{name}", used, offsets_name, offsets, count_sequences(name, x, offsets_name, offsets))
    return used_first(offsets, used, x.shape[0])
