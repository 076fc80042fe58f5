"""The call that flash-attn's rotary layer, and some models, are built on."""

from torch import Tensor

from tilewise._api.arguments import flag
from tilewise.compat._rotary import embed, overwrite

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """`apply_rotary_emb`, which `conjugate` turns the other way."""
    turned = embed(("x", "cos", "sin"), x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, max_seqlen, conjugate)
    return overwrite("x", x, turned) if flag("inplace", inplace) else turned
