"""The boxes in which TMA brings a persistent forward kernel its keys and values."""

import math

from torch import Tensor

from tilewise._kernels.gluon.descriptors import Geometry
from tilewise._problem import Problem

# Of one swizzled strip of a tile.
_STRIP_BYTES = 128


def streamed(problem: Problem, tensor: Tensor, keys: int, width: int) -> Geometry:
    if problem.page_size is None:
        return Geometry(tensor, keys, width, problem.ragged)
    strip = _STRIP_BYTES // tensor.element_size()
    return Geometry(tensor, math.gcd(keys, problem.page_size), min(width, strip), True)
