"""Joins attention that was computed over separate sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewise._api.arguments import required_tensor
from tilewise._checks import FLOAT_DTYPES


def merge_attention(parts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Attention over all keys, from the (output, log-sum-exp) pairs of disjoint sets of them. Differentiable.

    The pairs are what the attention calls return with `return_lse=True`, dense or packed. Pass sinks to one part
    only, since each part would count them. The output has the first part's dtype. A part whose log-sum-exp
    is infinite, of either sign, saw no key in that row, and its output there is not read.
    """
    _check_parts(parts)
    lses = torch.stack([lse for _, lse in parts])
    blind = lses.isinf()
    # Stand-ins keep NaN out of the weights of a row that no part saw, and out of their gradients.
    unseen = blind.all(0)
    lses = lses.masked_fill(blind, -torch.inf).masked_fill(unseen, 0)
    merged = torch.zeros_like(parts[0][0], dtype=lses.dtype)
    for (out, _), weight, absent in zip(parts, lses.softmax(0), blind, strict=True):
        weight, absent = ((x.T if out.ndim == 3 else x)[..., None] for x in (weight, absent))
        merged = merged + out.masked_fill(absent, 0) * weight
    return merged.to(parts[0][0].dtype), lses.logsumexp(0).masked_fill(unseen, -torch.inf)


def _check_parts(parts: Sequence[tuple[Tensor, Tensor]]) -> None:
    if not isinstance(parts, (tuple, list)) or len(parts) == 0:
        raise ValueError("parts must be a list of at least one (output, log-sum-exp) pair")
    for index, part in enumerate(parts):
        if not isinstance(part, (tuple, list)) or len(part) != 2 or not all(isinstance(x, Tensor) for x in part):
            raise TypeError(f"parts[{index}] is not an (output, log-sum-exp) pair; call with return_lse=True")
        out, lse = (required_tensor(f"parts[{index}][{place}]", part[place]) for place in range(2))
        if out.dtype not in FLOAT_DTYPES:
            raise TypeError(f"parts[{index}] has an output in {out.dtype}; it must be a float of 16 bits or more")
        if out.ndim not in (3, 4) or out.shape != parts[0][0].shape:
            raise ValueError(
                f"parts[{index}] has an output of shape {tuple(out.shape)}; all must have one shape, "
                "(batch, heads, seq, dim) or (tokens, heads, dim)"
            )
        wanted = (out.shape[1], out.shape[0]) if out.ndim == 3 else tuple(out.shape[:3])
        if lse.shape != wanted:
            raise ValueError(f"parts[{index}] has a log-sum-exp of shape {tuple(lse.shape)}; it must be {wanted}")
        if lse.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"parts[{index}] has a log-sum-exp in {lse.dtype}; keep it in float32")
        if out.device != parts[0][0].device or lse.device != out.device:
            raise ValueError(f"parts[{index}] is not all on {parts[0][0].device}; move the parts to one device")
