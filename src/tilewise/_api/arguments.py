"""Steps that the public calls share. They run on every call and under torch.compile, so they stay cheap."""

import numbers
from typing import Any, Literal

import torch
from torch import Tensor

from tilewise._problem import FP8_DTYPES, LSE_ONLY, NO_STATS, TRAINING_STATS, Tensors

Window = tuple[int | None, int | None]
BackendName = Literal["hopper", "triton", "torch"]

DENSE = "(batch, heads, seq, dim)"
PACKED = "(tokens, heads, dim)"


def check_rank(name: str, tensor: Any, layout: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor of shape {layout}")
    if tensor.ndim != (3 if layout == PACKED else 4):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {layout}")


def optional_tensor(name: str, value: Any) -> Tensor | None:
    if value is None or isinstance(value, Tensor):
        return value
    raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor")


def index_tensor(name: str, value: Any) -> Tensor | None:
    tensor = optional_tensor(name, value)
    return None if tensor is None else tensor.contiguous()


def optional_float(name: str, value: Any) -> float | None:
    if value is None or isinstance(value, float):
        return value
    if isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt)):
        return float(value)
    raise TypeError(f"{name} is a {type(value).__name__}; it must be a Python number")


def window_sides(window: Any) -> Window:
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}; it must be a pair (left, right), with None for a side without limit")
    for side in window:
        if side is not None and not isinstance(side, (int, torch.SymInt)):
            raise TypeError(f"window holds a {type(side).__name__}; each side must be an int or None")
    return window[0], window[1]


def scale_tensor(name: str, scale: Any, like: Tensor) -> Tensor | None:
    if isinstance(scale, (int, float)):
        return torch.full((), scale, dtype=torch.float32, device=like.device)
    return optional_tensor(name, scale)


def as_batch_of_one(packed: Tensor) -> Tensor:
    return packed.transpose(0, 1).unsqueeze(0)


def as_packed(batch_of_one: Tensor) -> Tensor:
    return batch_of_one.squeeze(0).transpose(0, 1)


def autocast_dtype(q: Tensor) -> torch.dtype | None:
    if not torch._C._is_any_autocast_enabled() or q.is_meta or not torch.is_autocast_enabled(q.device.type):
        return None
    return torch.get_autocast_dtype(q.device.type)


def autocast(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Like torch's own products, attention runs in the autocast dtype, and leaves float64 and FP8 alone."""
    dtype = autocast_dtype(q)
    if dtype is None:
        return q, k, v
    q, k, v = (x.to(dtype) if x.dtype in (torch.float32, torch.float16, torch.bfloat16) else x for x in (q, k, v))
    return q, k, v


def dropout_seed(dropout_p: float, like: Tensor) -> Tensor | None:
    """Drawn on the device by torch's generator, so that checkpointing repeats it and a CUDA graph renews it."""
    return torch.randint(1 << 32, (2,), device=like.device) if dropout_p > 0 else None


def stat_planes(tensors: Tensors, return_lse: bool) -> int:
    """Also refuses a gradient that does not exist."""
    if torch.is_grad_enabled():
        if tensors.alibi_slopes is not None and tensors.alibi_slopes.requires_grad:
            raise ValueError("alibi_slopes requires a gradient, which is not computed; detach it, or use bias")
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                if tensors.cache_lengths is not None or tensors.q.dtype in FP8_DTYPES:
                    refuse_gradient("FP8 attention" if tensors.cache_lengths is None else "cached_attention")
                return TRAINING_STATS
    return LSE_ONLY if return_lse else NO_STATS


def refuse_gradient(what: str) -> None:
    raise ValueError(f"{what} has no backward pass, but an input requires a gradient; call it under torch.no_grad()")
