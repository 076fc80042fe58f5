"""Kernels for torch's flash attention operators. They run beneath autograd, on plain tensors.

The diagonal ends at the last query and key, as in the kernels that they replace. torch's `rng_state` carries our seed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewise import _dispatch
from tilewise._api.arguments import as_batch_of_one, as_packed, dropout_seed
from tilewise._api.cached import cached_attention
from tilewise._ops.backward import run_backward, stats_from
from tilewise._ops.routing import torch_ring_is_on
from tilewise._problem import LSE_ONLY, TRAINING_STATS, Options, Saved, Tensors
from tilewise.compat._flash import open_where_negative


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    """Tokens are (batch, seq, heads, dim), or (tokens, heads, dim) with offsets. Only a paged call splits its keys."""
    _check_forward(cum_seq_q, dropout_p, return_debug_mask, seqused_k, alibi_slopes, block_table)
    window, seed = open_where_negative(window_size_left, window_size_right), dropout_seed(dropout_p, query)
    if block_table is not None:
        assert seqused_k is not None
        out, lse = cached_attention(
            query, key.transpose(1, 2), value.transpose(1, 2), seqused_k, q_offsets=cum_seq_q, block_table=block_table,
            causal=is_causal, scale=scale, window=window, return_lse=True,
            batch_invariant=num_splits == 1, splits=num_splits if num_splits and num_splits > 1 else None,
        )  # fmt: skip
    else:
        if seqused_k is not None and cum_seq_q is not None and cum_seq_k is not None:
            cum_seq_q, cum_seq_k = _skipping_unused_keys(cum_seq_q, cum_seq_k, seqused_k)
        tensors = _tensors(query, key, value, cum_seq_q, cum_seq_k, seed)
        options = Options(is_causal, *window, scale, dropout_p=dropout_p, stat_planes=LSE_ONLY)
        out, stats = _dispatch.forward(tensors, options)(tensors)
        assert stats is not None
        out, lse = (out.transpose(1, 2), stats[0]) if cum_seq_q is None else (as_packed(out), stats[0, 0])
    rng_state = query.new_empty(2, dtype=torch.uint64) if seed is None else seed.view(torch.uint64)
    return out, lse, rng_state, query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def _forward_into(out: Tensor, *call: Any, **named: Any) -> Tensor:
    with torch.no_grad():
        found, lse, *_ = _forward(*call, **named)
        if out.shape != found.shape or out.dtype != found.dtype:
            raise ValueError(f"out is {out.dtype} of {tuple(out.shape)}; make it {found.dtype} of {tuple(found.shape)}")
        out.copy_(found)
    return lse


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """In a ring, the output and the log-sum-exp cover more keys than these, and dq is these keys' share."""
    tensors = _tensors(query, key, value, cum_seq_q, cum_seq_k, rng_state.view(torch.int64) if dropout_p else None)
    window = open_where_negative(window_size_left, window_size_right)
    options = Options(is_causal, *window, scale, dropout_p=dropout_p, stat_planes=TRAINING_STATS)
    rows, packed = tensors.q.shape[:3], cum_seq_q is not None
    stats = stats_from(logsumexp.reshape(rows))
    d_lse = None if grad_logsumexp is None else grad_logsumexp.reshape(rows)
    saved = Saved(_heads_first(out, packed), stats, _heads_first(grad_out, packed), d_lse)
    found = run_backward(tensors, options, saved, bias_gradient=False)
    return tuple(as_packed(x) if packed else x.transpose(1, 2) for x in (found[0], found[1], found[2]))


def _sdpa_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    if dropout_p and torch_ring_is_on():
        raise ValueError(
            f"dropout_p is {dropout_p}, but context_parallel keeps one step's seed for the gradients of all; use 0"
        )
    tokens, lengths = [x.transpose(1, 2) for x in (query, key, value)], (query.shape[2], key.shape[2])
    call = (*tokens, None, None, *lengths, dropout_p, is_causal, return_debug_mask)
    out, lse, *rest = _forward(*call, scale=scale)  # type: ignore[arg-type]
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def _sdpa_backward(*call: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """It has the arguments of `_backward`, with the heads before the positions in the first five."""
    found = _backward(*[x.transpose(1, 2) for x in call[:5]], *call[5:], scale=scale)
    return tuple(x.transpose(1, 2) for x in found)


def _check_forward(
    cum_seq_q: Tensor | None,
    dropout_p: float,
    return_debug_mask: bool,
    seqused_k: Tensor | None,
    alibi_slopes: Tensor | None,
    block_table: Tensor | None,
) -> None:
    if return_debug_mask:
        raise ValueError("return_debug_mask is set, but tilewise stores no weights; leave it False")
    if alibi_slopes is not None:
        raise ValueError("alibi_slopes does not reach torch's backward operator; pass it to tilewise.attention")
    if seqused_k is not None and cum_seq_q is None:
        raise ValueError("seqused_k is given without cum_seq_q; pack the queries, or use tilewise.cached_attention")
    if block_table is not None and seqused_k is None:
        raise ValueError("block_table is given without seqused_k; pass each sequence's count of keys")
    if seqused_k is not None and dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}, but seqused_k is for inference; use 0")


def _heads_first(tokens: Tensor, packed: bool) -> Tensor:
    return as_batch_of_one(tokens) if packed else tokens.transpose(1, 2)


def _tensors(
    query: Tensor, key: Tensor, value: Tensor, cum_seq_q: Tensor | None, cum_seq_k: Tensor | None, seed: Tensor | None
) -> Tensors:
    packed = cum_seq_q is not None
    if (cum_seq_k is not None) != packed:
        raise ValueError("only one of cum_seq_q and cum_seq_k is given; pass both, or neither")
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.ndim != (3 if packed else 4):
            layout = "(tokens, heads, dim) with offsets" if packed else "(batch, seq, heads, dim) without offsets"
            raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {layout}")
    q, k, v = (_heads_first(x, packed) for x in (query, key, value))
    q_offsets, k_offsets = (None if x is None else x.contiguous() for x in (cum_seq_q, cum_seq_k))
    return Tensors(q, k, v, dropout_seed=seed, q_offsets=q_offsets, k_offsets=k_offsets)


def _skipping_unused_keys(q_offsets: Tensor, k_offsets: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets in which each sequence's unused keys are a sequence of their own, without queries."""
    if used.dtype != torch.int32 or used.shape != k_offsets[1:].shape:
        raise ValueError(f"seqused_k is {used.dtype} of {tuple(used.shape)}; it must be one int32 for each sequence")
    ends = torch.minimum(k_offsets[:-1] + used.clamp(min=0), k_offsets[1:])
    parted = torch.cat([k_offsets[:1], torch.stack([ends, k_offsets[1:]], 1).flatten()])
    return q_offsets[:, None].expand(-1, 2).flatten()[1:], parted


KERNELS: dict[str, Callable[..., Any]] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
    "_scaled_dot_product_flash_attention": _sdpa_forward,
    "_scaled_dot_product_flash_attention_backward": _sdpa_backward,
}
