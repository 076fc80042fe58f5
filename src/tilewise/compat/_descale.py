"""FlashAttention-3's FP8 scales, of which there is one for each sequence and key head."""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import scale_tensor
from tilewise._checks import FLOAT_DTYPES
from tilewise._problem import FP8_DTYPES
from tilewise.compat._flash import check_tokens
from tilewise.compat._packing import check_beside, count_sequences, locate_tokens


def for_each_head(name: str, x: Tensor, descale: Any, sequences: int, heads: int, counted_by: str) -> Tensor:
    """The scale of the tensor of this name, as (sequences, heads)."""
    label = f"{name}_descale"
    scale: Any = scale_tensor(label, descale, x)
    check_beside(label, scale, name, x)
    if scale.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{label} is {scale.dtype}; cast it to float32")
    rows = torch.atleast_2d(scale)
    if rows.ndim != 2 or rows.shape[0] not in (1, sequences) or rows.shape[1] == 0 or heads % rows.shape[1]:
        raise ValueError(
            f"{label} has shape {tuple(scale.shape)}; it must broadcast to (sequences, kv_heads), "
            f"where {counted_by} has {sequences} sequences and {name} has {heads} heads"
        )
    return rows[..., None].expand(sequences, -1, heads // rows.shape[1]).flatten(1)


def widened(name: str, x: Tensor, descale: Any, offsets_name: str, offsets: Tensor | None) -> Tensor:
    """FP8 tokens as the bfloat16 values that they stand for, since only the dense call takes them as they are."""
    if descale is None and not (isinstance(x, Tensor) and x.dtype in FP8_DTYPES):
        return x
    check_tokens(name, x, offsets_name, offsets)
    if x.dtype not in FP8_DTYPES:
        raise ValueError(f"{name}_descale is given, but {name} is {x.dtype}; scales go with FP8 tensors only")
    if descale is None:
        return x.bfloat16()
    sequences = count_sequences(name, x, offsets_name, offsets)
    scale = for_each_head(name, x, descale, sequences, x.shape[-2], name if offsets is None else offsets_name)
    by_token = scale[:, None] if offsets is None else scale[locate_tokens(offsets, x.shape[0])[0]]
    return (x.float() * by_token[..., None]).bfloat16()
