"""The interface of FlashAttention-3 (Shah et al., github.com/Dao-AILab/flash-attention), running on tilewise.

The keyword-only arguments are those that SGLang's fork adds. pack_gqa, sm_margin and scheduler_metadata tune
FlashAttention-3's own kernels, and have no effect. docs/adapters.md lists what differs.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import Window, flag, int_pair, optional_int, required_tensor
from tilewise._api.dense import attention
from tilewise._problem import FP8_DTYPES
from tilewise.compat._combine import flash_attn_combine
from tilewise.compat._descale import for_each_head, widened
from tilewise.compat._flash import (
    IN_QKV,
    heads_first,
    score_options,
    split_count,
    split_qkv,
    window_of,
    with_flash_names,
)
from tilewise.compat._flash_backward import fill_gradients
from tilewise.compat._flash_cache import attend_to_cache
from tilewise.compat._flash_packed import attend_to_packed
from tilewise.compat._qv import check_like_output, dense_with_qv
from tilewise.compat._wrapping import forward_only, outside_autocast, with_their_names

# The release whose interface this is.
__version__ = "3.0.0"

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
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
    call = outside_autocast(attention, q, k, v)
    if qv is not None:
        check_like_output(q.transpose(1, 2), v, qv)
        call = outside_autocast(functools.partial(dense_with_qv, qv=qv.transpose(1, 2)), q, k, v)
        call = forward_only(call, "attention with qv", q, k, v, qv)
    elif q.dtype in FP8_DTYPES:
        call = forward_only(call, "FP8 attention", q, k, v, q_descale, k_descale, v_descale)
    found = call(
        q,
        k,
        v,
        q_scale=None if q_descale is None else for_each_head("q", q, q_descale, q.shape[0], q.shape[1], "q"),
        k_scale=k_descale,
        v_scale=v_descale,
        chunk=_chunk(attention_chunk),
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
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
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
    *,
    page_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`tilewise.varlen_attention` on (tokens, heads, dim). The offsets say all that the two maximum lengths do.

    Tokens whose offsets are None are a batch, (batch, seq, heads, dim). seqused_q and seqused_k keep only the first
    tokens of each sequence; the other queries get zeros. With page_table, k and v are pages that hold seqused_k keys.
    """
    with_lse = flag("return_attn_probs", return_attn_probs) | flag("return_softmax_lse", return_softmax_lse)
    if page_table is not None:
        if seqused_k is None or seqused_q is not None or cu_seqlens_k is not None:
            raise ValueError("page_table takes its lengths from seqused_k; pass that, and no seqused_q or cu_seqlens_k")
        found = _paged(
            q, k, v, qv=qv, cache_seqlens=seqused_k, page_table=page_table, cu_seqlens_q=cu_seqlens_q,
            q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, softmax_scale=softmax_scale, causal=causal,
            window_size=window_size, attention_chunk=attention_chunk, softcap=softcap, return_softmax_lse=with_lse,
            sinks=sinks, out=out,
        )  # fmt: skip
        return found[:2] if with_lse else found
    q = widened("q", q, q_descale, "cu_seqlens_q", cu_seqlens_q)
    k = widened("k", k, k_descale, "cu_seqlens_k", cu_seqlens_k)
    v = widened("v", v, v_descale, "cu_seqlens_k", cu_seqlens_k)
    options = score_options(softmax_scale, causal, window_size, softcap)
    options.update(chunk=_chunk(attention_chunk), sinks=sinks, deterministic=deterministic, return_lse=with_lse)
    result, lse = attend_to_packed(q, k, v, qv, out, (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k), options)
    return result if lse is None else (result, lse)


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
    *,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Any:
    """`tilewise.cached_attention` on (batch, seq, heads, dim), or on (tokens, heads, dim) with cu_seqlens_q.

    cu_seqlens_k_new packs k and v likewise. It is fastest when it is the same tensor as cu_seqlens_q.

    With return_softmax_lse it gives the output, the log-sum-exp, and two empty tensors in place of the partial sums.
    """
    q = widened("q", q, q_descale, "cu_seqlens_q", cu_seqlens_q)
    chunk = _chunk(attention_chunk)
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
        chunk=chunk,
        sinks=sinks,
        splits=split_count(num_splits),
        return_lse=return_softmax_lse,
    )
    result, lse = attend_to_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, options,
        qv=qv,
        out=out,
        q_offsets=cu_seqlens_q,
        new_offsets=cu_seqlens_k_new,
        rotary_starts=rotary_seqlens,
        is_local=None if rotary_cos is None else functools.partial(_is_local, q, max_seqlen_q, chunk),
    )  # fmt: skip
    result = result.contiguous() if out is None else result
    return result if lse is None else (result, lse, lse.new_empty(0), lse.new_empty(0))


