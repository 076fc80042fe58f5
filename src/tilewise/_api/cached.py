"""Attention of new tokens against a key-value cache."""

from typing import Any

import torch
from torch import Tensor

from tilewise import _ops
from tilewise._api import arguments
from tilewise._api.arguments import DENSE, PACKED, BackendName, Window, index_tensor, optional_float, optional_tensor
from tilewise._problem import HALF_DTYPES, NewTokens, Options, Tensors

_CACHE = "(rows or pages, kv_heads, slots, dim)"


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
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    batch_invariant: bool = False,
    splits: int | None = None,
    return_lse: bool = False,
    backend: BackendName | None = None,
) -> Any:
    """Attends to a cache, after writing new keys and values to it if they are given. Forward only.

    The score options mean what they mean in `attention`, but `causal` is on by default. Index tensors are int32 and
    stay on the device, so one captured CUDA graph serves any values in them.

    Args:
        q: (batch, heads, queries, dim), or (tokens, heads, dim) with q_offsets.
        k_cache: (rows, kv_heads, capacity, dim), or (pages, kv_heads, page size, dim) with block_table. Any strides;
            q's dtype or FP8.
        v_cache: Like k_cache, with a head dim of its own.
        cache_lengths: The slots in use before this call, left padding included: (sequences,), or one int for all.
            It is not advanced.
        k: New keys, laid out like q, written from slot cache_lengths on. Those past the capacity are dropped when
            cache_lengths is a tensor, and raise when it is an int.
        v: New values, given with k.
        q_offsets: (sequences + 1,). Packs q, k and v, so that each sequence has its own count of new tokens.
        block_table: (rows, pages for each). Slot s of a row lies in page block_table[row, s // page size].
        cache_rows: (sequences,). Each sequence's row of the cache or the block table. The default is its index.
        left_padding: (sequences,). The slots to pass over at the start of each row.
        rotary: (cos, sin), each (at least the capacity, n). Rotates the first 2n elements of q and the new keys
            by the slot that each token is written to.
        rotary_interleaved: Pairs neighbouring elements (GPT-J), not element i with i + n (GPT-NeoX, Llama).
        k_scale: For an FP8 cache, what its elements are multiplied by: a number, (kv_heads,) or
            (sequences, kv_heads). New keys are divided by it. Likewise v_scale.
        batch_invariant: Makes each sequence's output the same, bit for bit, whatever else is in the batch.
        splits: Cuts each sequence's keys into at most this many parts when decoding. By default it is chosen.

    Returns:
        The output, shaped like q with v's head dim, or that and the log-sum-exp: (batch, heads, queries), or
        (heads, tokens) with q_offsets.
    """
    packed = q_offsets is not None
    arguments.check_rank("k_cache", k_cache, _CACHE)
    arguments.check_rank("v_cache", v_cache, _CACHE)
    q = _tokens("q", q, k_cache, packed)
    q_offsets, block_table = index_tensor("q_offsets", q_offsets), optional_tensor("block_table", block_table)
    new = _new_tokens(q, k, v, rotary, k_cache, packed)
    # Packed sequences append as many tokens as they have queries, so there any count but 0 means "some".
    appended = 0 if new is None else new.k.shape[2]
    if splits is not None and not isinstance(splits, int):
        raise TypeError(f"splits is a {type(splits).__name__}; it must be an int, or None to have it chosen")
    if not isinstance(cache_lengths, Tensor):
        sequences = q.shape[0] if q_offsets is None else max(q_offsets.numel() - 1, 0)
        # The longest packed sequence has at least the mean count.
        surely_added = (appended + sequences - 1) // max(sequences, 1) if packed else appended
        _check_room(cache_lengths, surely_added, k_cache, block_table)
        cache_lengths = torch.full((sequences,), cache_lengths, dtype=torch.int32, device=q.device)
    tensors = Tensors(
        q,
        k_cache,
        v_cache,
        sinks=optional_tensor("sinks", sinks),
        alibi_slopes=optional_tensor("alibi_slopes", alibi_slopes),
        q_offsets=q_offsets,
        cache_lengths=cache_lengths.contiguous(),
        cache_rows=index_tensor("cache_rows", cache_rows),
        left_padding=index_tensor("left_padding", left_padding),
        block_table=block_table,
        k_scale=arguments.scale_tensor("k_scale", k_scale, q),
        v_scale=arguments.scale_tensor("v_scale", v_scale, q),
    )
    options = Options(
        bool(causal),
        *arguments.window_sides(window),
        optional_float("scale", scale),
        optional_float("softcap", softcap),
        backend=backend,
        stat_planes=arguments.stat_planes(tensors, return_lse),
        appended=appended,
        batch_invariant=bool(batch_invariant),
        splits=splits,
    )
    if new is not None:
        tensors = Tensors(_ops.append(tensors, options, new, bool(rotary_interleaved)), *tensors[1:])
    out, stats = _ops.attend(tensors, options)
    out = arguments.as_packed(out) if packed else out
    return (out, stats[0, 0] if packed else stats[0]) if return_lse and stats is not None else out


def _tokens(name: str, tokens: Any, cache: Tensor, packed: bool) -> Tensor:
    arguments.check_rank(name, tokens, PACKED if packed else DENSE)
    if (dtype := arguments.autocast_dtype(tokens)) is not None and tokens.is_floating_point():
        # The cache cannot be cast, so the tokens follow it.
        tokens = tokens.to(cache.dtype if cache.dtype in (*HALF_DTYPES, torch.float32, torch.float64) else dtype)
    return arguments.as_batch_of_one(tokens) if packed else tokens


def _new_tokens(q: Tensor, k: Any, v: Any, rotary: Any, cache: Tensor, packed: bool) -> NewTokens | None:
    if k is None and v is None:
        if rotary is not None:
            raise ValueError("rotary turns q and the new keys, but there are none; pass k and v, or rotate q yourself")
        return None
    if k is None or v is None:
        raise ValueError(f"{'k' if k is None else 'v'} is missing; new keys and values are given together")
    k, v = _tokens("k", k, cache, packed), _tokens("v", v, cache, packed)
    if torch.is_grad_enabled() and (k.requires_grad or v.requires_grad):
        arguments.refuse_gradient("cached_attention")
    if rotary is None:
        return NewTokens(k, v, None, None)
    if not isinstance(rotary, (tuple, list)) or len(rotary) != 2 or not all(isinstance(x, Tensor) for x in rotary):
        raise TypeError("rotary must be a pair of tensors, (cos, sin)")
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"rotary needs a new key for each query, but q has {q.shape[2]} and k has {k.shape[2]}")
    return NewTokens(k, v, rotary[0], rotary[1])


def _check_room(length: Any, added: int, cache: Tensor, block_table: Tensor | None) -> None:
    if not isinstance(length, (int, torch.SymInt)):
        raise TypeError(f"cache_lengths is a {type(length).__name__}; it must be an int32 tensor or an int")
    capacity = cache.shape[2] * (block_table.shape[1] if block_table is not None and block_table.ndim == 2 else 1)
    if length < 0 or length + added > capacity:
        raise ValueError(
            f"cache_lengths is {length}, with {added} new tokens, but the cache holds 0 to {capacity}; use a larger one"
        )
