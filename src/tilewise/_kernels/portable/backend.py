"""What the `triton` backend takes."""

import torch

from tilewise._kernels import Forward
from tilewise._kernels.portable.append import plan_append
from tilewise._kernels.portable.forward import plan_prefill
from tilewise._kernels.portable.gradients import plan_backward
from tilewise._kernels.portable.quantize import plan_quantize
from tilewise._kernels.portable.routes import decodes_all, plan_route
from tilewise._kernels.portable.tiles import table_width, tile_for
from tilewise._kernels.shared.gpu import INTERPRETED, gpu_of, required_gpu
from tilewise._problem import FP8_DTYPES, TRAINING_STATS, Problem, Tensors

__all__ = ["plan_append", "plan_backward", "plan_forward", "plan_quantize", "refusal", "summary", "takes_fp8"]


def refusal(problem: Problem, tensors: Tensors, insisted: bool) -> str | None:
    gpu, dtypes = gpu_of(problem.device), {tensor.dtype for tensor in tensors[:3]}
    if gpu is None or (INTERPRETED and not insisted):
        return f"the tensors are on {problem.device}, and it needs an NVIDIA GPU"
    if gpu.capability < 80:
        return f"the GPU is sm_{gpu.capability}, and it needs sm_80 or later"
    if torch.float64 in dtypes:
        return "it does not take float64"
    if dtypes.intersection(FP8_DTYPES) and gpu.capability < 89:
        return f"the GPU is sm_{gpu.capability}, and FP8 needs sm_89 or later"
    if INTERPRETED and not dtypes <= {torch.float16, torch.float32}:
        return "Triton's interpreter computes only float16 and float32 rightly"
    wide_float32 = tensors.q.dtype == torch.float32 and table_width(problem) == 512
    if wide_float32 and problem.stat_planes == TRAINING_STATS and gpu.shared_memory < 160 << 10 and not INTERPRETED:
        return "float32 gradients at a head dim over 256 do not fit this GPU's shared memory"
    return None


def takes_fp8(device: torch.device) -> bool:
    gpu = gpu_of(device)
    return gpu is not None and gpu.capability >= 89 and not INTERPRETED


def summary(problem: Problem, tensors: Tensors) -> str:
    if decodes_all(problem, tensors):
        return "split-key decode kernel"
    tile = tile_for("forward", required_gpu(problem.device), tensors.q.dtype, table_width(problem))
    return f"portable kernel, {tile.rows} queries by {tile.keys} keys"


def plan_forward(problem: Problem, tensors: Tensors) -> Forward:
    return plan_route(problem, tensors, plan_prefill, may_decode=True)
