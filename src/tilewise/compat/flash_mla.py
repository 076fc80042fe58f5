"""The interface of FlashMLA (github.com/deepseek-ai/FlashMLA), running on tilewise.

The keyword-only arguments are those that SGLang's fork adds. docs/adapters.md lists what differs.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewise import _ops
from tilewise._api.arguments import PACKED, check_rank, flag, integer, optional_float, required_tensor
from tilewise._api.dense import dense_call
from tilewise._api.merge import merge_attention
from tilewise._api.varlen import varlen_attention
from tilewise._checks import FLOAT_DTYPES
from tilewise._problem import LOG2_E, ONLY_MAX_SCORES
from tilewise.compat._descale import widened
from tilewise.compat._flash import BATCHED, IN_KV, IN_QKV, infinite_where_keyless
from tilewise.compat._latent_cache import attend_to_pages, attend_to_slots, checked_cache
from tilewise.compat._packing import check_beside, check_indices, count_sequences, equal_offsets
from tilewise.compat._wrapping import outside_autocast, with_their_names

# The release whose interface this is.
__version__ = "1.0.0"

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_with_varlen_names = functools.partial(
    with_their_names, q_offsets="cu_seqlens_qo", k_offsets="cu_seqlens_kv", **{"^scale": "softmax_scale"}
)


@dataclass
class FlashMLASchedMeta:
    """Where FlashMLA keeps its schedule. tilewise reads none from it, so it never goes stale."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The `tile_scheduler_metadata` and `num_splits` of `flash_mla_with_kvcache`. As in FlashMLA, it reads nothing."""
    return FlashMLASchedMeta(), None


@with_their_names(
    cache_lengths="cache_seqlens",
    v_cache="k_cache's head_dim_v",
    k_scale="descale_k",
    v_scale="descale_k",
    q_descale="descale_q",
    batch_invariant="enable_batch_invariant",
    **{"^scale": "softmax_scale", ", or choose them with cache_rows": ""},
)
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`tilewise.cached_attention` of (batch, queries, heads, dim) against (pages, page size, kv_heads, width).

    Args:
        k_cache: Tokens as wide as q, in its dtype or FP8, or of 656 bytes. Their first head_dim_v columns are values.
        indices: (batch, queries, k), each page * page size + offset, or -1. They replace block_table and cache_seqlens.
        attn_sink: (heads,). It takes its share of the weights, and stays out of the log-sum-exp.
        extra_k_cache: A second cache, in which each query also sees its extra_indices_in_kvcache.
        topk_length: (batch,), how many of each query's indices count. Likewise extra_topk_length.

    Returns:
        (batch, queries, heads, head_dim_v), and the log-sum-exp, (batch, heads, queries): +inf where no key is seen.
    """
    check_rank("q", q, BATCHED)
    q = widened("q", q, descale_q, "offsets", None).transpose(1, 2)
    v_dim = _value_columns("head_dim_v", head_dim_v, q)
    cache = checked_cache("k_cache", k_cache, q, v_dim, is_fp8_kvcache)
    _check_sink(attn_sink, q)
    options: dict[str, Any] = {"scale": _scale(softmax_scale, q), "batch_invariant": enable_batch_invariant}
    extras = {"extra_indices_in_kvcache": extra_indices_in_kvcache, "extra_topk_length": extra_topk_length}
    if extra_k_cache is None:
        _refuse_without("extra_k_cache", **extras)
    if indices is None:
        _refuse_without("indices", extra_k_cache=extra_k_cache, topk_length=topk_length)
        if block_table is None or cache_seqlens is None:
            raise ValueError("without indices, block_table and cache_seqlens say which keys are seen; pass both")
        options |= {"block_table": block_table, "causal": causal}
        out, lse = attend_to_pages(q, cache, v_dim, cache_seqlens, descale_k, **options)
    else:
        if flag("causal", causal):
            raise ValueError("causal is set, but indices name slots, which have no order; leave later keys out of them")
        rows = q.shape[0], q.shape[2]
        slots = _counted("indices", indices, "topk_length", topk_length, q, rows, "batch, queries")
        out, lse = attend_to_slots(q, cache, v_dim, slots, descale_k, **options)
        if extra_k_cache is not None:
            cache = checked_cache("extra_k_cache", extra_k_cache, q, v_dim, is_fp8_kvcache)
            (name, extra), length = extras.items()
            slots = _counted(name, extra, *length, q, rows, "batch, queries")
            out, lse = merge_attention([(out, lse), _attend_to_extra(q, cache, v_dim, slots, descale_k, **options)])
    return _beside_sink(out, lse, attn_sink).transpose(1, 2).contiguous(), infinite_where_keyless(lse)


_attend_to_extra = with_their_names(k_cache="extra_k_cache")(attend_to_slots)


@with_their_names(k="kv", v="kv's d_v", **{"^scale": "sm_scale"})
def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`tilewise.attention` of (queries, heads, dim) against the chosen rows of (keys, kv_heads, dim).

    Args:
        indices: (queries, kv_heads, k). An entry below 0 or past the keys is empty.
        topk_length: (queries,), how many of each query's indices count.
        return_log2_lse: True gives the two statistics in base 2. False leaves them out.

    Returns:
        (queries, heads, d_v), and each row's largest score and log-sum-exp, both (queries, heads). A row with no key
        has -inf and +inf. attn_sink changes neither.
    """
    check_rank("q", q, PACKED)
    check_rank("kv", kv, PACKED)
    v_dim = _value_columns("d_v", d_v, q)
    _check_sink(attn_sink, q)
    base_two = None if return_log2_lse is None else flag("return_log2_lse", return_log2_lse)
    rows = q.shape[0], kv.shape[1]
    indices = _counted("indices", indices, "topk_length", topk_length, q, rows, "queries, kv_heads")
    q, kv, indices = (x[None].transpose(1, 2) for x in (q, kv, indices))
    call = outside_autocast(_with_largest_scores, q, kv)
    out, lse, largest = call(q, kv, kv[..., :v_dim], indices, _scale(sm_scale, q, "sm_scale"))
    out = _beside_sink(out, lse, attn_sink)[0].transpose(0, 1).contiguous()
    if base_two is False:
        return out, None, None
    statistics = largest, infinite_where_keyless(lse)
    largest, lse = ((x[0].T * LOG2_E if base_two else x[0].T).contiguous() for x in statistics)
    return out, largest, lse


