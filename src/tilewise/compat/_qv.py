"""The three core calls with FlashAttention-3's `qv`, which makes a score q·k + qv·v. They have no gradients."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewise._api.arguments import as_batch_of_one, autocast_dtype, required_tensor
from tilewise._api.cached import cached_attention, cached_call, run_call
from tilewise._api.dense import dense_call
from tilewise._api.varlen import packed_call, varlen_attention
from tilewise._problem import NewTokens, Options, Tensors


def _defaults_of(call: Callable[..., Any]) -> dict[str, Any]:
    return {name: value for name, value in (call.__kwdefaults__ or {}).items() if name != "out"}


_PACKED_DEFAULTS, _CACHED_DEFAULTS = _defaults_of(varlen_attention), _defaults_of(cached_attention)


def dense_with_qv(q: Tensor, k: Tensor, v: Tensor, *, qv: Tensor, **options: Any) -> Any:
    return _run(qv, None, *dense_call(q, k, v, **options))


def packed_with_qv(*arguments: Any, qv: Tensor, out: Tensor | None = None, **options: Any) -> Any:
    return _run(qv, out, *packed_call(*arguments, **_PACKED_DEFAULTS | options))


def cached_with_qv(*arguments: Any, qv: Tensor, out: Tensor | None = None, **options: Any) -> Any:
    return _run(qv, out, *cached_call(*arguments, **_CACHED_DEFAULTS | options))


def _run(
    qv: Tensor,
    out: Tensor | None,
    tensors: Tensors,
    options: Options,
    new: NewTokens | None = None,
    interleaved: bool = False,
) -> Any:
    qv = qv.to(tensors.q.dtype) if autocast_dtype(qv) is not None and qv.is_floating_point() else qv
    qv = qv if tensors.q_offsets is None else as_batch_of_one(qv)
    return run_call(tensors._replace(qv=qv), options, new, interleaved, out)


def check_like_output(q: Tensor, v: Tensor, qv: Any, out: Any = None, v_name: str = "v") -> None:
    """In the caller's layout, which has the head dim last."""
    shape = (*q.shape[:-1], v.shape[-1])
    for name, tensor in (("qv", qv), ("out", out)):
        if tensor is not None and required_tensor(name, tensor).shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}; it must be {shape}, like q with {v_name}'s head dim"
            )
