"""Attention of new tokens against a key-value cache."""

from typing import Any, Literal

import torch
from torch import Tensor

from tilewise import _ops
from tilewise._api import arguments, repeats
from tilewise._api.arguments import (
    DENSE,
    PACKED,
    BackendName,
    Window,
    check_rank,
    flag,
    index_tensor,
    int_pair,
    required_tensor,
    scale_tensor,
)
from tilewise._api.fp8 import with_fp8_weights
from tilewise._checks import check_room
from tilewise._ops.operators import packed_cache_lengths
from tilewise._problem import HALF_DTYPES, NO_STATS, NewTokens, Options, Tensors

_CACHE = "(rows or pages, kv_heads, slots, dim)"
_DENSE_TOKENS, _PACKED_TOKENS = f"{DENSE} without q_offsets", f"{PACKED} with q_offsets"
_DENSE_INDICES, _PACKED_INDICES = "(batch, kv_heads, queries, count)", "(tokens, kv_heads, count) with q_offsets"


def cached_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor | int,
    *,
    k: Tensor | None = None,
    v: Tensor | None = None,
    q_offsets: Tensor | None = None,
    block_table: Tensor | None = None,
    cache_rows: Tensor | None = None,
    left_padding: Tensor | None = None,
    rotary: tuple[Tensor, Tensor] | None = None,
    rotary_interleaved: bool = False,
    causal: bool = True,
    scale: float | None = None,
    window: Window | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    indices: Tensor | None = None,
    parents: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    precision: Literal["fp8_fast"] | None = None,
    batch_invariant: bool = False,
    splits: int | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: BackendName | None = None,
) -> Any:
    """Attends to a cache, after writing new keys and values to it if they are given. Forward only.

    The score options mean what they mean in `attention`, but `causal` is on by default, and chunks are counted
    from the end of the left padding. Index tensors are int32 and stay on the device, so one captured CUDA graph
    serves any values in them.

    Args:
        q: (batch, heads, queries, dim), or (tokens, heads, dim) with q_offsets.
        k_cache: (rows, kv_heads, capacity, dim), or (pages, kv_heads, page size, dim) with block_table. Any strides;
            q's dtype or FP8.
        v_cache: Like k_cache, with a head dim of its own. For latent attention, pass k_cache[..., :512].
        cache_lengths: The slots in use before this call, left padding included: (sequences,), or one int for all.
            It is not advanced.
        k: New keys, laid out like q, written from slot cache_lengths on. Those past the capacity are dropped when
            cache_lengths is a tensor, and raise when it is an int. Packed tokens that would not all fit in one
            row then make the call wait for q_offsets.
        v: New values, given with k.
        q_offsets: (sequences + 1,). Packs q, k and v, so that each sequence has its own count of new tokens.
        block_table: (rows, pages for each). Slot s of a row lies in page block_table[row, s // page size].
        cache_rows: (sequences,). Each sequence's row of the cache or the block table. The default is its index.
        left_padding: (sequences,). The slots to pass over at the start of each row.
        rotary: (cos, sin), each (at least the capacity, n). Rotates the first 2n elements of q and the new keys
            by the slot that each token is written to.
        rotary_interleaved: Pairs neighbouring elements (GPT-J), not element i with i + n (GPT-NeoX, Llama).
        indices: As in `attention`, or (tokens, kv_heads, count) with q_offsets. Positions count from the end of the
            left padding.
        parents: (batch, queries), for a tree of drafts: each one's parent among the earlier ones, or -1. A draft sees
            the cache and its ancestors, and its position follows its depth.
        k_scale: For an FP8 cache, what its elements are multiplied by: a number, (kv_heads,) or
            (sequences, kv_heads). New keys are divided by it. Or one for each token, shaped like the cache's first
            three axes, as `write_cache` fills it. Likewise v_scale.
        precision: "fp8_fast", for prefill from an FP8 cache, quantises q and runs both products in FP8. It needs a
            Hopper GPU. With q_offsets, the sequences that decode stay in 16 bits.
        batch_invariant: Makes each sequence's output the same, bit for bit, whatever else is in the batch.
        splits: Cuts each sequence's keys into at most this many parts when decoding. By default it is chosen.

    Returns:
        The output, shaped like q with v's head dim, or that and the log-sum-exp: (batch, heads, queries), or
        (heads, tokens) with q_offsets.
    """
    key = None
    given: tuple[Any, ...] = (q, k_cache, v_cache, cache_lengths)
    if block_table is not None:
        given += (block_table,)
    if k is not None or v is not None:
        given += (k, v)
    if (
        None is q_offsets is cache_rows is left_padding is rotary is alibi_slopes is sinks
        and None is indices is parents is k_scale is v_scale is precision is out
        and False is return_lse is rotary_interleaved
    ):
        window = None if window is None else int_pair("window", window)
        settings = ("cached", causal, scale, window, chunk, softcap, batch_invariant, splits, backend)
        repeated, key = repeats.attend(settings, given)
        if repeated is not None:
            return repeated
    tensors, options, new, interleaved = cached_call(
        q, k_cache, v_cache, cache_lengths, k, v, q_offsets, block_table, cache_rows, left_padding, rotary,
        rotary_interleaved, causal, scale, window, chunk, softcap, alibi_slopes, sinks, indices, parents, k_scale,
        v_scale, batch_invariant, splits, return_lse, backend, precision,
    )  # fmt: skip
    result = run_call(tensors, options, new, interleaved, out)
    repeats.remember(key, given, tensors, options, new)
    return result


