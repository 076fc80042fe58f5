"""The attention function that each layer of a model calls. It picks the fastest call that says what the mask says."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from tilewise import attention, cached_attention, flex_attention, varlen_attention
from tilewise._api.arguments import autocast
from tilewise.compat._transformers import packing, separation
from tilewise.compat._transformers.chosen_keys import ChosenKeys, attend_to_chosen
from tilewise.compat._transformers.first_prompt import compile_with_decoding
from tilewise.compat._transformers.function_mask import FunctionMask
from tilewise.compat._transformers.paged_layer import attend_paged, is_paged
from tilewise.compat._transformers.towers import OWN_OFFSETS
from tilewise.compat._transformers.visibility import UNPADDED_CAUSAL, Visibility, spans_as_mask

# Models pass all their own keywords down. Of those that this function has no name for, these would change its result.
_NOT_SUPPORTED = {
    "output_attentions": "the weights are never stored",
    "head_mask": "heads are not masked",
    "block_indices": "keys are chosen one by one, not by block",
    "sinks": "a sink belongs to a head, not to a token",
}


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Visibility | FunctionMask | ChosenKeys | Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    is_causal: bool | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    position_ids: Tensor | None = None,
    indices: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """(batch, heads, seq, dim) in, (batch, seq, heads, dim) out. A mask overrides is_causal.

    As with sdpa, only a mask makes a window. The keyword sliding_window is for flash-attn, which gets no such mask.
    """
    for name in others:
        if name in _NOT_SUPPORTED and others[name] is not None and others[name] is not False:
            raise ValueError(
                f"{name} is set, but with tilewise {_NOT_SUPPORTED[name]}; use attn_implementation='eager'"
            )

    options: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if is_paged(others):
        _refuse_beside_pages(
            attention_mask=attention_mask, position_bias=position_bias, indices=indices, dropout=dropout or None
        )
        return attend_paged(module, query, key, value, (cu_seq_lens_q, cu_seq_lens_k), options, others), None
    if others.get("cache") is not None:
        raise ValueError("cache is set without the slots to write to; leave it out, or call generate_batch")
    if isinstance(attention_mask, ChosenKeys):
        return attend_to_chosen(query, key, value, attention_mask.indices, None, position_bias, dropout, options), None
    if indices is not None and not isinstance(attention_mask, Tensor):
        raise ValueError("indices is set without the mask that its indexer read; use attn_implementation='eager'")

    mask, bias, by_function = None, position_bias, None
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    if isinstance(attention_mask, FunctionMask) and not attention_mask.fits(query, key):
        attention_mask = attention_mask.full() if attention_mask.read is None else attention_mask.read
    if isinstance(attention_mask, FunctionMask):
        by_function = attention_mask
        seen = Visibility(by_function.shape, dropped=by_function.outline.dropped)
    elif isinstance(attention_mask, Visibility):
        seen, causal = attention_mask, attention_mask.causal
        _check_fit(seen, query, key)
        if seen.in_training is not None and module.training:
            seen = seen.in_training
    else:
        # Learned queries may come as one row for the whole batch.
        if query.shape[0] == 1 and key.shape[0] != 1:
            query = query.expand(key.shape[0], -1, -1, -1)
        seen = Visibility((query.shape[0], 1, query.shape[2], key.shape[2]))
        if attention_mask is None:
            seen.causal = causal
        elif attention_mask.dtype == torch.bool:
            mask = attention_mask
        else:
            bias = attention_mask if bias is None else bias + attention_mask
    if seen.filled is not None:
        key, value = key[:, :, : seen.filled], value[:, :, : seen.filled]
        bias = None if bias is None else bias[..., : seen.filled]
    options |= {"causal": seen.causal, "window": seen.window, "chunk": seen.chunk}

    starts_cache = others.get("use_cache") and query.shape[2] > 1 and not dropout
    q_offsets = k_offsets = seen.offsets
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if hasattr(module, OWN_OFFSETS) or packing.attends_within_text(module, causal, seen.keys_are_queries):
            q_offsets, k_offsets = packing.given_offsets(seen, cu_seq_lens_q, cu_seq_lens_k)
    elif position_ids is not None and q_offsets is None and key.shape[2] == position_ids.shape[-1]:
        outline = _outline(attention_mask)
        if outline is not None and packing.may_restart(outline, position_ids):
            # A traced call cannot ask whether the positions restart, so it needs a route that is right either way.
            compiled = torch.compiler.is_dynamo_compiling() and not dropout and bias is None and mask is None
            if compiled or (by_function is not None and is_tracing(position_ids)):
                by_function = separation.by_positions(by_function, outline, position_ids, query.device)
            else:
                q_offsets = k_offsets = packing.offsets_from_positions(outline, position_ids)

    if by_function is not None:
        if q_offsets is not None and k_offsets is not None:
            by_function = separation.by_offsets(by_function, q_offsets, k_offsets, query, key)
        if not dropout and bias is None:
            return _by_blocks(query, key, value, by_function, scaling, softcap, s_aux), None
        mask = by_function.full()
    elif q_offsets is not None and k_offsets is not None:
        offsets = packing.as_layer_counts(q_offsets, k_offsets, seen, query.device)
        if mask is None and bias is None:
            return _packed(query, key, value, *offsets, dropout, options), None
        same = packing.same_sequence(offsets, query, key)
        mask = same if mask is None else mask & same
    elif seen.spans is not None:
        # A model spread over several devices builds its mask on the first.
        spans = seen.spans[0].to(query.device), seen.spans[1].to(query.device)
        if bias is None:
            if starts_cache:
                within = functools.partial(_within_spans, starts=spans[0], ends=spans[1], dropout=0.0, options=options)
                compile_with_decoding("spans", within, query, key, value)
            return _within_spans(query, key, value, *spans, dropout, options), None
        if seen.chunk is not None:
            raise ValueError("position_bias is set beside chunks and left padding; use attn_implementation='eager'")
        mask = spans_as_mask(spans, key.shape[2])
    elif seen.key_mask is not None:
        mask = seen.key_mask.to(query.device)
    if indices is not None:
        return attend_to_chosen(query, key, value, indices, mask, bias, dropout, options), None
    if starts_cache and mask is None and bias is None:
        compile_with_decoding("dense", functools.partial(attention, **options), query, key, value)
    out = attention(query, key, value, mask=mask, bias=bias, dropout_p=dropout, **options)
    return out.transpose(1, 2).contiguous(), None


def _refuse_beside_pages(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is set, but tilewise takes none in continuous batching; use generate")


def _check_fit(seen: Visibility, q: Tensor, k: Tensor) -> None:
    by_row = seen.spans is not None or seen.offsets is not None
    if k.shape[2] != seen.shape[3] or (by_row and q.shape[0] != seen.shape[0]):
        raise ValueError(
            f"attention_mask was built for {seen.shape[0]} rows of {seen.shape[3]} keys, but this layer has "
            f"{q.shape[0]} rows of {k.shape[2]}; pass a mask that covers the cached tokens and the new ones"
        )


def _outline(attention_mask: Visibility | FunctionMask | Tensor | None) -> Visibility | None:
    if isinstance(attention_mask, FunctionMask):
        return attention_mask.outline
    return attention_mask if isinstance(attention_mask, Visibility) else getattr(attention_mask, UNPADDED_CAUSAL, None)


def _by_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: FunctionMask,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    def capped(score: Tensor, *_: Tensor) -> Tensor:
        return torch.tanh(score / softcap) * softcap if softcap else score

    out: Tensor
    call = q, k, v, capped, mask.block_mask, scale
    if sinks is None:
        out = flex_attention(*call, enable_gqa=True)
    else:
        out, lse = flex_attention(*call, enable_gqa=True, return_lse=True)
        # The keys' share of a softmax that has the sink in it too.
        out = (out * torch.sigmoid(lse - sinks[:, None])[..., None]).to(out.dtype)
    return out.transpose(1, 2).contiguous()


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
