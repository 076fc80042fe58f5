"""Attention that allows what torch's math backend does: a double backward, and changing the output in place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewise import _ops
from tilewise._kernels.shared import dropout_mask
from tilewise._ops import detours
from tilewise._ops.backward import backward, gradients, keep_for_backward
from tilewise._ops.routing import needs_operator
from tilewise._ops.transforms import layers
from tilewise._problem import TRAINING_STATS, Options, Tensors
from tilewise._reference import reference_attention


def twice_differentiable(warn: Callable[[str], None], tensors: Tensors, options: Options) -> tuple[Tensor, None]:
    """For the options of SDPA. `warn` is told when a backward pass has to run in plain torch."""

    def unwrapped(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
        if options.stat_planes != TRAINING_STATS:
            return _ops.attend(tensors, options)
        return _Attention.apply(*tensors, options, warn)

    def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
        if needs_operator(tensors):
            return detours.attend(attend, gradients, unwrapped, tensors, options)
        return unwrapped(tensors, options)

    out, _ = attend(tensors, options)
    # The backward pass reads the output, so a program that may change it gets a copy.
    kept = any(x.requires_grad for x in layers(out))
    return out.clone(memory_format=torch.contiguous_format) if kept else out, None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        tensors, (options, ctx.warn) = Tensors(*arguments[:-2]), arguments[-2:]
        out, stats = _ops.attend(tensors, options)
        assert stats is not None
        keep_for_backward(ctx, tensors, options, out, stats)
        return out, stats

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        create_graph, d_out = torch.is_grad_enabled(), upstream[0]
        if d_out is None:
            return (None,) * len(ctx.needs_input_grad)
        if not create_graph and forward_ad._current_level < 0:
            return backward(ctx, d_out, None)
        ctx.warn("tilewise has no second derivative, so a backward pass that may be differentiated stores all scores")
        with torch.enable_grad():
            # Views keep the gradients apart when one tensor is both key and value.
            inputs = [None if x is None else x.view_as(x) for x in ctx.saved_tensors[2:]]
            out = _in_plain_torch(Tensors(*inputs), ctx.options)  # type: ignore[arg-type]
        learned = [x for x, needed in zip(inputs, ctx.needs_input_grad, strict=False) if x is not None and needed]
        found = iter(torch.autograd.grad(out, learned, d_out, create_graph=create_graph))
        return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


def _in_plain_torch(tensors: Tensors, options: Options) -> Tensor:
    (q, k, v), mask, factors = tensors[:3], tensors.mask, None
    if options.causal:
        seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        mask = seen if mask is None else mask & seen
    if tensors.dropout_seed is not None:
        places = dropout_mask.every_place(*q.shape[:3], k.shape[2], device=q.device)
        kept = dropout_mask.kept(tensors.dropout_seed, options.dropout_p, *places)
        factors = kept.double() * dropout_mask.keep_scale(options.dropout_p)
    dtype = torch.promote_types(q.dtype, torch.float32)
    with torch.autocast(q.device.type, enabled=False):
        out, _ = reference_attention(
            q, k, v, scale=options.scale, mask=mask, bias=tensors.bias, dropout_factors=factors, dtype=dtype
        )
    return out.to(q.dtype)
