"""Autograd and the torch.library operators.

An operator costs 10 to 30 µs of host time, so plain eager calls go round it, and anything that traces goes through it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewise import _dispatch
from tilewise._checks import check_new_tokens, describe
from tilewise._kernels.shared.buffers import empty_in_order_of, quantized_buffers
from tilewise._problem import LOG2_E, NO_STATS, TRAINING_STATS, NewTokens, Options, Saved, Tensors, Wanted

_TENSOR_COUNT, _OPTION_COUNT = 17, 13
_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", int | None: "SymInt?", float | None: "float?"}
_TENSOR_SCHEMA = "Tensor q, Tensor k, Tensor v, " + ", ".join(
    f"Tensor? {name}" for name in Tensors._fields[3:_TENSOR_COUNT]
)
_OPTION_SCHEMA = ", ".join(
    f"{'str?' if name == 'backend' else _SCHEMA_TYPES[kind]} {name}"
    for name, kind in [*Options.__annotations__.items()][:_OPTION_COUNT]
)
_CALL_SCHEMA = f"{_TENSOR_SCHEMA}, {_OPTION_SCHEMA}"


def is_traced(q: Tensor) -> bool:
    return (
        torch.compiler.is_compiling()
        or type(q) is not Tensor
        or q.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )


def refuse_transforms() -> None:
    """A kernel reads plain memory, so it would miss a transform's batch axis and drop a tangent."""
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "tilewise does not run under torch.func transforms such as vmap, grad and jvp; "
            "fold the mapped axis into the batch, and take gradients with torch.autograd.grad"
        )
    # Looking for tangents would not do: under torch.compile they are hidden, or lost before they get here.
    if forward_ad._current_level >= 0:
        raise RuntimeError(
            "tilewise has no forward-mode derivative; "
            "call it outside forward_ad.dual_level, or use torch's math attention backend"
        )


def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    """The output and the row statistics. Differentiable when the options ask for the training statistics."""
    refuse_transforms()
    if is_traced(tensors.q):
        return torch.ops.tilewise.attention(*tensors[:_TENSOR_COUNT], *options[:_OPTION_COUNT])
    if options.stat_planes == TRAINING_STATS:
        return _EagerAttention.apply(*tensors[:_TENSOR_COUNT], options)
    return _dispatch.forward(tensors, options)(tensors)


def append(tensors: Tensors, options: Options, new: NewTokens, interleaved: bool) -> Tensor:
    """Writes new keys and values to the cache, and returns q, rotated if the keys were."""
    refuse_transforms()
    if is_traced(tensors.q):
        rotated = torch.ops.tilewise.append(*new, interleaved, *tensors[:_TENSOR_COUNT], *options[:_OPTION_COUNT])
        return tensors.q if new.cos is None else rotated
    return _dispatch.append(tensors, options, new, interleaved)(tensors, new)


