"""Rotary embedding in plain PyTorch, on (batch, seq, heads, dim) or packed (tokens, heads, dim) tensors."""

import torch
from torch import Tensor

from tilewise.compat._packing import locate_tokens


def token_positions(x: Tensor, starts: Tensor | int, offsets: Tensor | None, advance: bool = True) -> Tensor:
    """Each token's position, to broadcast over x's token axes. Without `advance`, all sit at their sequence's start."""
    sequences = x.shape[0] if offsets is None else offsets.shape[0] - 1
    if isinstance(starts, Tensor) and starts.shape != (sequences,):
        raise ValueError(f"the start positions have shape {tuple(starts.shape)}; give one a sequence, ({sequences},)")
    if offsets is None:
        step = torch.arange(x.shape[1], device=x.device)
        starts = starts[:, None] if isinstance(starts, Tensor) else starts
    else:
        sequence, step = locate_tokens(offsets, x.shape[0])
        starts = starts[sequence] if isinstance(starts, Tensor) else starts
    return starts + (step if advance else torch.zeros_like(step))


def rotate_at(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x turned by the tables' rows at these positions, in at least float32. Outside the tables it is not turned."""
    if cos.ndim != 2 or cos.shape != sin.shape or cos.shape[0] == 0:
        raise ValueError(f"cos has shape {tuple(cos.shape)} and sin {tuple(sin.shape)}; both must be (positions, n)")
    rows = positions.clamp(0, cos.shape[0] - 1)
    outside, wide = (rows != positions)[..., None], torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos[rows].to(wide).masked_fill(outside, 1), sin[rows].to(wide).masked_fill(outside, 0)
    return rotate(x, cos, sin, interleaved).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first 2n elements of each head, where cos and sin hold n values for each token."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cos turns {width} elements, but the head dim is {x.shape[-1]}; use narrower tables")
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    first, second = split_pairs(x[..., :width], interleaved)
    turned = join_pairs(first * cos - second * sin, second * cos + first * sin, interleaved)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], -1)


def split_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)
