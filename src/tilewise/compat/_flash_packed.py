"""The varlen calls whose sequences may come as a batch, and may be used only in part."""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import refuse_gradient
from tilewise._api.varlen import varlen_attention
from tilewise.compat._flash import check_tokens
from tilewise.compat._packing import check_indices, count_sequences, equal_offsets, used_first
from tilewise.compat._qv import check_like_output, packed_with_qv
from tilewise.compat._wrapping import forward_only, outside_autocast

# One for the queries, and one for the keys.
Pair = tuple[Tensor | None, Tensor | None]


def attend_to_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    out: Tensor | None,
    offsets: Pair,
    used: Pair,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """`varlen_attention` with these options. Gives the output, which is `out` or contiguous, and any log-sum-exp."""
    check_layouts(q, k, v, offsets)
    check_like_output(q, v, qv, out)
    if out is not None and torch.is_grad_enabled():
        for name, x in {"q": q, "k": k, "v": v, "qv": qv, "sinks": options["sinks"], "out": out}.items():
            if getattr(x, "requires_grad", False):
                refuse_gradient("a call with out", name)
    q_order, q_offsets = packing_of("q", q, offsets[0], used[0])
    k_order, k_offsets = packing_of("k", k, offsets[1], used[1])
    in_place = q_order is None and q.ndim == 3
    tokens = in_order(q, q_order), in_order(k, k_order), in_order(v, k_order)
    call: Any = varlen_attention
    if qv is not None:
        call = forward_only(packed_with_qv, "attention with qv", *tokens, qv, options["sinks"])
        options["qv"] = in_order(qv, q_order)
    found = outside_autocast(call, *tokens)(*tokens, q_offsets, k_offsets, out=out if in_place else None, **options)
    result, lse = found if options["return_lse"] else (found, None)
    if q_order is not None:
        restore = q_order.argsort()
        result, lse = result[restore], None if lse is None else lse[:, restore]
    if q.ndim == 4:
        result = result.unflatten(0, q.shape[:2])
        lse = None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1).contiguous()
    if out is None:
        return result.contiguous(), lse
    return out if in_place else out.copy_(result), lse


def check_layouts(q: Tensor, k: Tensor, v: Tensor, offsets: Pair) -> None:
    check_tokens("q", q, "cu_seqlens_q", offsets[0])
    check_tokens("k", k, "cu_seqlens_k", offsets[1])
    check_tokens("v", v, "cu_seqlens_k", offsets[1])
    if k.shape[:-2] != v.shape[:-2]:
        raise ValueError(f"k has shape {tuple(k.shape)} and v {tuple(v.shape)}; they must hold the same tokens")


def packing_of(name: str, x: Tensor, offsets: Tensor | None, used: Tensor | None) -> tuple[Tensor | None, Tensor]:
    """The order in which to pack x's tokens, if not their own, and their offsets then."""
    counted_by = name if offsets is None else f"cu_seqlens_{name}"
    if offsets is None:
        offsets = equal_offsets(x.shape[0], x.shape[1], x.device)
    if used is None:
        return None, offsets
    x = in_order(x, None)
    check_indices(f"seqused_{name}", used, counted_by, offsets, count_sequences(name, x, counted_by, offsets))
    return used_first(offsets, used, x.shape[0])


def in_order(x: Tensor, order: Tensor | None) -> Tensor:
    x = x if x.ndim == 3 else x.flatten(0, 1)
    return x if order is None else x[order]