def run_call(tensors: Tensors, options: Options, new: NewTokens | None, interleaved: bool, out: Tensor | None) -> Any:
    """What a public call without gradients returns."""
    target = None if out is None else arguments.checked_out(out, tensors, options)
    if new is None:
        found, stats = _ops.attend(tensors, options, target)
    else:
        found, stats = _ops.append_and_attend(tensors, options, new, interleaved, target)
    if out is None:
        out = found if tensors.q_offsets is None else arguments.as_packed(found)
    if options.stat_planes == NO_STATS or stats is None:
        return out
    return out, stats[0] if tensors.q_offsets is None else stats[0, 0]


def cached_call(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    cache_lengths: Tensor | int,
    k: Tensor | None,
    v: Tensor | None,
    q_offsets: Tensor | None,
    block_table: Tensor | None,
    cache_rows: Tensor | None,
    left_padding: Tensor | None,
    rotary: tuple[Tensor, Tensor] | None,
    rotary_interleaved: bool,
    causal: bool,
    scale: float | None,
    window: Window | None,
    chunk: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    indices: Tensor | None,
    parents: Tensor | None,
    k_scale: Tensor | float | None,
    v_scale: Tensor | float | None,
    batch_invariant: bool,
    splits: int | None,
    return_lse: bool,
    backend: str | None,
    precision: str | None = None,
) -> tuple[Tensors, Options, NewTokens | None, bool]:
    """The arguments of `cached_attention` as the layers below take them. The last is `rotary_interleaved`."""
    packed = q_offsets is not None
    q_offsets = index_tensor("q_offsets", q_offsets) if packed else None
    block_table = None if block_table is None else required_tensor("block_table", block_table)
    check_rank("k_cache", k_cache, _CACHE)
    check_rank("v_cache", v_cache, _CACHE)
    q = _tokens("q", q, k_cache, packed)
    new = None if k is None and v is None and rotary is None else _new_tokens(q, k, v, rotary, k_cache, packed)
    # Packed sequences append as many tokens as they have queries, so there any count but 0 means "some".
    appended = 0 if new is None else new.k.shape[2]
    if isinstance(cache_lengths, Tensor) and cache_lengths.ndim:
        cache_lengths = required_tensor("cache_lengths", cache_lengths).contiguous()
    else:
        cache_lengths = _same_length_for_all(cache_lengths, appended, q, k_cache, q_offsets, block_table)
    sinks = None if sinks is None else required_tensor("sinks", sinks)
    alibi_slopes = None if alibi_slopes is None else required_tensor("alibi_slopes", alibi_slopes)
    cache_rows = None if cache_rows is None else index_tensor("cache_rows", cache_rows)
    left_padding = None if left_padding is None else index_tensor("left_padding", left_padding)
    k_scale = None if k_scale is None else scale_tensor("k_scale", k_scale, q)
    v_scale = None if v_scale is None else scale_tensor("v_scale", v_scale, q)
    parents = None if parents is None else required_tensor("parents", parents)
    if indices is not None:
        check_rank("indices", indices, _PACKED_INDICES if packed else _DENSE_INDICES)
        indices = arguments.as_batch_of_one(indices) if packed else indices
    # By position, since keywords double the cost of making the tuple.
    bias = mask = seed = k_offsets = q_scale = qv = None
    tensors = Tensors(
        q, k_cache, v_cache, bias, sinks, mask, alibi_slopes, seed, q_offsets, k_offsets, cache_lengths, cache_rows,
        left_padding, block_table, q_scale, k_scale, v_scale, qv, indices, parents,
    )  # fmt: skip
    invariant = batch_invariant is not False and flag("batch_invariant", batch_invariant)
    splits = None if splits is None else arguments.integer("splits", splits, "an int, or None to have it chosen")
    dropout_p, deterministic, top_left = 0.0, False, False
    options = arguments.options_of(
        tensors, causal, scale, window, softcap, dropout_p, deterministic, return_lse, backend,
        chunk, top_left, appended, invariant, splits,
    )  # fmt: skip
    if precision is not None:
        if not isinstance(precision, str) or precision != "fp8_fast":
            raise ValueError(f"precision is {precision!r}; with a cache use 'fp8_fast', or None for q's own")
        options = with_fp8_weights(options)
    return tensors, options, new, rotary_interleaved is not False and flag("rotary_interleaved", rotary_interleaved)


