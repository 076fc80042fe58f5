"""Rotary embedding in plain PyTorch, on (batch, seq, heads, dim) or packed (tokens, heads, dim) tensors."""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import flag
from tilewise._checks import FLOAT_DTYPES
from tilewise.compat._flash import check_tokens
from tilewise.compat._packing import check_beside, check_indices, count_sequences, locate_tokens, token_count
from tilewise.compat._wrapping import outside_autocast

# What the caller calls the tensor that is turned, and the two tables.
Names = tuple[str, str, str]


def embed(
    names: Names,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
    starts: Tensor | int,
    offsets: Tensor | None = None,
    longest: int | None = None,
    conjugate: bool = False,
) -> Tensor:
    """Checks the arguments of flash-attn's rotary calls, and gives a turned copy of x. The tables get no gradient."""
    check_tokens(names[0], x, "cu_seqlens", offsets)
    check_tables(names, x, cos, sin)
    starts = start_positions("seqlen_offsets", starts, names[0], x, "cu_seqlens", offsets)
    longest = x.shape[1] if offsets is None else 0 if longest is None else token_count("max_seqlen", longest)
    needed = longest + (0 if isinstance(starts, Tensor) else starts)
    if needed > cos.shape[0]:
        raise ValueError(
            f"{names[1]} covers {cos.shape[0]} positions, but {names[0] if offsets is None else 'max_seqlen'} and "
            f"seqlen_offsets reach {needed}; extend {names[1]} and {names[2]}"
        )
    sin = -sin if flag("conjugate", conjugate) else sin
    return rotate_at(
        x, cos.detach(), sin.detach(), token_positions(x, starts, offsets), flag("interleaved", interleaved)
    )


def check_writable(name: str, x: Tensor) -> None:
    if any(stride == 0 and size > 1 for stride, size in zip(x.stride(), x.shape, strict=True)):
        raise ValueError(f"{name} is an expanded view, so it cannot be turned in place; clone it")


def overwrite(name: str, x: Tensor, turned: Tensor) -> Tensor:
    check_writable(name, x)
    if not turned.requires_grad:
        return x.copy_(turned)
    # flash-attn's kernel writes unseen by autograd, so its callers pass leaves and outputs of `unbind`, which
    # autograd would refuse to overwrite.
    x.data.copy_(turned.detach())
    return turned


def check_factors(names: Names, x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """All that `rotate` needs, except that the tokens broadcast."""
    for name, tensor in zip(names, (x, cos, sin), strict=True):
        check_beside(name, tensor, names[0], x)
        if tensor.dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name} is {tensor.dtype}; cast it to float16, bfloat16 or float32")
    if cos.shape != sin.shape or cos.ndim == 0:
        raise ValueError(
            f"{names[1]} has shape {tuple(cos.shape)} and {names[2]} {tuple(sin.shape)}; both must be (positions, n)"
        )
    if x.ndim < 2 or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(
            f"{names[1]} turns {2 * cos.shape[-1]} elements of a head, but {names[0]} has shape {tuple(x.shape)}; "
            "use narrower tables"
        )


def check_tables(names: Names, x: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_factors(names, x, cos, sin)
    if cos.ndim != 2 or cos.shape[0] == 0:
        raise ValueError(f"{names[1]} and {names[2]} have shape {tuple(cos.shape)}; both must be (positions, n)")


def start_positions(
    name: str, starts: Any, x_name: str, x: Tensor, offsets_name: str, offsets: Tensor | None
) -> Tensor | int:
    """The checked position of each sequence's first token, or one for all."""
    sequences = count_sequences(x_name, x, offsets_name, offsets)
    if not isinstance(starts, Tensor) or starts.ndim == 0:
        return token_count(name, starts)
    check_indices(name, starts, x_name if offsets is None else offsets_name, x, sequences)
    return starts


def token_positions(x: Tensor, starts: Tensor | int, offsets: Tensor | None, advance: bool = True) -> Tensor:
    """Each token's position, to broadcast over x's token axes. Without `advance`, all sit at their sequence's start."""
    if offsets is None:
        step = torch.arange(x.shape[1], device=x.device)
        starts = starts[:, None] if isinstance(starts, Tensor) else starts
    else:
        sequence, step = locate_tokens(offsets, x.shape[0])
        starts = starts[sequence] if isinstance(starts, Tensor) else starts
    return starts + (step if advance else torch.zeros_like(step))


def rotate_at(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """x turned by the tables' rows at these positions, in at least float32. Outside the tables it is not turned."""
    rows = positions.clamp(0, cos.shape[0] - 1)
    outside, wide = (rows != positions)[..., None], torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos[rows].to(wide).masked_fill(outside, 1), sin[rows].to(wide).masked_fill(outside, 0)
    return rotate(x, cos, sin, interleaved).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turns the first 2n elements of each head, where cos and sin hold n values for each token."""
    width = 2 * cos.shape[-1]
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    first, second = split_pairs(x[..., :width], interleaved)
    turned = join_pairs(first * cos - second * sin, second * cos + first * sin, interleaved)
    return turned if width == x.shape[-1] else outside_autocast(torch.cat, x)([turned, x[..., width:]], -1)


def split_pairs(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def join_pairs(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return outside_autocast(torch.stack, first)([first, second], -1 if interleaved else -2).flatten(-2)
