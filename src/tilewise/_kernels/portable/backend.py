"""What the `triton` backend needs of the GPU."""

import torch

from tilewise._kernels.shared.gpu import INTERPRETED, gpu_of
from tilewise._kernels.shared.integers import table_width
from tilewise._problem import FP8_DTYPES, TRAINING_STATS, Problem, Tensors


def device_objection(problem: Problem, tensors: Tensors, insisted: bool) -> str | None:
    gpu, dtypes = gpu_of(problem.device), {tensor.dtype for tensor in tensors[:3]}
    if gpu is None or (INTERPRETED and not insisted):
        return f"the tensors are on {problem.device}, and it needs an NVIDIA GPU"
    if gpu.capability < 80:
        return f"the GPU is sm_{gpu.capability}, and it needs sm_80 or later"
    if dtypes.intersection(FP8_DTYPES) and gpu.capability < 89:
        return f"the GPU is sm_{gpu.capability}, and FP8 needs sm_89 or later"
    if INTERPRETED and not dtypes <= {torch.float16, torch.float32, torch.float64}:
        return "Triton's interpreter computes only float16 and float32 rightly"
    wide_float32 = tensors.q.dtype == torch.float32 and table_width(problem) == 512
    if wide_float32 and gpu.shared_memory < 160 << 10 and not INTERPRETED:
        if problem.stat_planes == TRAINING_STATS:
            return "float32 gradients at a head dim over 256 do not fit this GPU's shared memory"
        if problem.front or tensors.qv is not None:
            return "latent attention in float32 does not fit this GPU's shared memory"
    return None


def compiles_for(device: torch.device, capability: int) -> bool:
    gpu = gpu_of(device)
    return gpu is not None and gpu.capability >= capability and not INTERPRETED
