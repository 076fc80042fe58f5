"""FlashAttention-3's call that joins the splits of the keys."""

import torch
from torch import Tensor

from tilewise._api.arguments import required_tensor
from tilewise._api.merge import merge_attention
from tilewise._checks import FLOAT_DTYPES
from tilewise.compat._packing import check_beside


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """`tilewise.merge_attention` on (splits, batch, seq, heads, dim) and (splits, batch, seq, heads).

    It gives the output, written to `out` if that is given, and the log-sum-exp, (batch, seq, heads).
    """
    check_beside("lse_partial", lse_partial, "out_partial", required_tensor("out_partial", out_partial))
    if out_partial.ndim != 5 or out_partial.shape[0] == 0 or lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            f"out_partial has shape {tuple(out_partial.shape)} and lse_partial {tuple(lse_partial.shape)}; they must "
            "be (splits, batch, seq, heads, dim) and (splits, batch, seq, heads), with at least one split"
        )
    if out_partial.dtype not in FLOAT_DTYPES or lse_partial.dtype != torch.float32:
        raise TypeError(f"out_partial is {out_partial.dtype} and lse_partial {lse_partial.dtype}; cast both to float32")
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype in FLOAT_DTYPES):
        raise TypeError("out_dtype must be torch.float16, torch.bfloat16, torch.float32 or None")
    if out is None:
        out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype)
    check_beside("out", out, "out_partial", out_partial)
    if out.shape != out_partial.shape[1:] or out.dtype not in FLOAT_DTYPES or out_dtype not in (None, out.dtype):
        raise ValueError(
            f"out is {out.dtype} of shape {tuple(out.shape)}; it must be floats in any out_dtype that is given, "
            f"of shape {tuple(out_partial.shape[1:])}, like one split of out_partial"
        )
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("out requires a gradient, so it cannot be overwritten; leave it unset")
    merged, lse = merge_attention(list(zip(out_partial.float(), lse_partial, strict=True)))
    # As an attention call's own log-sum-exp, it has its sequence last in memory.
    return out.copy_(merged), lse.transpose(1, 2).contiguous().transpose(1, 2)
