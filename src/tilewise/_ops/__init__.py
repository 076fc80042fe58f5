"""Runs a call: directly, under autograd, or through a torch.library operator.

An operator costs 10 to 30 µs of host time, so plain eager calls go round it, and all others go through it.
"""

import torch
from torch import Tensor
from torch._C import _increment_version

from tilewise import _dispatch
from tilewise._ops import operators
from tilewise._ops.backward import EagerAttention
from tilewise._ops.routing import needs_operator
from tilewise._ops.schema import flatten
from tilewise._problem import TRAINING_STATS, NewTokens, Options, Tensors


def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    """The output and the row statistics. Differentiable when the options ask for the training statistics."""
    if needs_operator(tensors):
        return torch.ops.tilewise.attention(*flatten(tensors, options))
    if options.stat_planes == TRAINING_STATS:
        return EagerAttention.apply(*tensors, options)
    return _dispatch.forward(tensors, options)(tensors)


def append_and_attend(
    tensors: Tensors, options: Options, new: NewTokens, interleaved: bool
) -> tuple[Tensor, Tensor | None]:
    """Writes new keys and values to the cache first. If the keys are rotated, so is q."""
    if needs_operator((*tensors, *new)):
        append = operators.append
        if torch.compiler.is_dynamo_compiling():
            # It imports the whole compiler.
            from tilewise._ops.pooled_caches import append
        rotated = append(*new, interleaved, *flatten(tensors, options))
        return attend(tensors if new.cos is None else Tensors(rotated, *tensors[1:]), options)
    rotated = _dispatch.append(tensors, options, new, interleaved)(tensors, new)
    # Autograd cannot see a kernel's write.
    _increment_version(tensors[1:3])
    if new.cos is not None:
        tensors = Tensors(rotated, *tensors[1:])
    return _dispatch.forward(tensors, options)(tensors)


def quantize(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> tuple[Tensor, Tensor]:
    if needs_operator((x,)):
        return torch.ops.tilewise.quantize_fp8(x, dtype, by_block, rotate)
    return _dispatch.quantizer(x, dtype, by_block, rotate)(x)
