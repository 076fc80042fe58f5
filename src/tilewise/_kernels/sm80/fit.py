"""Which calls the sm_80 kernels suit. The portable kernels take the rest."""

from tilewise._kernels.shared.gpu import required_gpu
from tilewise._problem import Problem, Tensors


def suits(problem: Problem, tensors: Tensors) -> bool:
    return required_gpu(problem.device).capability == 80
