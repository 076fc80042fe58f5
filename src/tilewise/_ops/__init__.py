"""Runs a call: directly, under autograd, or through a torch.library operator.

An operator costs 10 to 30 µs of host time, so plain eager calls go round it, and all others go through it.
"""

import torch
from torch import Tensor
from torch._C import _increment_version, _is_alias_of, is_grad_enabled  # type: ignore[attr-defined]

from tilewise import _dispatch
from tilewise._ops import detours, operators
from tilewise._ops.backward import attend_with_gradients, gradients
from tilewise._ops.routing import check_written, is_dtensor, needs_operator
from tilewise._ops.schema import flatten
from tilewise._problem import TRAINING_STATS, NewTokens, Options, Tensors


def attend(tensors: Tensors, options: Options, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """The output and the row statistics. Differentiable when the options ask for the training statistics."""
    if out is not None:
        return out, _attend_into(out, tensors, options)
    if needs_operator(tensors):
        return detours.attend(attend, gradients, _through_operator, tensors, options)
    # Inside another autograd function's forward pass, gradients are off.
    if options.stat_planes == TRAINING_STATS and is_grad_enabled():
        return attend_with_gradients(tensors, options)
    return _dispatch.forward(tensors, options)(tensors)


def _through_operator(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    return torch.ops.tilewise.attention(*flatten(tensors, options))


def _attend_into(out: Tensor, tensors: Tensors, options: Options) -> Tensor | None:
    """A kernel may read an input again after it has written some rows, so an `out` in an input's memory gets a copy."""
    if needs_operator((*tensors, out)) or any([x is not None and _is_alias_of(out, x) for x in tensors]):  # noqa: C419
        if is_dtensor(out) != is_dtensor(tensors.q):
            raise TypeError("only one of out and q is a DTensor; make out with torch.empty_like(q), or leave it unset")
        found, stats = attend(tensors, options)
    else:
        found, stats = _dispatch.forward(tensors, options)(tensors, out)
    if found is out:
        _increment_version((out,))
    else:
        out.copy_(found)
    return stats


def append_and_attend(
    tensors: Tensors, options: Options, new: NewTokens, interleaved: bool, out: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Writes new keys and values to the cache first. If the keys are rotated, so is q."""
    if needs_operator((*tensors, *new)):
        check_written("cached_attention", {"q": tensors.q, "k_cache": tensors.k, "v_cache": tensors.v} | new._asdict())
        append = operators.append
        if torch.compiler.is_dynamo_compiling():
            # It imports the whole compiler.
            from tilewise._ops.pooled_caches import append
        rotated = append(*new, interleaved, *flatten(tensors, options))
        return attend(tensors if new.cos is None else Tensors(rotated, *tensors[1:]), options, out)
    rotated = _dispatch.append(tensors, options, new, interleaved)(tensors, new)
    # Autograd cannot see a kernel's write.
    _increment_version(tensors[1:3])
    if new.cos is not None:
        tensors = Tensors(rotated, *tensors[1:])
    return _dispatch.forward(tensors, options)(tensors) if out is None else attend(tensors, options, out)


def quantize(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> tuple[Tensor, Tensor]:
    if needs_operator((x,)):
        if is_dtensor(x):
            from tilewise._ops import sharded

            return sharded.by_batch_and_head(lambda shard: quantize(shard, dtype, by_block, rotate), x)
        return torch.ops.tilewise.quantize_fp8(x, dtype, by_block, rotate)
    return _dispatch.quantizer(x, dtype, by_block, rotate)(x)
