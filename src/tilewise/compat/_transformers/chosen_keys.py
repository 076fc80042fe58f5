"""Layers whose indexer chooses the keys of each query, as in DeepSeek V3.2 and GLM-5."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewise import attention

# The function by which a model turns its indices into a full mask, in the releases that have it.
MASK_FROM_INDICES = "build_attention_mask_from_topk"


@dataclass
class ChosenKeys:
    """Stands for the mask of these indices, which hold the causal rule, the padding and the packing already."""

    indices: Tensor


def keep_indices(names: dict[str, Any], implementation: str) -> None:
    """Makes a model's module, given by its names, hand this implementation the indices in place of their mask."""
    build: Callable[..., Any] | None = names.get(MASK_FROM_INDICES)
    if build is None or hasattr(build, "keeps_indices"):
        return

    @functools.wraps(build)
    def build_or_keep(config: Any, topk_indices: Tensor, *args: Any, **kwargs: Any) -> Any:
        if config._attn_implementation == implementation:
            return ChosenKeys(topk_indices)
        return build(config, topk_indices, *args, **kwargs)

    vars(build_or_keep)["keeps_indices"] = True
    names[MASK_FROM_INDICES] = build_or_keep


def attend_to_chosen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    dropout: float,
    options: dict[str, Any],
) -> Tensor:
    """`indices` is (batch, queries, k), or has an axis for the key heads. A key must be in any mask too."""
    indices, keys = indices[:, None] if indices.ndim == 3 else indices, k.shape[2]
    if bias is not None or dropout or (mask is not None and mask.shape[1] != 1):
        chosen = _as_mask(indices, keys)
        chosen = chosen if chosen.shape[1] == 1 else chosen.repeat_interleave(q.shape[1] // chosen.shape[1], 1)
        out = attention(
            q, k, v, mask=chosen if mask is None else chosen & mask, bias=bias, dropout_p=dropout, **options
        )
    else:
        if mask is not None:
            # An indexer with too few keys to choose from fills its list with hidden ones.
            seen = mask.expand(*indices.shape[:3], keys).gather(3, indices.clamp(0, keys - 1).long())
            indices = indices.where(seen, -1)
        out = attention(q, k, v, indices=indices.int().expand(-1, k.shape[1], -1, -1), **options)
    return out.transpose(1, 2).contiguous()


def _as_mask(indices: Tensor, keys: int) -> Tensor:
    columns = indices.clamp(-1, keys).long() + 1
    return indices.new_zeros(*indices.shape[:3], keys + 2, dtype=torch.bool).scatter_(3, columns, True)[..., 1:-1]