def gradients_from_lse(
    tensors: Tensors, options: Options, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """These keys' share of dq, with dk and dv, when `out` and `lse` were taken over more keys than these."""
    saved = Saved(out, torch.stack([lse, lse * LOG2_E, torch.zeros_like(lse)]), d_out, d_lse)
    return _gradients(tensors, options._replace(stat_planes=TRAINING_STATS), saved, False)[:3]


def _split(arguments: Sequence[Any]) -> tuple[Tensors, Options]:
    return Tensors(*arguments[:_TENSOR_COUNT]), Options(*arguments[_TENSOR_COUNT:])


def _gradients(
    tensors: Tensors, options: Options, saved: Saved, bias_gradient: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    saved = saved._replace(stats=saved.stats.contiguous())
    found = _dispatch.backward(tensors, options, saved, Wanted(bias_gradient))(tensors, saved)
    d_sinks = None
    if tensors.sinks is not None:
        sinks = tensors.sinks.to(saved.stats.dtype)[:, None] * LOG2_E
        weights = torch.exp2(sinks - saved.stats[1] - saved.stats[2]).masked_fill(sinks.isneginf(), 0)
        d_sinks = -(weights * found.delta).sum((0, 2)).to(tensors.sinks.dtype)
    return found.q, found.k, found.v, found.bias, d_sinks


def _keep_for_backward(ctx: Any, tensors: Tensors, options: Options, out: Tensor, stats: Tensor) -> None:
    ctx.save_for_backward(out, stats, *tensors)
    ctx.set_materialize_grads(False)
    ctx.options = options


def _backward(ctx: Any, d_out: Tensor | None, d_stats: Tensor | None) -> tuple[Tensor | None, ...]:
    """Gradients of q, k, v, bias and sinks, then None for every other tensor."""
    out, stats, *inputs = ctx.saved_tensors
    tensors, bias_gradient = Tensors(*inputs), ctx.needs_input_grad[3]
    if ctx.options.stat_planes != TRAINING_STATS:
        raise RuntimeError("this attention call was traced without gradients; trace it with inputs that require them")
    refuse_transforms()
    if any(x is not None and torch._C._functorch.is_legacy_batchedtensor(x) for x in (d_out, d_stats)):
        raise RuntimeError(
            "tilewise attention takes one upstream gradient at a time; leave is_grads_batched and vectorize unset"
        )
    d_out = torch.zeros_like(out) if d_out is None else d_out
    saved = Saved(out, stats, d_out, None if d_stats is None else d_stats[0])
    found: Sequence[Tensor | None]
    # With create_graph=True the operator is used as well, for the error that it gives when differentiated.
    if torch.is_grad_enabled() or is_traced(d_out):
        *qkv, d_bias, d_sinks = torch.ops.tilewise.attention_backward(
            *saved, bias_gradient, *tensors[:_TENSOR_COUNT], *ctx.options[:_OPTION_COUNT]
        )
        found = (*qkv, d_bias if bias_gradient else None, None if tensors.sinks is None else d_sinks)
    else:
        found = _gradients(tensors, ctx.options, saved, bias_gradient)
    return (*found, *[None] * (_TENSOR_COUNT - len(found)))


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        tensors, options = Tensors(*arguments[:-1]), arguments[-1]
        out, stats = _dispatch.forward(tensors, options)(tensors)
        assert stats is not None
        _keep_for_backward(ctx, tensors, options, out, stats)
        return out, stats

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return (*_backward(ctx, *upstream), None)


@torch.library.custom_op("tilewise::attention", mutates_args=(), schema=f"({_CALL_SCHEMA}) -> (Tensor, Tensor)")
def _attention_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = _split(arguments)
    out, stats = _dispatch.forward(tensors, options)(tensors)
    return out, out.new_empty(0) if stats is None else stats


@_attention_op.register_fake
def _attention_shapes(*arguments: Any) -> tuple[Tensor, Tensor]:
    tensors, options = _split(arguments)
    problem = describe(tensors, options)
    out = empty_in_order_of(tensors.q, tensors.v.shape[3], problem.out_dtype)
    if options.stat_planes == NO_STATS:
        return out, out.new_empty(0)
    return out, out.new_empty(problem.stats_shape, dtype=problem.stats_dtype)


_attention_op.register_autograd(
    lambda ctx, *upstream: (*_backward(ctx, *upstream), *[None] * _OPTION_COUNT),
    setup_context=lambda ctx, inputs, output: _keep_for_backward(ctx, *_split(inputs), *output),
)


@torch.library.custom_op(
    "tilewise::attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool bias_gradient, {_CALL_SCHEMA})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    saved = Saved(*arguments[:4])
    found = _gradients(*_split(arguments[5:]), saved, arguments[4])
    return tuple(saved.out.new_empty(0) if gradient is None else gradient for gradient in found)


@_backward_op.register_fake
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    out, bias_gradient, (tensors, _) = arguments[0], arguments[4], _split(arguments[5:])
    extras = (tensors.bias if bias_gradient else None, tensors.sinks)
    return (
        *(empty_in_order_of(tensor) for tensor in tensors[:3]),
        *(out.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in extras),
    )


def _refuse_double_backward(ctx: Any, *upstream: Tensor) -> None:
    raise RuntimeError(
        "tilewise attention has no second derivative; for a double backward, use torch's math attention backend"
    )


_backward_op.register_autograd(_refuse_double_backward)


@torch.library.custom_op(
    "tilewise::append",
    mutates_args=("k", "v"),
    schema="(Tensor new_k, Tensor new_v, Tensor? cos, Tensor? sin, bool interleaved, "
    + _CALL_SCHEMA.replace("Tensor k, Tensor v", "Tensor(a!) k, Tensor(b!) v")
    + ") -> Tensor",
)
def _append_op(*arguments: Any) -> Tensor:
    new, (tensors, options) = NewTokens(*arguments[:4]), _split(arguments[5:])
    rotated = _dispatch.append(tensors, options, new, arguments[4])(tensors, new)
    return tensors.q.new_empty(0) if new.cos is None else rotated


@_append_op.register_fake
def _append_shapes(*arguments: Any) -> Tensor:
    new, (tensors, options) = NewTokens(*arguments[:4]), _split(arguments[5:])
    check_new_tokens(tensors, new, describe(tensors, options))
    return tensors.q.new_empty(0) if new.cos is None else empty_in_order_of(tensors.q)


@torch.library.custom_op("tilewise::quantize_fp8", mutates_args=())
def quantize(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> tuple[Tensor, Tensor]:
    return _dispatch.quantizer(x, dtype, by_block, rotate)(x)


@quantize.register_fake
def _quantize_shapes(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> tuple[Tensor, Tensor]:
    return quantized_buffers(x, dtype, by_block)
