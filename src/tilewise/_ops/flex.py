"""Runs a call with a user's functions: directly, under autograd, or through a torch.library operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active

from tilewise import _dispatch
from tilewise._checks.functions import check_captured
from tilewise._kernels.shared.buffers import empty_in_order_of
from tilewise._ops import detours, flops, transforms
from tilewise._ops.mapping import entry_by_entry
from tilewise._ops.operators import attention_shapes, run_forward
from tilewise._ops.routing import is_dtensor, needs_operator
from tilewise._ops.upstream import in_memory
from tilewise._problem import TRAINING_STATS, BlockLists, Captured, Functions, Options, Saved, Tensors, Wanted

# Exported programs pass these by position, and hold the text of the traced functions.
_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor[] by_score, Tensor[] by_mask, Tensor[] lists, str? score, str? mask, "
    "int rows_per_block, int keys_per_block, bool max_scores, float? scale, str? backend, int stat_planes"
)


def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    """The output and the row statistics. Differentiable when the options ask for the training statistics."""
    every = _every_tensor(tensors)
    if needs_operator(every):
        return detours.attend(attend, _gradients, _through_operator, tensors, options)
    if options.stat_planes == TRAINING_STATS:
        return _EagerAttention.apply(tensors, options, *every)
    return _dispatch.forward(tensors, options)(tensors)


def _through_operator(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    return torch.ops.tilewise.flex_attention(*flatten(tensors, options))


def _captured(tensors: Tensors) -> Captured:
    assert tensors.captured is not None
    return tensors.captured


def _every_tensor(tensors: Tensors) -> tuple[Any, ...]:
    by_score, by_mask, lists = _captured(tensors)
    return (tensors.q, tensors.k, tensors.v, *by_score, *by_mask, *(lists or ()))


def flatten(tensors: Tensors, options: Options) -> tuple[Any, ...]:
    (by_score, by_mask, lists), functions = _captured(tensors), options.functions
    assert functions is not None
    read = list(by_score), list(by_mask), [x for x in lists or () if x is not None]
    traced = functions.score, functions.mask, *(functions.block_size or (0, 0)), functions.max_scores
    return (tensors.q, tensors.k, tensors.v, *read, *traced, options.scale, options.backend, options.stat_planes)


def split(call: Sequence[Any]) -> tuple[Tensors, Options]:
    q, k, v, by_score, by_mask, lists, score, mask, rows, keys, max_scores, scale, backend, planes = call
    listed = BlockLists._make([*lists, None, None][:4]) if lists else None
    captured = Captured(tuple(by_score), tuple(by_mask), listed)
    functions = Functions(score, mask, (rows, keys) if lists else None, max_scores)
    options = Options(scale=scale, backend=backend, stat_planes=planes, functions=functions)
    return Tensors(q, k, v, captured=captured), options


def _keep_for_backward(ctx: Any, tensors: Tensors, options: Options, out: Tensor, stats: Tensor) -> None:
    ctx.save_for_backward(out, stats, *_every_tensor(tensors))
    ctx.set_materialize_grads(False)
    by_score, by_mask, _ = _captured(tensors)
    ctx.options, ctx.counts = options, (len(by_score), len(by_mask))


def _backward(
    ctx: Any, d_out: Tensor | None, d_stats: Tensor | None, needed: Sequence[bool]
) -> tuple[Sequence[Tensor], list[Tensor | None]]:
    """The gradients of q, k and v, and one for each of the score function's tensors where it is `needed`."""
    if ctx.options.stat_planes != TRAINING_STATS:
        raise RuntimeError("this attention call was traced without gradients; trace it with inputs that require them")
    out, stats, q, k, v, *read = ctx.saved_tensors
    scored, masked = ctx.counts
    lists = read[scored + masked :]
    captured = Captured(
        tuple(read[:scored]), tuple(read[scored : scored + masked]), BlockLists(*lists) if lists else None
    )
    tensors, wanted = Tensors(q, k, v, captured=captured), [i for i in range(scored) if needed[i]]
    d_out = torch.zeros_like(out) if d_out is None else in_memory(d_out)
    saved = Saved(out, stats, d_out, None if d_stats is None else in_memory(d_stats)[0])
    # With create_graph=True the operator is used as well, for the error that it gives when differentiated.
    indirect = needs_operator((*saved, q, k, v, *read)) or torch.is_grad_enabled()
    found = (_gradients if indirect else _run_backward)(tensors, ctx.options, saved, wanted)
    by_position = dict(zip(wanted, found[3:], strict=True))
    return found[:3], [by_position.get(i) for i in range(scored)]


