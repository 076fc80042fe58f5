"""Which calls the sm_80 kernels suit. The portable kernels take the rest."""

import torch
from torch import Tensor

from tilewise._kernels.shared.gpu import INTERPRETED, required_gpu
from tilewise._kernels.shared.views import is_aligned
from tilewise._problem import Problem, Tensors

CAPABILITIES = () if INTERPRETED else range(80, 90)
# Offsets within a tile of up to 256 rows have 32 bits.
_LARGEST_ROW_STRIDE = 1 << 22
# Narrower heads would leave most of a tile's 64 columns empty.
_NARROWEST_HEAD = 40


def suits(problem: Problem, tensors: Tensors) -> bool:
    """The forward kernel takes maxima before it scales, so the factors must be positive in float32."""
    dims, cap, limits = (problem.qk_dim, problem.v_dim), problem.softcap or 1.0, torch.finfo(torch.float32)
    return (
        required_gpu(problem.device).capability in CAPABILITIES
        and max(dims) >= _NARROWEST_HEAD
        and all(dim % 8 == 0 for dim in dims)
        and all(limits.tiny < factor < limits.max / 2 for factor in (problem.scale, cap))
        and all(map(can_copy, tensors[:3]))
    )


def can_copy(tensor: Tensor) -> bool:
    return is_aligned(tensor) and (tensor.shape[2] == 1 or tensor.stride(2) <= _LARGEST_ROW_STRIDE)