_paged = with_their_names(k_cache="k", v_cache="v", cache_seqlens="seqused_k")(flash_attn_with_kvcache)


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, *description: Any, **more: Any
) -> Tensor:
    """An empty int32 tensor to pass as `scheduler_metadata`, from which tilewise's kernels need nothing.

    It takes FlashAttention-3's arguments, and those of vLLM's and SGLang's forks, which name them differently.
    """
    lengths = description[3] if len(description) > 3 else more.get("cache_seqlens")
    return required_tensor("cache_seqlens", lengths).new_empty(0, dtype=torch.int32)


_cached = with_their_names(
    k="k_new", v="v_new", k_cache="k", v_cache="v", cache_seqlens="seqused_k", cache_batch_idx="kv_batch_idx",
    cache_leftpad="leftpad_k", rotary_seqlens="seqlens_rotary",
)(flash_attn_with_kvcache)  # fmt: skip


@with_their_names(**{"^out|out(?= requires)": "out_ (or out)"})
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    out: Tensor | None = None,
    window_size: Window | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The dense, varlen and cached calls in one. Gives the output, the log-sum-exp and two empty tensors.

    out and window_size are the names that it had in the source of flash-attn 2.8.3, which yunchang uses.
    """
    if out is not None and out_ is not None:
        raise ValueError("both out_ and out, its older name, are given; pass only one of them")
    shared: dict[str, Any] = {
        "qv": qv, "q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale,
        "softmax_scale": softmax_scale, "causal": causal, "attention_chunk": attention_chunk, "softcap": softcap,
        "window_size": _either_window(window_size_left, window_size_right, window_size),
    }  # fmt: skip
    for_a_cache = _given(
        k_new=k_new, v_new=v_new, page_table=page_table, kv_batch_idx=kv_batch_idx, leftpad_k=leftpad_k,
        rotary_cos=rotary_cos, rotary_sin=rotary_sin,
    )  # fmt: skip
    not_for_a_cache = _given(cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q)
    if for_a_cache and not_for_a_cache:
        raise ValueError(
            f"{' and '.join(for_a_cache)} cannot go with {' and '.join(not_for_a_cache)}; for a cache, pass k and v "
            "as (rows, slots, kv_heads, dim) with their lengths in seqused_k, and pack q with cu_seqlens_q"
        )
    out = out if out_ is None else out_
    if for_a_cache or (seqused_k is not None and not not_for_a_cache):
        return _cached(
            q, k, v, k_new, v_new, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_seqlens=seqused_k,
            cache_batch_idx=kv_batch_idx, cache_leftpad=leftpad_k, page_table=page_table, cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k_new=cu_seqlens_k_new, max_seqlen_q=max_seqlen_q, rotary_seqlens=seqlens_rotary,
            rotary_interleaved=rotary_interleaved, num_splits=num_splits, return_softmax_lse=True, out=out, **shared,
        )  # fmt: skip
    if not_for_a_cache or cu_seqlens_q is not None or out is not None:
        result, lse = flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k, return_attn_probs=True,
            out=out, **shared,
        )  # fmt: skip
    else:
        result, lse = flash_attn_func(q, k, v, return_attn_probs=True, **shared)
    return result, lse, lse.new_empty(0), lse.new_empty(0)


@with_flash_names(seqused_q="sequed_q", seqused_k="sequed_k")
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
    *,
    causal: bool = False,
    window_size: Window | None = None,
) -> Tensor:
    """Fills dq, dk and dv, and gives an empty tensor in place of each row's dout·out.

    "sequed" is FlashAttention-3's spelling. causal and window_size are older names, as in the forward function.
    """
    window = _either_window(window_size_left, window_size_right, window_size)
    options = score_options(softmax_scale, flag("is_causal", is_causal) | flag("causal", causal), window, softcap)
    options.update(alibi_slopes=None, dropout_p=0.0, deterministic=deterministic)
    fill_gradients(
        dout, q, k, v, out, softmax_lse, (dq, dk, dv), options,
        offsets=(cu_seqlens_q, cu_seqlens_k), used=(sequed_q, sequed_k),
    )  # fmt: skip
    return softmax_lse.new_empty(0)


def _given(**arguments: Any) -> list[str]:
    return [name for name, value in arguments.items() if value is not None]


def _either_window(left: int, right: int, window_size: Window | None) -> Window:
    sides = window_of(left, right)
    if window_size is None:
        return sides
    pair = int_pair("window_size", window_size)
    if sides not in ((-1, -1), pair):
        raise ValueError(
            f"window_size is {pair}, but window_size_left and window_size_right are {sides}; pass one form"
        )
    return pair


def _chunk(attention_chunk: int | None) -> int | None:
    chunk = optional_int("attention_chunk", attention_chunk)
    return None if chunk is None or chunk < 1 else chunk


def _is_local(q: Tensor, max_seqlen_q: int | None, chunk: int | None, window: Window, capacity: int) -> bool:
    """FlashAttention-3 turns off each side that can hide no key, which is sooner than flash-attn 2 does."""
    if chunk is not None:
        return True
    queries = q.shape[1] if q.ndim == 4 else optional_int("max_seqlen_q", max_seqlen_q) or q.shape[0]
    left, right = window
    return (left is not None and left < capacity - 1) or (right is not None and right < queries - 1)
