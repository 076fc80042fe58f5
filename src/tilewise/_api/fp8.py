"""Quantising q, k and v for FP8 attention."""

from typing import Literal

import torch
from torch import Tensor

from tilewise import _ops
from tilewise._api import arguments
from tilewise._problem import FP8_DTYPES, HALF_DTYPES, MAX_HEAD_DIM, Options


def quantize_fp8(
    x: Tensor,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    per: Literal["block", "head"] = "block",
    rotate: bool = False,
) -> tuple[Tensor, Tensor]:
    """x in FP8, and the float32 scales that its elements are to be multiplied by.

    Args:
        x: (batch, heads, seq, dim), in float16, bfloat16 or float32.
        dtype: torch.float8_e4m3fn or torch.float8_e5m2.
        per: "block" gives a scale for every 128 tokens, (batch, heads, blocks). "head" gives (batch, heads).
        rotate: First multiplies each vector by a fixed orthogonal Hadamard matrix, which spreads an outlier over
            many elements. Rotate both q and k, which leaves their products unchanged, and never v.
    """
    arguments.check_rank("x", x, arguments.DENSE)
    if x.dtype not in (*HALF_DTYPES, torch.float32):
        raise TypeError(f"x is {x.dtype}; cast it to float16, bfloat16 or float32")
    if not isinstance(dtype, torch.dtype) or dtype not in FP8_DTYPES:
        raise TypeError(f"dtype is {dtype}; use torch.float8_e4m3fn or torch.float8_e5m2")
    if not isinstance(per, str) or per not in ("block", "head"):
        raise ValueError(f"per is {per!r}; use 'block' or 'head'")
    if not 1 <= x.shape[3] <= MAX_HEAD_DIM:
        raise ValueError(f"x has head dim {x.shape[3]}; it must be from 1 to {MAX_HEAD_DIM}")
    rotate = arguments.flag("rotate", rotate)
    if rotate and x.shape[3] % 16:
        raise ValueError(f"rotate needs a head dim that is a multiple of 16, not {x.shape[3]}; pad x with zeros")
    if torch.is_grad_enabled() and x.requires_grad:
        arguments.refuse_gradient("quantize_fp8", "x")
    return _ops.quantize(x, dtype, per == "block", rotate)


def check_quantizable(precision: str, q: Tensor, k: Tensor, v: Tensor, has_scales: bool) -> None:
    """For a call that is to rotate and quantise q and k."""
    mode = f"precision={precision!r}"
    if q.dtype not in HALF_DTYPES or k.dtype != q.dtype or v.dtype != q.dtype:
        raise TypeError(f"{mode} got {q.dtype}, {k.dtype} and {v.dtype}; cast q, k and v to one 16-bit dtype")
    if has_scales:
        raise ValueError(f"{mode} takes its scales from the data; leave q_scale and k_scale unset")
    for name, x in (("q", q), ("k", k)):
        if x.shape[3] % 16 or not 0 < x.shape[3] <= MAX_HEAD_DIM:
            raise ValueError(f"{name} has head dim {x.shape[3]}; {mode} needs a multiple of 16, up to {MAX_HEAD_DIM}")
        if torch.is_grad_enabled() and x.requires_grad:
            arguments.refuse_gradient(mode, name)


def with_fp8_weights(options: Options) -> Options:
    """For `precision="fp8_fast"`. No other backend may stand in for its kernel, even if that does not build."""
    return options._replace(fp8_weights=True, backend="hopper" if options.backend is None else options.backend)