def _tokens(name: str, tokens: Any, cache: Tensor, packed: bool) -> Tensor:
    check_rank(name, tokens, _PACKED_TOKENS if packed else _DENSE_TOKENS)
    if (dtype := arguments.autocast_dtype(tokens)) is not None and tokens.is_floating_point():
        # The cache cannot be cast, so the tokens follow it.
        tokens = tokens.to(cache.dtype if cache.dtype in (*HALF_DTYPES, torch.float32, torch.float64) else dtype)
    return arguments.as_batch_of_one(tokens) if packed else tokens


def _new_tokens(q: Tensor, k: Any, v: Any, rotary: Any, cache: Tensor, packed: bool) -> NewTokens:
    if k is None and v is None:
        raise ValueError("rotary turns q and the new keys, but there are none; pass k and v, or rotate q yourself")
    if k is None or v is None:
        raise ValueError(f"{'k' if k is None else 'v'} is missing; new keys and values are given together")
    k, v = _tokens("k", k, cache, packed), _tokens("v", v, cache, packed)
    if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
        arguments.refuse_gradient("cached_attention", "k" if k.requires_grad else "v")
    if rotary is None:
        return NewTokens(k, v, None, None)
    if not isinstance(rotary, (tuple, list)) or len(rotary) != 2:
        raise TypeError("rotary must be a pair of tensors, (cos, sin)")
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"rotary needs a new key for each query, but q has {q.shape[2]} and k has {k.shape[2]}")
    return NewTokens(k, v, required_tensor("rotary[0]", rotary[0]), required_tensor("rotary[1]", rotary[1]))


def _same_length_for_all(
    length: Any, appended: int, q: Tensor, cache: Tensor, q_offsets: Tensor | None, block_table: Tensor | None
) -> Tensor:
    length = arguments.integer("cache_lengths", length, "an int32 tensor or an int")
    capacity = cache.shape[2] * (block_table.shape[1] if block_table is not None and block_table.ndim == 2 else 1)
    check_room(length, appended if q_offsets is None else 0, capacity)
    sequences = q.shape[0] if q_offsets is None else max(q_offsets.numel() - 1, 0)
    # Malformed offsets are left for the checks that follow.
    if length + appended > capacity and sequences and q_offsets is not None and q_offsets.ndim == 1:
        if q_offsets.dtype == torch.int32 and q_offsets.device == q.device:
            return packed_cache_lengths(q_offsets, appended, length, capacity)
    return torch.full((sequences,), length, dtype=torch.int32, device=q.device)
