"""The `torch.ops.tilewise` operators, with the shapes that tracing needs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise import _dispatch
from tilewise._checks import check_new_tokens, check_room, describe
from tilewise._kernels.shared.buffers import empty_in_order_of, quantized_buffers
from tilewise._ops import flops
from tilewise._ops.backward import backward, keep_for_backward, run_backward
from tilewise._ops.mapping import entry_by_entry
from tilewise._ops.schema import CALL, NEW_TOKENS, split, split_append
from tilewise._ops.transforms import refuse_double_backward
from tilewise._problem import NO_STATS, NewTokens, Options, Saved, Tensors


def run_forward(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    out, stats = _dispatch.forward(tensors, options)(tensors)
    return out, out.new_empty(0) if stats is None else stats


def attention_shapes(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    flops.register()
    problem = describe(tensors, options)
    out = empty_in_order_of(tensors.q, tensors.v.shape[3], problem.out_dtype)
    if options.stat_planes == NO_STATS:
        return out, out.new_empty(0)
    return out, out.new_empty(problem.stats_shape, dtype=problem.stats_dtype)


@torch.library.custom_op("tilewise::attention", mutates_args=(), schema=f"({CALL}) -> (Tensor, Tensor)")
def _attention_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    return run_forward(*split(arguments))


_attention_op.register_fake(lambda *arguments: attention_shapes(*split(arguments)))
_attention_op.register_autograd(
    backward, setup_context=lambda ctx, inputs, output: keep_for_backward(ctx, *split(inputs), *output)
)


@torch.library.custom_op(
    "tilewise::attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool bias_gradient, {CALL})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def _backward_op(*arguments: Any) -> tuple[Tensor, ...]:
    saved = Saved(*arguments[:4])
    found = run_backward(*split(arguments[5:]), saved, arguments[4])
    return tuple(saved.out.new_empty(0) if gradient is None else gradient for gradient in found)


@_backward_op.register_fake
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    out, bias_gradient, (tensors, _) = arguments[0], arguments[4], split(arguments[5:])
    extras = (tensors.bias if bias_gradient else None, tensors.sinks)
    return (
        *(empty_in_order_of(tensor) for tensor in tensors[:3]),
        *(out.new_empty(0) if tensor is None else tensor.new_empty(tensor.shape) for tensor in extras),
    )


_backward_op.register_autograd(refuse_double_backward)


def append(*arguments: Any) -> Tensor:
    """The operator, but for a negated cache, to which the dispatcher would copy the operator's result."""
    for name, cache in zip(("k_cache", "v_cache"), split_append(arguments)[0][1:3], strict=True):
        if not torch.compiler.is_dynamo_compiling() and cache.is_neg():
            raise ValueError(f"{name} is lazily negated, so it cannot be written; replace it by its resolve_neg()")
    return torch.ops.tilewise.append(*arguments)


def _run_append(tensors: Tensors, options: Options, new: NewTokens, interleaved: bool) -> Tensor:
    rotated = _dispatch.append(tensors, options, new, interleaved)(tensors, new)
    return tensors.q.new_empty(0) if new.cos is None else rotated


def _rotated_shape(tensors: Tensors, new: NewTokens) -> Tensor:
    return tensors.q.new_empty(0) if new.cos is None else empty_in_order_of(tensors.q)


@torch.library.custom_op(
    "tilewise::append",
    mutates_args=("k", "v"),
    schema=f"({NEW_TOKENS}, {CALL.replace('Tensor k, Tensor v', 'Tensor(a!) k, Tensor(b!) v')}) -> Tensor",
)
def _append_op(*arguments: Any) -> Tensor:
    return _run_append(*split_append(arguments))


@_append_op.register_fake
def _append_shapes(*arguments: Any) -> Tensor:
    tensors, options, new, _ = split_append(arguments)
    check_new_tokens(tensors, new, describe(tensors, options))
    return _rotated_shape(tensors, new)


@torch.library.custom_op(
    "tilewise::append_to_pools",
    mutates_args=("k", "v"),
    schema=f"(SymInt[] k_place, SymInt[] v_place, ScalarType k_dtype, ScalarType v_dtype, {NEW_TOKENS}, "
    f"{CALL.replace('Tensor k, Tensor v', 'Tensor(a!)? k, Tensor(b!)? v')}) -> Tensor",
)
def _append_to_pools_op(*arguments: Any) -> Tensor:
    """k and v are the tensors that the caches are views of, or None for a cache that is not to be written."""
    tensors, *rest = split_append(arguments[4:])
    pools, device = (tensors.k, tensors.v), tensors.q.device
    k, v = (_cache_in(pool, arguments[i], arguments[2 + i], device) for i, pool in enumerate(pools))
    return _run_append(tensors._replace(k=k, v=v), *rest)  # type: ignore[arg-type]


def _cache_in(pool: Tensor | None, place: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`place` is four sizes, four strides and an offset from the pool's start."""
    if pool is None:
        # The kernel always writes both caches. The slots of this stand-in overlap, so it takes little memory.
        return torch.empty_strided(place[:4], (16, 16, 16, 1), dtype=dtype, device=device)
    return pool.as_strided(place[:4], place[4:8], pool.storage_offset() + place[8])


@_append_to_pools_op.register_fake
def _append_to_pools_shapes(*arguments: Any) -> Tensor:
    tensors, _, new, _ = split_append(arguments[4:])
    return _rotated_shape(tensors, new)


@torch.library.custom_op("tilewise::quantize_fp8", mutates_args=())
def _quantize_op(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> tuple[Tensor, Tensor]:
    return _dispatch.quantizer(x, dtype, by_block, rotate)(x)


@_quantize_op.register_fake
def _quantize_shapes(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> tuple[Tensor, Tensor]:
    return quantized_buffers(x, dtype, by_block)


_quantize_op.register_vmap(lambda info, axes, *call: entry_by_entry(_quantize_op, info.batch_size, axes, call))


@torch.library.custom_op("tilewise::packed_cache_lengths", mutates_args=())
def packed_cache_lengths(q_offsets: Tensor, tokens: int, length: int, capacity: int) -> Tensor:
    """`length` for each sequence, if each has room for its new tokens. It is an operator since it reads the offsets."""
    sequences = len(q_offsets) - 1
    if q_offsets.is_cuda and torch.cuda.is_current_stream_capturing():
        # A capture cannot wait for the offsets, but the longest sequence has at least the mean count.
        longest = -(-tokens // sequences)
    else:
        longest = int(q_offsets.clamp(0, tokens).diff().max())
    check_room(length, longest, capacity)
    return q_offsets.new_full((sequences,), length)


@packed_cache_lengths.register_fake
def _packed_cache_lengths_shape(q_offsets: Tensor, tokens: int, length: int, capacity: int) -> Tensor:
    return q_offsets.new_empty(q_offsets.shape[0] - 1)
