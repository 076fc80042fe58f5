"""Attention over sequences packed end to end."""

from typing import Any

from torch import Tensor

from tilewise import _ops
from tilewise._api import arguments
from tilewise._api.arguments import (
    PACKED,
    BackendName,
    Window,
    as_batch_of_one,
    checked_qkv,
    optional_float,
    required_tensor,
)
from tilewise._problem import Options, Tensors


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: BackendName | None = None,
) -> Any:
    """Attention within each of several packed sequences. The options mean what they mean in `attention`.

    Args:
        q: (tokens, heads, dim).
        k: (key tokens, kv_heads, dim).
        v: (key tokens, kv_heads, v_dim).
        q_offsets: int32, (sequences + 1,), rising. Sequence i has the queries from q_offsets[i] to q_offsets[i + 1].
        k_offsets: The same for keys. The default is q_offsets.

    Returns:
        (tokens, heads, v_dim), or that and the log-sum-exp, (heads, tokens). Tokens that belong to no sequence get
        zeros, as do their gradients.
    """
    tensors, options = packed_call(
        q, k, v, q_offsets, k_offsets, causal, scale, window, chunk, softcap, alibi_slopes, sinks, dropout_p,
        deterministic, return_lse, backend,
    )  # fmt: skip
    found, stats = _ops.attend(tensors, options, None if out is None else arguments.checked_out(out, tensors, options))
    out = arguments.as_packed(found) if out is None else out
    return (out, stats[0, 0]) if return_lse and stats is not None else out


def packed_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    k_offsets: Tensor | None,
    causal: bool,
    scale: float | None,
    window: Window | None,
    chunk: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
    dropout_p: float,
    deterministic: bool,
    return_lse: bool,
    backend: str | None,
    draw_seed: bool = True,
) -> tuple[Tensors, Options]:
    """The arguments of `varlen_attention` as the layers below take them."""
    q_offsets = required_tensor("q_offsets", q_offsets).contiguous()
    q, k, v = checked_qkv(q, k, v, PACKED)
    if k_offsets is None and q.shape[0] != k.shape[0]:
        raise ValueError(
            f"q has {q.shape[0]} tokens and k has {k.shape[0]}, so k needs its own offsets; pass k_offsets"
        )
    if type(dropout_p) is not float:
        dropout_p = optional_float("dropout_p", dropout_p) or 0.0
    q, k, v = as_batch_of_one(q), as_batch_of_one(k), as_batch_of_one(v)
    k_offsets = q_offsets if k_offsets is None else required_tensor("k_offsets", k_offsets).contiguous()
    sinks = None if sinks is None else required_tensor("sinks", sinks)
    alibi_slopes = None if alibi_slopes is None else required_tensor("alibi_slopes", alibi_slopes)
    seed = arguments.dropout_seed(dropout_p, q) if dropout_p and draw_seed else None
    bias = mask = None
    tensors = Tensors(q, k, v, bias, sinks, mask, alibi_slopes, seed, q_offsets, k_offsets)
    return tensors, arguments.options_of(
        tensors, causal, scale, window, softcap, dropout_p, deterministic, return_lse, backend, chunk
    )
