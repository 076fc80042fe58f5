"""Attention over sequences packed end to end."""

from typing import Any

from torch import Tensor

from tilewise import _ops
from tilewise._api import arguments
from tilewise._api.arguments import PACKED, BackendName, Window, index_tensor, optional_float, optional_tensor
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
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool = False,
    return_lse: bool = False,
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
    arguments.check_rank("q", q, PACKED)
    arguments.check_rank("k", k, PACKED)
    arguments.check_rank("v", v, PACKED)
    if q_offsets is None:
        raise TypeError("q_offsets is None; it must be an int32 tensor of shape (sequences + 1,)")
    if k_offsets is None and q.shape[0] != k.shape[0]:
        raise ValueError(
            f"q has {q.shape[0]} tokens and k has {k.shape[0]}, so k needs its own offsets; pass k_offsets"
        )
    q, k, v = (arguments.as_batch_of_one(packed) for packed in arguments.autocast(q, k, v))
    dropout_p = optional_float("dropout_p", dropout_p) or 0.0
    tensors = Tensors(
        q,
        k,
        v,
        sinks=optional_tensor("sinks", sinks),
        alibi_slopes=optional_tensor("alibi_slopes", alibi_slopes),
        dropout_seed=arguments.dropout_seed(dropout_p, q),
        q_offsets=index_tensor("q_offsets", q_offsets),
        k_offsets=index_tensor("k_offsets", q_offsets if k_offsets is None else k_offsets),
    )
    left, right = arguments.window_sides(window)
    scale, softcap = optional_float("scale", scale), optional_float("softcap", softcap)
    planes = arguments.stat_planes(tensors, return_lse)
    options = Options(bool(causal), left, right, scale, softcap, dropout_p, bool(deterministic), backend, planes)
    out, stats = _ops.attend(tensors, options)
    out = arguments.as_packed(out)
    return (out, stats[0, 0]) if return_lse and stats is not None else out