def _gradients(tensors: Tensors, options: Options, saved: Saved, wanted: Sequence[int]) -> Sequence[Any]:
    if _are_functorch_transforms_active():
        return transforms.gradients(_gradients, tensors, options, saved, wanted)
    flops.register()
    return torch.ops.tilewise.flex_attention_backward(*saved, wanted, *flatten(tensors, options))


def _run_backward(tensors: Tensors, options: Options, saved: Saved, wanted: Sequence[int]) -> list[Any]:
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    if not saved.stats.is_contiguous():
        saved = saved._replace(stats=saved.stats.contiguous())
    found = _dispatch.backward(tensors, options, saved, Wanted(captured=tuple(wanted)))(tensors, saved)
    return [found.q, found.k, found.v, *(found.captured[i] for i in wanted)]


class _EagerAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensors: Tensors, options: Options, *every_tensor: Any) -> tuple[Tensor, Tensor]:
        out, stats = _dispatch.forward(tensors, options)(tensors)
        assert stats is not None
        _keep_for_backward(ctx, tensors, options, out, stats)
        return out, stats

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[5:]
        d_qkv, d_read = _backward(ctx, upstream[0], upstream[1], needed)
        return (None, None, *d_qkv, *d_read, *[None] * (len(needed) - len(d_read)))


@torch.library.custom_op("tilewise::flex_attention", mutates_args=(), schema=f"({_CALL}) -> (Tensor, Tensor)")
def _attention_op(*call: Any) -> tuple[Tensor, Tensor]:
    return run_forward(*split(call))


_attention_op.register_fake(lambda *call: attention_shapes(*split(call)))


def _operator_backward(ctx: Any, d_out: Tensor | None, d_stats: Tensor | None) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad
    d_qkv, d_read = _backward(ctx, d_out, d_stats, needed[3])
    return (*d_qkv, d_read, [None] * len(needed[4]), [None] * len(needed[5]), *[None] * (len(needed) - 6))


_attention_op.register_autograd(
    _operator_backward, setup_context=lambda ctx, inputs, output: _keep_for_backward(ctx, *split(inputs), *output)
)


@torch.library.custom_op(
    "tilewise::flex_attention_backward",
    mutates_args=(),
    schema=f"(Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, int[] wanted, {_CALL}) -> Tensor[]",
)
def _backward_op(*arguments: Any) -> list[Tensor]:
    (tensors, options), wanted = split(arguments[5:]), arguments[4]
    found, read = _run_backward(tensors, options, Saved(*arguments[:4]), wanted), _captured(tensors).by_score
    return found[:3] + [x.to(read[i].dtype).contiguous() for i, x in zip(wanted, found[3:], strict=True)]


@_backward_op.register_fake
def _backward_shapes(*arguments: Any) -> list[Tensor]:
    tensors, _ = split(arguments[5:])
    read = [_captured(tensors).by_score[i] for i in arguments[4]]
    return [*map(empty_in_order_of, tensors[:3]), *(x.new_empty(x.shape) for x in read)]


_backward_op.register_autograd(transforms.refuse_double_backward)


def survey(
    program: str, captured: Sequence[Tensor], sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> Tensor:
    """For each block, 0 if a mask function hides it, 1 if it shows part of it, and 2 if all."""
    if needs_operator((torch.empty(0, device=device), *captured)):
        whole = [x.full_tensor() if is_dtensor(x) else x for x in captured]  # type: ignore[attr-defined]
        return torch.ops.tilewise.survey_blocks(program, whole, list(sizes), list(block_size), device)
    return _run_survey(program, captured, sizes, block_size, device)


def _run_survey(
    program: str, captured: Sequence[Tensor], sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> Tensor:
    if all(sizes):
        check_captured("mask_mod", captured, device)
    return _dispatch.surveyor(program, captured, sizes, block_size, device)(captured)


@torch.library.custom_op("tilewise::survey_blocks", mutates_args=())
def _survey_op(
    program: str, captured: Sequence[Tensor], sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> Tensor:
    return _run_survey(program, captured, sizes, block_size, device).contiguous()


@_survey_op.register_fake
def _survey_shape(
    program: str, captured: Sequence[Tensor], sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> Tensor:
    blocks = [(length + size - 1) // size for length, size in zip(sizes[2:], block_size, strict=True)]
    return torch.empty((*sizes[:2], *blocks), dtype=torch.uint8, device=device)


_survey_op.register_vmap(lambda info, axes, *call: entry_by_entry(_survey_op, info.batch_size, axes, call))
