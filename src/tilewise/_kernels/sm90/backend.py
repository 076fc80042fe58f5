"""What the `hopper` backend needs of the GPU and of the tensors' memory."""

from tilewise._kernels.gluon.descriptors import is_addressable
from tilewise._kernels.shared.gpu import INTERPRETED, gpu_of
from tilewise._problem import FP8_DTYPES, Problem, Tensors


def device_objection(problem: Problem, tensors: Tensors, insisted: bool) -> str | None:
    gpu = gpu_of(problem.device)
    if gpu is None or gpu.capability != 90:
        found = f"on {problem.device}" if gpu is None or INTERPRETED else f"on an sm_{gpu.capability} GPU"
        return f"the tensors are {found}, and it needs a Hopper GPU (sm_90)"
    return None


def layout_objection(problem: Problem, tensors: Tensors) -> str | None:
    for name, tensor in zip("qkv", tensors[:3], strict=True):
        if tensor.numel() and not is_addressable(tensor, problem.ragged):
            return f"TMA cannot address {name}: it needs a last stride of 1, and the base and other strides on 16 bytes"
    if tensors.q.dtype in FP8_DTYPES and problem.v_dim % 8:
        return f"v has head dim {problem.v_dim}, and with FP8 it takes multiples of 8"
    return None
