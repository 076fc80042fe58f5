"""flash-attn's backward pass, whose caller brings the output and the log-sum-exp, and tensors for the gradients.

A ring passes those of the whole sequence with one part of the keys. dq is then that part's share.
"""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import as_batch_of_one, as_packed, autocast_dtype
from tilewise._api.dense import dense_call
from tilewise._api.varlen import packed_call
from tilewise._checks.serving import check_writable
from tilewise._ops.backward import gradients, stats_from
from tilewise._ops.upstream import in_memory
from tilewise._problem import HALF_DTYPES, TRAINING_STATS, Options, Saved, Tensors
from tilewise.compat._flash_packed import Pair, check_layouts, in_order, packing_of
from tilewise.compat._packing import check_beside


@torch.no_grad()
def fill_gradients(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    targets: tuple[Tensor | None, Tensor | None, Tensor | None],
    options: dict[str, Any],
    *,
    rng_state: Tensor | None = None,
    offsets: Pair = (None, None),
    used: Pair = (None, None),
) -> list[Tensor]:
    """Gives dq, dk and dv, each in its target if it has one. The options are those of `attention`."""
    check_layouts(q, k, v, offsets)
    _check_results(q, v, dout, out, lse)
    for name, x, target in zip("qkv", (q, k, v), targets, strict=True):
        if target is not None:
            _check_like(f"d{name}", target, x.shape, x.dtype, name, x)
            check_writable(f"d{name}", target)
    dout = dout if torch.compiler.is_dynamo_compiling() else in_memory(dout)
    if autocast_dtype(q) is None:
        found = _in_their_layout(dout, q, k, v, out, lse, options, rng_state, offsets, used)
    else:
        with torch.autocast(q.device.type, enabled=False):
            found = _in_their_layout(dout, q, k, v, out, lse, options, rng_state, offsets, used)
    return [x if target is None else target.copy_(x) for x, target in zip(found, targets, strict=True)]


def _in_their_layout(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    options: dict[str, Any],
    rng_state: Tensor | None,
    offsets: Pair,
    used: Pair,
) -> list[Tensor]:
    if all(x is None for x in (*offsets, *used)):
        q, k, v, out, dout = (x.transpose(1, 2) for x in (q, k, v, out, dout))
        call = dense_call(q, k, v, draw_seed=False, **options)
        return [x.transpose(1, 2) for x in _gradients(*call, rng_state, out, lse, dout)]
    q_order, q_offsets = packing_of("q", q, offsets[0], used[0])
    k_order, k_offsets = packing_of("k", k, offsets[1], used[1])
    call = packed_call(
        in_order(q, q_order), in_order(k, k_order), in_order(v, k_order), q_offsets, k_offsets,
        chunk=None, sinks=None, return_lse=False, backend=None, draw_seed=False, **options,
    )  # fmt: skip
    out, dout, lse = (as_batch_of_one(in_order(x, q_order)) for x in (out, dout, lse.mT[..., None]))
    found = _gradients(*call, rng_state, out, lse[..., 0], dout)
    q_restore, k_restore = (None if order is None else order.argsort() for order in (q_order, k_order))
    return [
        in_order(as_packed(gradient), restore).reshape(x.shape)
        for gradient, restore, x in zip(found, (q_restore, k_restore, k_restore), (q, k, v), strict=True)
    ]


def _gradients(
    tensors: Tensors, options: Options, rng_state: Tensor | None, out: Tensor, lse: Tensor, dout: Tensor
) -> tuple[Tensor, ...]:
    if options.dropout_p > 0:
        tensors = tensors._replace(dropout_seed=_checked_seed(rng_state, options.dropout_p, tensors.q))
    saved = Saved(out, stats_from(lse), dout, None)
    return gradients(tensors, options._replace(stat_planes=TRAINING_STATS), saved, bias_gradient=False)[:3]


def _checked_seed(rng_state: Tensor | None, dropout_p: float, q: Tensor) -> Tensor:
    if rng_state is None:
        raise ValueError(
            f"dropout_p is {dropout_p} but rng_state is None, so the dropped weights are unknown; "
            "pass the rng_state that the forward function returned, or train without dropout"
        )
    check_beside("rng_state", rng_state, "q", q)
    if rng_state.shape != (2,) or rng_state.dtype != torch.int64:
        raise ValueError(
            f"rng_state is {rng_state.dtype} of shape {tuple(rng_state.shape)}; "
            "pass the two int64 that the forward function returned"
        )
    return rng_state.contiguous()


def _check_results(q: Tensor, v: Tensor, dout: Tensor, out: Tensor, lse: Tensor) -> None:
    # The ring packages start each sum with `dq.to(torch.float32)`. In float32 that is dq itself, which the next step
    # overwrites, and their gradients would be wrong with no error.
    if q.dtype not in HALF_DTYPES:
        raise TypeError(f"q is {q.dtype}; as in flash-attn, this backward pass needs q, k and v in float16 or bfloat16")
    for name, x in (("dout", dout), ("out", out)):
        _check_like(name, x, (*q.shape[:-1], v.shape[-1]), q.dtype, "q, with v's head dim", q)
    rows = (*q.shape[:-3], q.shape[-2], q.shape[-3])
    _check_like("softmax_lse", lse, rows, torch.float32, "the heads and tokens of q", q)


def _check_like(name: str, x: Any, shape: tuple[int, ...], dtype: torch.dtype, source: str, owner: Tensor) -> None:
    check_beside(name, x, source, owner)
    if x.shape != shape:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; it must be {tuple(shape)}, to match {source}")
    if x.dtype != dtype:
        raise TypeError(f"{name} is {x.dtype}; it must be {dtype}, to go with {source}")
