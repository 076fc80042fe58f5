"""torch's scaled_dot_product_attention on jagged nested tensors, whose values are a packed batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import TORCH_NAMES, rename_arguments
from tilewise._api.varlen import varlen_attention


def attend(
    dense: Callable[..., Tensor],
    query: Any,
    key: Any,
    value: Any,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """`dense` serves tensors that are ragged in a leading dimension, and so have one length for all sequences."""
    for name, x in (("query", query), ("key", key), ("value", value)):
        _check(name, x, query)
    ragged = query._ragged_idx
    if key.shape[ragged] != value.shape[ragged]:
        raise ValueError("key and value have different offsets; make both from one tensor of offsets")
    same_lengths = query.shape[ragged] == key.shape[ragged]
    if ragged < query.ndim - 2:
        if not same_lengths:
            raise ValueError("query and key are ragged in a leading dimension; make both from one tensor of offsets")
        values = query.values(), key.values(), value.values()
        return _like(query, dense(*values, None, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa), ragged)
    if is_causal and not same_lengths:
        raise ValueError(
            "is_causal has no one diagonal when query and key have different offsets; "
            "make both from one tensor of offsets, or use tilewise.varlen_attention"
        )
    q, k, v = _tokens(query), _tokens(key), _tokens(value)
    if k.shape[1] not in (1, q.shape[1]) and not enable_gqa:
        raise ValueError(f"key has {k.shape[1]} heads but query has {q.shape[1]}; pass enable_gqa=True")
    offsets = query.offsets().int(), key.offsets().int()
    try:
        out = varlen_attention(q, k, v, *offsets, causal=is_causal, scale=scale, dropout_p=dropout_p)
    except (TypeError, ValueError) as error:
        rename_arguments(error, TORCH_NAMES | {"q_offsets": "query's offsets", "k_offsets": "key's offsets"})
        raise
    # As in torch, the heads of a token lie together.
    return _like(query, out[:, 0], 1) if query.ndim == 3 else _like(query, out.contiguous(), 1).transpose(1, 2)


def _check(name: str, x: Any, query: Any) -> None:
    if not isinstance(x, Tensor) or x.layout is not torch.jagged:
        raise TypeError(f"query is a jagged nested tensor but {name} is not; make all three jagged, or pad query")
    ragged = x._ragged_idx  # type: ignore[attr-defined]
    if x.ndim != query.ndim or ragged != query._ragged_idx or ragged > x.ndim - 2 or x.ndim < 3 or ragged > 2:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; all three must be (batch, heads, ragged seq, dim)")
    if x.lengths() is not None:  # type: ignore[attr-defined]
        raise ValueError(f"{name} is a nested tensor with gaps between its sequences; pack it with contiguous()")


def _tokens(x: Any) -> Tensor:
    """(tokens, heads, dim)."""
    return x.values()[:, None] if x.ndim == 3 else x.transpose(1, 2).values()


def _like(query: Any, values: Tensor, ragged: int) -> Tensor:
    """With query's own offsets, the result has the same ragged size, and can be added to it."""
    # The public constructor refuses to be traced by the compiler's backends.
    from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths

    shortest, longest = query._maybe_min_seqlen, query._maybe_max_seqlen
    return nested_view_from_values_offsets_lengths(values, query.offsets(), None, ragged, shortest, longest)