def _with_largest_scores(q: Tensor, k: Tensor, v: Tensor, indices: Tensor, scale: float) -> tuple[Tensor, ...]:
    tensors, options = dense_call(q, k, v, scale=scale, return_lse=True, indices=indices)
    out, stats = _ops.attend(tensors, options._replace(functions=ONLY_MAX_SCORES))
    assert stats is not None
    return out, stats[0], stats[-1].detach()


@_with_varlen_names()
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`tilewise.varlen_attention` on (tokens, heads, dim). It gives the output and the log-sum-exp, (tokens, heads).

    Without is_varlen the offsets only count the sequences, which share the tokens equally.
    """
    if not flag("is_varlen", is_varlen):
        cu_seqlens_qo = _equal_shares("q", q, "cu_seqlens_qo", cu_seqlens_qo)
        cu_seqlens_kv = _equal_shares("k", k, "cu_seqlens_kv", cu_seqlens_kv)
    out, lse = outside_autocast(varlen_attention, q, k, v)(
        q, k, v, cu_seqlens_qo, required_tensor("cu_seqlens_kv", cu_seqlens_kv),
        causal=causal, scale=softmax_scale, dropout_p=dropout_p, deterministic=deterministic, return_lse=True,
    )  # fmt: skip
    return out.contiguous(), lse.T


# The packed forms reword errors in their own ways.
_varlen = inspect.unwrap(flash_attn_varlen_func)


@_with_varlen_names(
    **dict.fromkeys(["q_offsets", "k_offsets", "cu_seqlens_qo", "cu_seqlens_kv"], "cu_seqlens"), **IN_QKV
)
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` with q, k and v side by side in the last dimension."""
    q, k, v = _side_by_side("qkv", qkv, head_dim_qk, 2)
    return _varlen(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, deterministic, is_varlen,
    )  # fmt: skip


