"""Autograd for a call that repeats an earlier one, and so has its plans at hand."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms, is_grad_enabled

from tilewise import _dispatch
from tilewise._kernels import Backward
from tilewise._ops.backward import from_upstream
from tilewise._ops.guards import Guard, guard_like
from tilewise._ops.routing import is_intercepted
from tilewise._ops.upstream import is_in_memory
from tilewise._problem import Options, Saved, Tensors, Wanted


class RepeatedTraining:
    """`spread` makes `Tensors` of q, k, v and any bias or mask, which must be like those of `tensors`."""

    def __init__(self, tensors: Tensors, options: Options, spread: Callable[[tuple[Tensor, ...]], Tensors]) -> None:
        self.options, self.spread, self.forward = options, spread, _dispatch.forward(tensors, options)
        self.bias_gradient = tensors.bias is not None and tensors.bias.requires_grad
        self._last_backward: tuple[Guard, Backward] | None = None

    def attend(self, given: tuple[Tensor, ...]) -> Tensor:
        return _apply(self, *given)

    def gradients(self, kept: tuple[Tensor, ...], d_out: Tensor) -> tuple[Tensor | None, ...]:
        """Those of q, k, v and bias. Hooks may have changed how the `kept` tensors lie, so they are tested again."""
        tensors, saved = self.spread(kept[2:]), Saved(kept[0], kept[1], d_out, None)
        plain = not (is_grad_enabled() or is_intercepted() or _get_deterministic_algorithms())
        last = self._last_backward
        if plain and last is not None and last[0]((*kept, d_out)):
            return last[1](tensors, saved)[:4]
        found = from_upstream(tensors, self.options, saved.out, saved.stats, d_out, None, self.bias_gradient)
        if plain and is_in_memory(d_out) and saved.stats.is_contiguous() and (guard := guard_like((*kept, d_out))):
            self._last_backward = guard, _dispatch.backward(tensors, self.options, saved, Wanted(self.bias_gradient))
        return found[:4]


class _RepeatedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: RepeatedTraining, *given: Tensor) -> Tensor:
        out, stats = call.forward(call.spread(given))
        ctx.save_for_backward(out, stats, *given)
        ctx.call = call
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.gradients(ctx.saved_tensors, upstream[0])


# The public `apply` first looks for transforms and their wrappers, which a repeat is known not to have.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _RepeatedAttention).apply  # type: ignore[misc]
