"""Textbook attention: the oracle of the tests and the benchmark. It shares no code with the backends."""

from typing import Any

import torch
from torch import Tensor


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dropout_factors: Tensor | None = None,
    rows: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, with every step rounded to `dtype`. Differentiable.

    The options are those of `tilewise.attention`. `dropout_factors` multiplies the weights. `rows` picks the queries
    to compute, for lengths at which all the scores would not fit.
    """
    weights, lse = reference_weights(q, k, rows=rows, dtype=dtype, **options)
    if dropout_factors is not None:
        weights = weights * dropout_factors.to(dtype)[:, :, slice(None) if rows is None else rows]
    return weights @ _for_each_head(v.to(dtype), q), lse


def reference_weights(
    q: Tensor,
    k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    rows: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """The weights before any dropout, and the log-sum-exp."""
    shape = (*q.shape[:3], k.shape[2])
    rows = torch.arange(q.shape[2], device=q.device) if rows is None else rows
    distance = torch.arange(k.shape[2], device=q.device) - (rows[:, None] + k.shape[2] - q.shape[2])
    k = _for_each_head(k.to(dtype), q)

    scores = q.to(dtype)[:, :, rows] @ k.mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[..., None, None] * distance.abs()).to(dtype)
    if bias is not None:
        scores = scores + bias.to(dtype).expand(shape)[:, :, rows]

    left, right = window or (None, None)
    seen = torch.ones_like(distance, dtype=torch.bool)
    if left is not None:
        seen &= distance >= -left
    if causal or right is not None:
        seen &= distance <= (0 if causal or right is None else right)
    if chunk is not None:
        keys = torch.arange(k.shape[2], device=q.device)
        seen &= keys // chunk == (keys - distance) // chunk
    if mask is not None:
        seen = seen & mask.expand(shape)[:, :, rows]
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype)[:, None, None].expand(*scores.shape[:3], 1)], 3)

    blind = scores.isneginf().all(3, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(3).masked_fill(blind, 0)[..., : k.shape[2]]
    return weights, scores.logsumexp(3).masked_fill(blind.squeeze(3), -torch.inf)


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    return shared.repeat_interleave(q.shape[1] // max(shared.shape[1], 1), 1)


def largest_error(found: Tensor, exact: Tensor) -> float:
    """The largest absolute difference. Equal infinities count as no difference, and NaN as an infinite one."""
    found = found.detach().double()
    difference = (found - exact.detach()).abs().masked_fill(found == exact, 0).nan_to_num(torch.inf, torch.inf)
    return difference.max().item() if difference.numel() else 0.0
