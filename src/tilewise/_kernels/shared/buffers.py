"""The tensors that a call returns. Real and traced calls allocate them here, so their strides agree."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise._kernels.shared.tape import recording
from tilewise._problem import SCALE_BLOCK, Problem


def strides_in_order_of(like: Tensor, width: int) -> tuple[int, ...]:
    """Dense strides for a tensor of `like`'s batch, heads and seq, which keep those three in `like`'s order."""
    strided = [axis for axis in range(3) if like.stride(axis) != 0]
    by_stride = iter(sorted(strided, key=lambda axis: -like.stride()[axis]))
    order = [next(by_stride) if axis in strided else axis for axis in range(3)]
    strides = [0, 0, 0, 1]
    step: Any = width
    for axis in reversed(order):
        strides[axis] = step
        step = step * torch.sym_max(like.shape[axis], 1)
    return tuple(strides)


def empty_in_order_of(
    like: Tensor, width: int | None = None, dtype: torch.dtype | None = None, device: torch.device | str | None = None
) -> Tensor:
    width = like.shape[3] if width is None else width
    shape, strides = (*like.shape[:3], width), strides_in_order_of(like, width)
    return torch.empty_strided(shape, strides, dtype=dtype or like.dtype, device=device or like.device)


def outline_of(like: Tensor, width: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """What `allocator` will make, without the memory: for a plan to read strides from."""
    return empty_in_order_of(like, width, dtype, "meta")


def allocator(like: Tensor, width: int | None = None, dtype: torch.dtype | None = None) -> Callable[[], Tensor]:
    """Makes new tensors in `like`'s memory order, and keeps no reference to it."""
    return plan_memory_for(outline_of(like, width, dtype), like.device)


def plan_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    return plan_memory_for(torch.empty(tuple(shape), dtype=dtype, device="meta"), device)


def plan_memory_for(outline: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """Gives an outline memory. On the current GPU it does so as Inductor's code does, in half of the usual time."""
    shape, strides, dtype, index = tuple(outline.shape), outline.stride(), outline.dtype, device.index
    anywhere = functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    here: Callable[[], Tensor] = anywhere
    if device.type == "cuda":
        on_current_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
        here = functools.partial(on_current_gpu, shape, strides, dtype)

    def allocate() -> Tensor:
        make = here if here is anywhere or torch._C._cuda_getDevice() == index else anywhere
        return make() if recording.tape is None else recording.tape.obtain(make, here)

    return allocate


def plan_outputs(problem: Problem, q: Tensor) -> Callable[[Tensor | None], tuple[Tensor, Tensor | None]]:
    """Makes a forward pass's output, unless one is offered that lies as it would, and any row statistics."""
    outline = outline_of(q, problem.v_dim, problem.out_dtype)
    new_out = plan_memory_for(outline, problem.device)
    new_stats = plan_buffer(problem.stats_shape, problem.stats_dtype, problem.device) if problem.stat_planes else None
    moving = [(axis, stride) for axis, stride in enumerate(outline.stride()) if outline.shape[axis] > 1]

    def allocate(out: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if out is None or out.data_ptr() & 15 or any(out.stride(axis) != stride for axis, stride in moving):
            out = new_out()
        return out, new_stats and new_stats()

    return allocate


def quantized_buffers(x: Tensor, dtype: torch.dtype, by_block: bool) -> tuple[Tensor, Tensor]:
    blocks = [(x.shape[2] + SCALE_BLOCK - 1) // SCALE_BLOCK] if by_block else []
    return empty_in_order_of(x, dtype=dtype), x.new_empty((*x.shape[:2], *blocks), dtype=torch.float32)
