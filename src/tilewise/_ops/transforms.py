"""Attention under torch.func's `vmap` and `grad`, which an operator's own derivative cannot serve.

Each transform takes its wrappers off the tensors and calls again, so the plain ones reach the usual passes at last.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _functorch

from tilewise._ops.fields import NAMES, Counts, counts_of, every_tensor, rebuilt
from tilewise._ops.mapping import Axes, Folding, entry_by_entry
from tilewise._ops.routing import is_dtensor
from tilewise._ops.upstream import strided
from tilewise._problem import FP8_DTYPES, TRAINING_STATS, Options, Saved, Tensors

Forward = Callable[[Tensors, Options], tuple[Tensor, Tensor | None]]
# Its last argument says whether the bias wants a gradient, or which of a score function's tensors do.
Backward = Callable[[Tensors, Options, Saved, Any], Sequence[Any]]

_DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


@dataclass(frozen=True)
class _Call:
    """All of a call but its tensors. A transform would look inside a tuple."""

    forward: Forward
    backward: Backward
    options: Options
    counts: Counts


def attend(forward: Forward, backward: Backward, tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    every = every_tensor(tensors)
    _check_wrapping(every)
    # Only the innermost transform shows in `requires_grad`, which the options were made from.
    learned = [place for place, x in enumerate(every) if any(layer.requires_grad for layer in layers(x))]
    if learned and torch.is_grad_enabled():
        _check_differentiable(tensors, [NAMES[place] for place in learned if place < len(NAMES)])
        options = options._replace(stat_planes=TRAINING_STATS)
    return _Attention.apply(_Call(forward, backward, options, counts_of(tensors)), *every)


def gradients(backward: Backward, tensors: Tensors, options: Options, saved: Saved, wanted: Any) -> tuple[Any, ...]:
    call = _BackwardCall(backward, options, counts_of(tensors), wanted)
    return _Gradients.apply(call, *saved, *every_tensor(tensors))


def layers(tensor: Any) -> Iterator[Tensor]:
    """A tensor as each transform sees it, from the innermost transform to the plain tensor."""
    while tensor is not None:
        yield tensor
        tensor = _functorch.get_unwrapped(tensor) if _functorch.is_functorch_wrapped_tensor(tensor) else None


def refuse_double_backward(ctx: Any, *upstream: Tensor) -> NoReturn:
    raise RuntimeError(
        "tilewise attention has no second derivative; for a double backward, use torch's math attention backend"
    )


def _check_wrapping(every: Sequence[Any]) -> None:
    if any(level.key() == _functorch.TransformType.Functionalize for level in _functorch.get_interpreter_stack()):
        raise NotImplementedError("tilewise does not run under torch.func.functionalize; use torch.export")
    for place, x in enumerate(every):
        if any(map(is_dtensor, layers(x))):
            name = NAMES[place] if place < len(NAMES) else "a tensor that a function reads"
            raise TypeError(f"{name} is a DTensor under a torch.func transform; transform a function of its to_local()")


def _check_differentiable(tensors: Tensors, learned: Sequence[str]) -> None:
    forward_only = tensors.cache_lengths is not None or tensors.q.dtype in FP8_DTYPES
    for name in learned:
        if forward_only or name not in _DIFFERENTIABLE:
            raise ValueError(f"{name} requires a gradient, which this call does not compute; detach it")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(call: _Call, *every: Any) -> tuple[Tensor, Tensor | None]:
        return call.forward(rebuilt(every, call.counts), call.options)

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor | None]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*output, *inputs[1:])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (out, stats, *every), (d_out, d_stats), call = ctx.saved_tensors, upstream, ctx.call
        needed = ctx.needs_input_grad[1:]
        d_out = torch.zeros_like(out) if d_out is None else strided(d_out)
        saved = Saved(out, stats, d_out, None if d_stats is None else strided(d_stats)[0])
        wanted: Any = needed[NAMES.index("bias")]
        places = list(range(len(_DIFFERENTIABLE)))
        if call.counts is not None:
            wanted = [i for i in range(call.counts[0]) if needed[len(NAMES) + i]]
            places = [0, 1, 2, *(len(NAMES) + i for i in wanted)]
        found = gradients(call.backward, rebuilt(every, call.counts), call.options, saved, wanted)
        by_place = dict(zip(places, found, strict=True))
        return None, *(by_place.get(place) for place in range(len(every)))

    @staticmethod
    def vmap(info: Any, axes: Axes, call: _Call, *every: Any) -> tuple[Any, int]:
        def run(*entry: Any) -> tuple[Tensor, Tensor | None]:
            return call.forward(rebuilt(entry, call.counts), call.options)

        folding = Folding(rebuilt(every, call.counts), axes[1:], info.batch_size)
        if not folding.is_possible():
            return entry_by_entry(run, info.batch_size, axes[1:], every)
        out, stats = call.forward(folding.tensors(), call.options)
        stats = folding.parted(stats, batch_axis=1) if stats is not None and call.options.stat_planes else None
        return (folding.parted(out), stats), 0


@dataclass(frozen=True)
class _BackwardCall:
    backward: Backward
    options: Options
    counts: Counts
    wanted: Any

    def run(self, *saved_and_every: Any) -> tuple[Any, ...]:
        saved, tensors = Saved(*saved_and_every[:4]), rebuilt(saved_and_every[4:], self.counts)
        return tuple(self.backward(tensors, self.options, saved, self.wanted))


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(call: _BackwardCall, *saved_and_every: Any) -> tuple[Any, ...]:
        return call.run(*saved_and_every)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """torch.func asks for this method, and a pass that has no derivative keeps nothing."""

    backward = staticmethod(refuse_double_backward)  # type: ignore[assignment]

    @staticmethod
    def vmap(info: Any, axes: Axes, call: _BackwardCall, *saved_and_every: Any) -> tuple[Any, int]:
        saved, tensors = Saved(*saved_and_every[:4]), rebuilt(saved_and_every[4:], call.counts)
        folding = Folding(tensors, axes[5:], info.batch_size, bias_gradient=bool(call.wanted))
        # The sinks' gradient is a sum over the whole batch.
        if tensors.sinks is not None or not folding.is_possible():
            return entry_by_entry(call.run, info.batch_size, axes[1:], saved_and_every)
        *d_qkv, d_bias, _ = call.backward(folding.tensors(), call.options, folding.saved(saved, axes[1:5]), call.wanted)
        return (*map(folding.parted, d_qkv), None if d_bias is None else folding.like_bias(d_bias), None), 0
