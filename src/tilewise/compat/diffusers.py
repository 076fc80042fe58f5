"""Importing this module makes `set_attention_backend("tilewise")` available to the models of diffusers."""

from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry
from torch import Tensor

from tilewise import attention, scaled_dot_product_attention
from tilewise.compat._wrapping import with_their_names

__all__ = ["NAME"]

NAME = "tilewise"


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    _parallel_config: Any = None,
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """(batch, seq, heads, dim) in and out. The arguments mean what they mean to the native backend."""
    if others:
        raise ValueError(
            f"attention_kwargs has {', '.join(others)}, which the tilewise backend does not take; "
            "leave that out, or choose the backend that it is meant for"
        )
    if _parallel_config is not None and _parallel_config.context_parallel_config is not None:
        raise ValueError(
            "parallel_config asks for context parallelism, which the tilewise backend does not have; "
            "use set_attention_backend('native')"
        )
    if attn_mask is not None and attn_mask.shape == (query.shape[0], key.shape[1]):
        attn_mask = attn_mask[:, None, None]
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    if return_lse:
        out, lse = _attend_with_lse(q, k, v, attn_mask, dropout_p, is_causal, scale)
        return out.transpose(1, 2), lse.transpose(1, 2)
    out = scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return out.transpose(1, 2)


@with_their_names(mask="attn_mask", bias="attn_mask")
def _attend_with_lse(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None, dropout_p: float, is_causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    # The native backend's diagonal starts at the top left, and flash's, which has return_lse, ends at the bottom right.
    if is_causal and q.shape[2] != k.shape[2]:
        raise ValueError("is_causal beside return_lse needs as many queries as keys; give the rule as attn_mask")
    mask, bias = (attn_mask, None) if attn_mask is None or attn_mask.dtype == torch.bool else (None, attn_mask)
    return attention(q, k, v, causal=is_causal, scale=scale, mask=mask, bias=bias, dropout_p=dropout_p, return_lse=True)


class _EveryName(set[str]):
    """diffusers silently drops each argument that is not in this set. `_attend` refuses those that it does not know."""

    def __contains__(self, name: object) -> bool:
        return True


def _register() -> None:
    # The names are a closed enumeration, and `set_attention_backend` takes no other.
    member = str.__new__(AttentionBackendName, NAME)
    member._name_, member._value_ = NAME.upper(), NAME
    setattr(AttentionBackendName, member._name_, member)
    AttentionBackendName._member_names_.append(member._name_)
    AttentionBackendName._member_map_[member._name_] = AttentionBackendName._value2member_map_[NAME] = member

    _AttentionBackendRegistry.register(member)(_attend)
    taken = _AttentionBackendRegistry._supported_arg_names
    taken[member] = _EveryName(taken[member])


if NAME.upper() not in AttentionBackendName.__members__:
    _register()