@_with_varlen_names(**IN_KV)
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func` with k and v side by side in the last dimension."""
    k, v = _side_by_side("kv", kv, head_dim_qk, 1)
    check_rank("q", q, PACKED)
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"head_dim_qk is {k.shape[2]} but q has head dim {q.shape[2]}; they must be equal")
    return _varlen(
        q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv,
        dropout_p, softmax_scale, causal, deterministic, is_varlen,
    )  # fmt: skip


def _refuse_without(needed: str, **given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} is given without {needed}; pass both or neither")


def _value_columns(name: str, value: Any, q: Tensor) -> int:
    columns = integer(name, value)
    if not 0 < columns <= q.shape[-1]:
        raise ValueError(f"{name} is {columns}; values are columns of the keys, so use 1 to q's {q.shape[-1]}")
    return columns


def _scale(scale: Any, q: Tensor, name: str = "softmax_scale") -> float:
    number = optional_float(name, scale)
    return q.shape[-1] ** -0.5 if number is None else number


def _counted(
    name: str, indices: Any, lengths_name: str, lengths: Any, q: Tensor, rows: tuple[int, int], meaning: str
) -> Tensor:
    """The checked indices, with -1 past each length."""
    check_beside(name, indices, "q", q)
    if indices.dtype != torch.int32:
        raise TypeError(f"{name} is {indices.dtype}; cast it to torch.int32")
    if indices.ndim != 3 or indices.shape[:2] != rows:
        raise ValueError(
            f"{name} has shape {tuple(indices.shape)}; "
            f"for this q and kv it must be ({meaning}, top) = ({rows[0]}, {rows[1]}, top)"
        )
    if lengths is None:
        return indices
    check_indices(lengths_name, lengths, name, indices, rows[0])
    return indices.where(torch.arange(indices.shape[2], device=q.device) < lengths[:, None, None], -1)


def _check_sink(sink: Any, q: Tensor) -> None:
    if sink is None:
        return
    check_beside("attn_sink", sink, "q", q)
    if sink.dtype not in FLOAT_DTYPES or sink.shape != (q.shape[1],):
        raise ValueError(
            f"attn_sink is {sink.dtype} of shape {tuple(sink.shape)}; it must be ({q.shape[1]},), "
            "a float for each head of q"
        )


def _beside_sink(out: Tensor, lse: Tensor, sink: Tensor | None) -> Tensor:
    """`sinks=` would put the sink into the log-sum-exp too, and a large one could not be taken out again."""
    if sink is None:
        return out
    # The clamp keeps NaN from a row with no key whose sink is -inf.
    share = torch.sigmoid(lse.clamp(min=torch.finfo(lse.dtype).min) - sink[:, None])
    return (out * share[..., None]).to(out.dtype)


def _equal_shares(name: str, x: Tensor, offsets_name: str, offsets: Tensor) -> Tensor:
    check_rank(name, x, PACKED)
    sequences = count_sequences(name, x, offsets_name, required_tensor(offsets_name, offsets))
    if x.shape[0] % max(sequences, 1):
        raise ValueError(
            f"is_varlen is off, but the {sequences} sequences of {offsets_name} cannot share {name}'s "
            f"{x.shape[0]} tokens equally; turn it on"
        )
    return equal_offsets(sequences, x.shape[0] // max(sequences, 1), x.device)


def _side_by_side(name: str, joined: Tensor, head_dim_qk: Any, parts_before_v: int) -> tuple[Tensor, ...]:
    check_rank(name, joined, PACKED)
    dim = integer("head_dim_qk", head_dim_qk)
    if not 0 < dim * parts_before_v < joined.shape[2]:
        raise ValueError(f"head_dim_qk is {dim}; it must be positive, and leave some of {name}'s columns for values")
    return joined.split([dim] * parts_before_v + [joined.shape[2] - dim * parts_before_v], 2)
