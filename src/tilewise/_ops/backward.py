"""The backward pass, as eager autograd, the operators and ring attention share it."""

from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import is_legacy_batchedtensor

from tilewise import _dispatch
from tilewise._ops import flops, transforms
from tilewise._ops.routing import needs_operator
from tilewise._ops.schema import flatten
from tilewise._ops.upstream import strided
from tilewise._problem import LOG2_E, TRAINING_STATS, Options, Saved, Tensors, Wanted

_WITH_GRADIENTS = Tensors._fields.index("sinks") + 1


def gradients(tensors: Tensors, options: Options, saved: Saved, bias_gradient: bool) -> tuple[Any, ...]:
    """Those of q, k, v, bias and sinks. If `saved` was taken over more keys than these, dq is these keys' share."""
    # With create_graph=True the operator is used as well, for the error that it gives when differentiated.
    if needs_operator((*tensors, *saved)) or torch.is_grad_enabled():
        if _are_functorch_transforms_active():
            return transforms.gradients(gradients, tensors, options, saved, bias_gradient)
        return _through_operator(tensors, options, saved, bias_gradient)
    return run_backward(tensors, options, saved, bias_gradient)


def _through_operator(tensors: Tensors, options: Options, saved: Saved, bias_gradient: bool) -> tuple[Any, ...]:
    flops.register()
    *qkv, d_bias, d_sinks = torch.ops.tilewise.attention_backward(*saved, bias_gradient, *flatten(tensors, options))
    return (*qkv, d_bias if bias_gradient else None, None if tensors.sinks is None else d_sinks)


def run_backward(
    tensors: Tensors, options: Options, saved: Saved, bias_gradient: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    if not saved.stats.is_contiguous():
        saved = saved._replace(stats=saved.stats.contiguous())
    found = _dispatch.backward(tensors, options, saved, Wanted(bias_gradient))(tensors, saved)
    d_sinks = None
    if tensors.sinks is not None:
        sinks = tensors.sinks.to(saved.stats.dtype)[:, None] * LOG2_E
        weights = torch.exp2(sinks - saved.stats[1] - saved.stats[2]).masked_fill(sinks.isneginf(), 0)
        d_sinks = -(weights * found.delta).sum((0, 2)).to(tensors.sinks.dtype)
    return found.q, found.k, found.v, found.bias, d_sinks


def stats_from(lse: Tensor) -> Tensor:
    """The training statistics, for a caller that has kept only the log-sum-exp.

    The kernels read the second plane, and take either infinity there for a row with no key.
    """
    return torch.stack([lse, lse * LOG2_E, torch.zeros_like(lse)])


def leading(tensors: Tensors) -> tuple[Any, ...]:
    """The fields up to the last that is set, and all that have gradients. Autograd is slow to pass over a None."""
    end = len(tensors)
    while end > _WITH_GRADIENTS and tensors[end - 1] is None:
        end -= 1
    return tensors[:end]


def keep_for_backward(ctx: Any, tensors: Tensors, options: Options, out: Tensor, stats: Tensor) -> None:
    ctx.save_for_backward(out, stats, *leading(tensors))
    ctx.set_materialize_grads(False)
    ctx.options = options


def backward(ctx: Any, d_out: Tensor | None, d_stats: Tensor | None) -> tuple[Tensor | None, ...]:
    out, stats, *inputs = ctx.saved_tensors
    if ctx.options.stat_planes != TRAINING_STATS:
        raise RuntimeError("this attention call was traced without gradients; trace it with inputs that require them")
    wanted = ctx.needs_input_grad
    found = from_upstream(Tensors(*inputs), ctx.options, out, stats, d_out, d_stats, wanted[3])
    return found + (None,) * (len(wanted) - len(found))


def from_upstream(
    tensors: Tensors,
    options: Options,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor | None,
    d_stats: Tensor | None,
    bias_gradient: bool,
) -> tuple[Any, ...]:
    """`gradients`, for whatever autograd hands on."""
    d_out = torch.zeros_like(out) if d_out is None else strided(d_out)
    saved = Saved(out, stats, d_out, None if d_stats is None else strided(d_stats)[0])
    # For is_grads_batched, torch runs an operator once for each upstream gradient.
    batched = is_legacy_batchedtensor(d_out) or (d_stats is not None and is_legacy_batchedtensor(d_stats))
    return (_through_operator if batched else gradients)(tensors, options, saved, bias_gradient)


def attend_with_gradients(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    return _EagerAttention.apply(*leading(tensors), options)


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        tensors, options = Tensors(*arguments[:-1]), arguments[-1]
        out, stats = _dispatch.forward(tensors, options)(tensors)
        assert stats is not None
        keep_for_backward(ctx, tensors, options, out, stats)
        return out, stats

    backward = staticmethod(backward)  # type: ignore[assignment]
