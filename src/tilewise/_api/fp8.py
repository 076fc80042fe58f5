"""Quantising q, k and v for FP8 attention."""

from typing import Literal

import torch
from torch import Tensor

from tilewise import _ops
from tilewise._api import arguments
from tilewise._problem import FP8_DTYPES, HALF_DTYPES, MAX_HEAD_DIM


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
