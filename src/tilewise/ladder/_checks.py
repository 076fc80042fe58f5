"""Refuses what a rung does not take, so that the rungs' own files hold nothing but the algorithm."""

import importlib.util

import torch
from torch import Tensor

from tilewise.ladder._catalog import Rung

_MAX_GRID_AXIS = 65535


def device_refusal(entry: Rung, device: torch.device) -> str | None:
    """What the rung needs that this device lacks, if anything."""
    if entry.needs == "pytorch":
        return None
    if importlib.util.find_spec("triton") is None:
        return "needs Triton 3.6 or later"
    import triton

    if triton.knobs.runtime.interpret and entry.needs == "triton":
        return None
    if device.type != "cuda":
        if entry.needs == "triton":
            return "needs CUDA tensors, or TRITON_INTERPRET=1 set before Triton is imported"
        return "needs a Hopper GPU" if entry.needs == "hopper" else "needs a CUDA GPU"
    if triton.knobs.runtime.interpret:
        return "needs TRITON_INTERPRET unset"
    capability = torch.cuda.get_device_capability(device)
    if entry.needs == "hopper" and capability != (9, 0):
        return "needs a Hopper GPU"
    if entry.uses_tma and capability < (9, 0):
        return "needs a GPU with TMA: Hopper or later"
    return None


def dim_refusal(entry: Rung, dim: int) -> str | None:
    if entry.max_dim is not None and dim > entry.max_dim:
        return f"takes head dims to {entry.max_dim}, not {dim}"
    if dim % entry.dim_multiple:
        return f"needs a head dim that is a multiple of {entry.dim_multiple}, not {dim}"
    return None


def check_inputs(entry: Rung, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> None:
    tensors = {"q": q, "k": k, "v": v}
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; pass a tensor")
        if x.ndim != 4 or x.numel() == 0:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; pass (batch, heads, seq, dim), none of them 0")
        if x.dtype != q.dtype:
            raise TypeError(f"{name} is {x.dtype} and q is {q.dtype}; cast them to one dtype")
        if x.device != q.device:
            raise ValueError(f"{name} is on {x.device} and q on {q.device}; move them to one device")
    if q.dtype not in entry.dtypes:
        raise TypeError(f"q is {q.dtype}; the {entry.name} rung takes {' or '.join(map(str, entry.dtypes))}")
    if k.shape != v.shape or k.shape[:2] != q.shape[:2] or k.shape[3] != q.shape[3]:
        raise ValueError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}; on the ladder only "
            "q's length may differ, so use tilewise.attention for grouped heads or another width of v"
        )
    if causal and q.shape[2] > k.shape[2]:
        raise ValueError(
            f"causal with {q.shape[2]} queries and {k.shape[2]} keys leaves rows with no key; use tilewise.attention"
        )
    if reason := dim_refusal(entry, q.shape[3]):
        raise ValueError(f"the {entry.name} rung {reason}; use tilewise.attention")
    if entry.needs != "pytorch":
        _check_kernel_inputs(entry, tensors)


def _check_kernel_inputs(entry: Rung, tensors: dict[str, Tensor]) -> None:
    q = tensors["q"]
    if max(q.shape[:2]) > _MAX_GRID_AXIS:
        raise ValueError(f"q has shape {tuple(q.shape)}; the {entry.name} rung takes batch and heads to 65535")
    for name, x in tensors.items():
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, which the {entry.name} rung lacks; use tilewise.attention")
        if entry.uses_tma and not _suits_tma(x):
            raise ValueError(
                f"{name} has strides {x.stride()}; TMA needs a last stride of 1, and the start and the other "
                f"strides on 16 bytes, so pass {name}.clone(memory_format=torch.contiguous_format)"
            )
    if reason := device_refusal(entry, q.device):
        raise ValueError(f"q is on {q.device}, and the {entry.name} rung {reason}")
    if q.dtype is torch.bfloat16 and q.device.type != "cuda":
        raise TypeError("q is torch.bfloat16, which Triton's interpreter gets wrong; cast it to torch.float16")


def _suits_tma(x: Tensor) -> bool:
    steps = [stride * x.element_size() for stride in x.stride()[:3]]
    return x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(step > 0 and step % 16 == 0 for step in steps)
