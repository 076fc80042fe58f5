"""The attention function that each layer of a model calls. It picks the fastest call that says what the mask says."""

from typing import Any

import torch
from torch import Tensor, nn

from tilewise import attention, cached_attention, varlen_attention
from tilewise._api.arguments import autocast
from tilewise.compat._transformers.visibility import Visibility, spans_as_mask

# Models pass all their own keywords down. Of those that this function has no name for, these would change its result.
_NOT_SUPPORTED = {
    "output_attentions": "the weights are never stored",
    "head_mask": "heads are not masked",
    "indices": "keys are not chosen by index",
    "block_indices": "keys are not chosen by index",
    "cache": "the paged cache of continuous batching is not read",
}


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """(batch, heads, seq, dim) in, (batch, seq, heads, dim) out. A mask overrides is_causal and sliding_window."""
    for name in others:
        if name in _NOT_SUPPORTED and others[name] is not None and others[name] is not False:
            raise ValueError(
                f"{name} is set, but with tilewise {_NOT_SUPPORTED[name]}; use attn_implementation='eager'"
            )

    mask, bias = None, position_bias
    if isinstance(attention_mask, Visibility):
        seen = attention_mask
        _check_fit(seen, query, key)
        if seen.in_training is not None and module.training:
            seen = seen.in_training
    else:
        seen = Visibility((query.shape[0], 1, query.shape[2], key.shape[2]))
        if attention_mask is None:
            seen.causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
            seen.window = (sliding_window - 1,) * 2 if isinstance(sliding_window, int) else sliding_window
        elif attention_mask.dtype == torch.bool:
            mask = attention_mask
        else:
            bias = attention_mask if bias is None else bias + attention_mask
    if seen.filled is not None:
        key, value = key[:, :, : seen.filled], value[:, :, : seen.filled]
        bias = None if bias is None else bias[..., : seen.filled]
    options: dict[str, Any] = {
        "causal": seen.causal,
        "window": seen.window,
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
    }

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None or seen.offsets is not None:
        offsets = _packed_offsets(seen, cu_seq_lens_q, cu_seq_lens_k, query.device)
        if mask is None and bias is None:
            return _packed(query, key, value, *offsets, dropout, options), None
        same = _sequence_ids(offsets[0], query)[..., None] == _sequence_ids(offsets[1], key)[..., None, :]
        mask = same if mask is None else mask & same
    elif seen.spans is not None:
        # A model spread over several devices builds its mask on the first.
        spans = seen.spans[0].to(query.device), seen.spans[1].to(query.device)
        if bias is None:
            return _within_spans(query, key, value, *spans, dropout, options), None
        mask = spans_as_mask(spans, key.shape[2])
    elif seen.key_mask is not None:
        mask = seen.key_mask.to(query.device)
    out = attention(query, key, value, mask=mask, bias=bias, dropout_p=dropout, **options)
    return out.transpose(1, 2).contiguous(), None


def _check_fit(seen: Visibility, q: Tensor, k: Tensor) -> None:
    by_row = seen.spans is not None or seen.offsets is not None
    if k.shape[2] != seen.shape[3] or (by_row and q.shape[0] != seen.shape[0]):
        raise ValueError(
            f"attention_mask was built for {seen.shape[0]} rows of {seen.shape[3]} keys, but this layer has "
            f"{q.shape[0]} rows of {k.shape[2]}; pass a mask that covers the cached tokens and the new ones"
        )


def _packed_offsets(
    seen: Visibility, q_offsets: Tensor | None, k_offsets: Tensor | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    if q_offsets is None and k_offsets is None:
        q_offsets = k_offsets = seen.offsets
    if q_offsets is None or k_offsets is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together; pass both")
    if seen.spans is not None or seen.key_mask is not None:
        raise ValueError("cu_seq_lens_q describes a batch without padding; leave out attention_mask")
    return q_offsets.to(device, torch.int32), k_offsets.to(device, torch.int32)


def _sequence_ids(offsets: Tensor, like: Tensor) -> Tensor:
    batch, _, length, _ = like.shape
    tokens = torch.arange(batch * length, dtype=torch.int32, device=like.device)
    return torch.searchsorted(offsets, tokens, right=True).view(batch, 1, length)


def _packed(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor, dropout: float, options: dict[str, Any]
) -> Tensor:
    batch, _, queries, _ = q.shape
    q, k, v = (x.transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    out = varlen_attention(q, k, v, q_offsets, k_offsets, dropout_p=dropout, **options)
    return out.unflatten(0, (batch, queries)).contiguous()


def _within_spans(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, ends: Tensor, dropout: float, options: dict[str, Any]
) -> Tensor:
    """Every query of a row against the keys of its span."""
    inputs = (q, k, v, options["sinks"])
    if not dropout and not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)):
        out = cached_attention(*autocast(q, k, v), ends, left_padding=starts, **options)
        return out.transpose(1, 2).contiguous()
    # The keys between two spans form a sequence with no queries, so that no token has to be moved.
    rows = torch.arange(q.shape[0], dtype=torch.int32, device=q.device)
    q_offsets = torch.stack([rows, rows + 1], 1).flatten() * q.shape[2]
    k_offsets = (torch.stack([starts, ends], 1) + rows[:, None] * k.shape[2]).flatten()
    return _packed(q, k, v, q_offsets, k_offsets, dropout, options)
