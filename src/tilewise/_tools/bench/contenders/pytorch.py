"""SDPA's backends, and the textbook formula."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tilewise._tools.bench.contenders.call import (
    PACKED,
    TOKENS_FIRST,
    Call,
    dense_mask,
    refuse_if,
    refuse_pattern,
    refuse_uneven_and_fp8,
)
from tilewise._tools.bench.inputs import Inputs


def sdpa(inputs: Inputs, backend: SDPBackend | None = None) -> Call:
    """SDPA's `is_causal` aligns top-left, so unequal lengths get a mask that aligns bottom-right."""
    workload, is_flash = inputs.workload, backend is SDPBackend.FLASH_ATTENTION
    if is_flash and (workload.call == "packed" or workload.window is not None):
        return _varlen_flash(inputs)
    refuse_uneven_and_fp8(inputs)
    refuse_if(workload.window is not None, "it has no sliding window")
    is_causal = workload.hides_future and workload.queries == workload.keys
    seen = dense_mask(inputs) if workload.pattern else inputs.mask
    mask = inputs.bias if seen is None else _additive(inputs, seen)
    if workload.hides_future and not is_causal:
        if is_flash:
            mask = importlib.import_module("torch.nn.attention.bias").causal_lower_right(
                workload.queries, workload.keys
            )
        else:
            mask = _additive(inputs, _visible(inputs))
    attend = functools.partial(
        scaled_dot_product_attention,
        attn_mask=mask,
        dropout_p=inputs.dropout_p,
        is_causal=is_causal,
        enable_gqa=workload.group > 1,
    )

    def forced(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        assert backend is not None
        with sdpa_kernel(backend):
            return attend(q, k, v)

    return Call(attend if backend is None else forced, (inputs.q, inputs.k, inputs.v))


def textbook(inputs: Inputs) -> Call:
    """Stores the scores. The query heads of a group are stacked as rows, so keys and values are not copied."""
    workload = inputs.workload
    refuse_uneven_and_fp8(inputs)
    refuse_pattern(inputs)
    hidden = ~_visible(inputs) if workload.hides_future or workload.window is not None else None
    hidden = hidden if inputs.mask is None else ~inputs.mask
    stacked = (workload.batch, workload.kv_heads, workload.group * workload.queries, -1)
    by_head = (workload.batch, workload.heads, workload.queries, -1)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = ((q * workload.dim**-0.5).view(stacked) @ k.mT).view(by_head)
        if inputs.bias is not None:
            scores += inputs.bias
        if hidden is not None:
            scores.masked_fill_(hidden, -torch.inf)
        weights = torch.nn.functional.dropout(scores.softmax(3), inputs.dropout_p)
        return (weights.view(stacked) @ v).view(by_head)

    return Call(attend, (inputs.q, inputs.k, inputs.v))


def _varlen_flash(inputs: Inputs) -> Call:
    """torch reaches the flash backend's packed sequences and window through `varlen_attn` only."""
    from torch.nn.attention.varlen import varlen_attn

    workload = inputs.workload
    refuse_if(
        workload.call == "cached" or workload.queries != workload.keys, "its window needs as many queries as keys"
    )
    refuse_if(workload.dtype == "fp8", "it has no FP8")
    sides = (-1 if workload.window is None else workload.window, 0 if workload.causal else -1)
    layout = PACKED if workload.call == "packed" else TOKENS_FIRST

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v, offsets, longest = k.flatten(0, -3), v.flatten(0, -3), inputs.offsets, workload.keys
        out: Any = varlen_attn(q.flatten(0, -3), k, v, offsets, offsets, longest, longest, window_size=sides)
        return out.view(*q.shape[:-1], -1)

    return Call(attend, tuple(map(layout.to_own, (inputs.q, inputs.k, inputs.v))), layout)


def _visible(inputs: Inputs) -> Tensor:
    workload = inputs.workload
    diagonal = workload.keys - workload.queries
    seen = torch.ones(workload.queries, workload.keys, dtype=torch.bool, device=inputs.device).tril_(diagonal)
    return seen if workload.window is None else seen.triu_(diagonal - workload.window)


def _additive(inputs: Inputs, seen: Tensor) -> Tensor:
    """SDPA would convert a boolean mask on every call."""
    return torch.zeros_like(seen, dtype=inputs.q.dtype).masked_fill_(~seen, -torch.inf)
