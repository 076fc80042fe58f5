"""Attention over a batch of equally long sequences."""

from typing import Any, Literal

from torch import Tensor

from tilewise import _ops
from tilewise._api import arguments, repeats
from tilewise._api.arguments import (
    DENSE,
    BackendName,
    Window,
    checked_qkv,
    optional_float,
    options_of,
    required_tensor,
    scale_tensor,
)
from tilewise._api.fp8 import check_quantizable, quantize_fp8, with_fp8_weights
from tilewise._problem import FP8_DTYPES, Options, Tensors


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    indices: Tensor | None = None,
    dropout_p: float = 0.0,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    precision: Literal["fp8", "fp8_fast"] | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Tensor | None = None,
    backend: BackendName | None = None,
) -> Any:
    """Exact softmax attention, without ever storing the scores.

    Args:
        q: (batch, heads, queries, dim), with any strides.
        k: (batch, kv_heads, keys, dim), where kv_heads divides heads.
        v: (batch, kv_heads, keys, v_dim).
        causal: Hides the keys after the diagonal, which ends at the last query and the last key.
        scale: Multiplies q·k. The default is 1/sqrt(dim).
        window: (left, right), the keys seen on each side of the diagonal. None on a side is no limit.
        chunk: Cuts the keys into runs of this many. A query sees only the run in which its diagonal lies.
        softcap: Turns each scaled score s into softcap * tanh(s / softcap).
        alibi_slopes: (heads,) or (batch, heads). A score loses the slope times its distance from the diagonal.
        sinks: (heads,). One more score in each row's softmax, with no value behind it.
        mask: Boolean, broadcast to (batch, heads, queries, keys). True means seen.
        bias: Added to the scores after the softcap, broadcast like mask.
        indices: int32, (batch, kv_heads, queries, count). Each query sees only the keys at these positions, each as
            often as it is named. An entry below 0 or past the keys is empty.
        dropout_p: The share of weights dropped. It follows torch's generator.
        q_scale: For FP8 q, what its elements are multiplied by; see `quantize_fp8`. Likewise k_scale and v_scale.
        precision: "fp8" rotates and quantises 16-bit q and k before their product. "fp8_fast" does so too, unless
            they are FP8 already, and also runs the product with v in FP8. It needs a Hopper GPU.
        deterministic: Makes gradients the same, bit for bit, on every run.
        return_lse: Also returns each row's log-sum-exp: (batch, heads, queries), float32, natural log.
        out: Takes the output, and is returned. Such a call has no gradients.
        backend: Insists on one backend. By default the fastest that takes the call runs it.

    Returns:
        (batch, heads, queries, v_dim) in q's memory order, or that and the log-sum-exp. A row that sees no key
        gives zeros, and a log-sum-exp of -inf.
    """
    given, key = (q, k, v), None
    if (
        None is alibi_slopes is sinks is mask is bias is indices is q_scale is k_scale is v_scale is precision is out
        and return_lse is False
    ):
        window = None if window is None else arguments.int_pair("window", window)
        settings = ("dense", causal, scale, window, chunk, softcap, dropout_p, deterministic, backend)
        repeated, key = repeats.attend(settings, given)
        if repeated is not None:
            return repeated
    tensors, options = dense_call(
        q, k, v, causal, scale, window, chunk, softcap, alibi_slopes, sinks, mask, bias, dropout_p,
        q_scale, k_scale, v_scale, precision, deterministic, return_lse, backend, indices,
    )  # fmt: skip
    out, stats = _ops.attend(tensors, options, None if out is None else arguments.checked_out(out, tensors, options))
    repeats.remember(key, given, tensors, options)
    return (out, stats[0]) if return_lse and stats is not None else out


def dense_call(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout_p: float = 0.0,
    q_scale: Tensor | float | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    precision: str | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    backend: str | None = None,
    indices: Tensor | None = None,
    top_left: bool = False,
    draw_seed: bool = True,
) -> tuple[Tensors, Options]:
    """The arguments of `attention` as the layers below take them."""
    q, k, v = checked_qkv(q, k, v, DENSE)
    if precision is not None:
        if not isinstance(precision, str) or precision not in ("fp8", "fp8_fast"):
            raise ValueError(f"precision is {precision!r}; use 'fp8', 'fp8_fast', or None for the inputs' own")
        if precision == "fp8" or q.dtype not in FP8_DTYPES:
            check_quantizable(precision, q, k, v, q_scale is not None or k_scale is not None)
            q, q_scale = quantize_fp8(q, rotate=True)
            k, k_scale = quantize_fp8(k, rotate=True)
    if type(dropout_p) is not float:
        dropout_p = optional_float("dropout_p", dropout_p) or 0.0
    tensors = Tensors(
        q,
        k,
        v,
        None if bias is None else required_tensor("bias", bias),
        None if sinks is None else required_tensor("sinks", sinks),
        None if mask is None else required_tensor("mask", mask),
        None if alibi_slopes is None else required_tensor("alibi_slopes", alibi_slopes),
        arguments.dropout_seed(dropout_p, q) if dropout_p and draw_seed else None,
    )
    if q_scale is not None or k_scale is not None or v_scale is not None:
        tensors = tensors._replace(
            q_scale=scale_tensor("q_scale", q_scale, q),
            k_scale=scale_tensor("k_scale", k_scale, q),
            v_scale=scale_tensor("v_scale", v_scale, q),
        )
    if indices is not None:
        arguments.check_rank("indices", indices, "(batch, kv_heads, queries, count)")
        tensors = tensors._replace(indices=indices)
    options = options_of(
        tensors, causal, scale, window, softcap, dropout_p, deterministic, return_lse, backend, chunk, top_left
    )
    return tensors, with_fp8_weights(options) if precision == "fp8_fast" else options
