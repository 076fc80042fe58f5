"""What the `hopper` backend takes."""

from tilewise._kernels import Forward
from tilewise._kernels.portable.backend import plan_append, plan_quantize, takes_fp8
from tilewise._kernels.portable.routes import decodes_all, plan_route
from tilewise._kernels.shared.gpu import INTERPRETED, gpu_of
from tilewise._kernels.sm90.descriptors import is_addressable
from tilewise._kernels.sm90.gradients import plan_backward
from tilewise._kernels.sm90.prefill import plan_prefill
from tilewise._kernels.sm90.tiles import MAX_HEAD_DIM, SHORT, forward_config, is_short
from tilewise._problem import FP8_DTYPES, HALF_DTYPES, Problem, Tensors

__all__ = ["plan_append", "plan_backward", "plan_forward", "plan_quantize", "refusal", "summary", "takes_fp8"]

# A swizzled tile repeats every 8 rows, so a page must hold whole repeats.
_PAGE_MULTIPLE = 8


def refusal(problem: Problem, tensors: Tensors, insisted: bool) -> str | None:
    gpu = gpu_of(problem.device)
    if gpu is None or gpu.capability != 90:
        found = f"on {problem.device}" if gpu is None or INTERPRETED else f"on an sm_{gpu.capability} GPU"
        return f"the tensors are {found}, and it needs a Hopper GPU (sm_90)"
    if tensors.q.dtype not in HALF_DTYPES + FP8_DTYPES:
        return f"q is {tensors.q.dtype}, and it takes float16, bfloat16 and FP8"
    if problem.cached and {tensors.k.dtype, tensors.v.dtype} != {tensors.q.dtype}:
        return "it does not take an FP8 cache"
    if max(problem.qk_dim, problem.v_dim) > MAX_HEAD_DIM:
        return f"the head dim is {max(problem.qk_dim, problem.v_dim)}, and it takes up to {MAX_HEAD_DIM}"
    if tensors.mask is not None or tensors.bias is not None:
        return f"it does not take {'bias' if tensors.mask is None else 'mask'}"
    if problem.page_size is not None and (problem.page_size % _PAGE_MULTIPLE or tensors.left_padding is not None):
        return f"it takes pages of a multiple of {_PAGE_MULTIPLE} tokens, without left_padding"
    for name, tensor in zip("qkv", tensors[:3], strict=True):
        if tensor.numel() and not is_addressable(tensor, problem.ragged):
            return f"TMA cannot address {name}: it needs a last stride of 1, and the base and other strides on 16 bytes"
    if tensors.q.dtype in FP8_DTYPES and problem.v_dim % 8:
        return f"v has head dim {problem.v_dim}, and with FP8 it takes multiples of 8"
    if problem.splits is not None and not problem.packed:
        return "splits is for the `triton` backend's decode kernel"
    if not insisted and decodes_all(problem, tensors):
        return "the queries are few, so splitting the keys is faster"
    return None


def summary(problem: Problem, tensors: Tensors) -> str:
    if is_short(problem):
        return f"Gluon kernel for short sequences, 64 queries by {SHORT.keys} keys"
    config = forward_config(problem, tensors)
    return f"warp-specialised Gluon kernel, {64 * config.groups} queries by {config.keys} keys"


def plan_forward(problem: Problem, tensors: Tensors) -> Forward:
    return plan_route(problem, tensors, plan_prefill, may_decode=False)
