"""Makes a call behave as another library's kernel does: in its errors, under autocast and under autograd.

Where a call needs neither of the last two, their wrappers give it back as it is, which keeps its host time.
"""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from tilewise._api.arguments import autocast_dtype
from tilewise._problem import FP8_DTYPES, HALF_DTYPES

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# No adapter takes a backend, so advice to choose one must say where.
_ADVICE = {"(?<=; )backend(?==)": "tilewise's own call with backend"}


def with_their_names(**names: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Rewords an error, so that it names the argument that the caller passed. Each key is a pattern with no group."""
    patterns, words = zip(*(_ADVICE | names).items(), strict=True)
    ours = "|".join(rf"\b({pattern})(?!\w)" for pattern in patterns)

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
            try:
                return function(*arguments, **named)
            except (TypeError, ValueError) as error:
                error.args = (re.sub(ours, lambda match: words[(match.lastindex or 0) - 1], str(error)),)
                raise

        # ring-flash-attn builds its calls from inspect.getfullargspec, which does not look through a wrapper.
        call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        return call

    return decorate


def outside_autocast(call: Callable[..., _Result], first: Tensor, *others: Tensor | None) -> Callable[..., _Result]:
    """`call` with autocast off, if the tensors that are not FP8 share a 16-bit dtype.

    The originals never cast. They refuse all other dtypes, so for those autocast keeps its meaning.
    """
    if not torch._C._is_any_autocast_enabled() or not isinstance(first, Tensor) or autocast_dtype(first) is None:
        return call
    dtypes = [x.dtype for x in (first, *others) if isinstance(x, Tensor) and x.dtype not in FP8_DTYPES]
    if any(dtype not in HALF_DTYPES or dtype != dtypes[0] for dtype in dtypes):
        return call

    def run(*arguments: Any, **named: Any) -> _Result:
        with torch.autocast(first.device.type, enabled=False):
            return call(*arguments, **named)

    return run


def forward_only(call: Callable[..., Any], what: str, *inputs: Any) -> Callable[..., Any]:
    """`call`, which has no backward pass, made to run when inputs require a gradient and to raise when one is taken."""
    if not torch.is_grad_enabled():
        return call
    wanting = [x for x in inputs if x is not None and getattr(x, "requires_grad", False)]
    if not wanting:
        return call

    def run(*arguments: Any, **named: Any) -> Any:
        with torch.no_grad():
            found = call(*arguments, **named)
        if isinstance(found, Tensor):
            return _NoBackward.apply(what, found, *wanting)
        return tuple(_NoBackward.apply(what, result, *wanting) for result in found)

    return run


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.what, ctx.inputs = what, [(x.shape, x.dtype) for x in inputs]
        # Given back as it is, the result would be a view that its user may not change in place.
        return result.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(_missing_gradient(ctx.what, upstream, shape, dtype) for shape, dtype in ctx.inputs)


@torch.library.custom_op("tilewise_compat::missing_gradient", mutates_args=())
def _missing_gradient(what: str, upstream: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """An operator, since torch.compile traces a backward pass that may never run."""
    raise RuntimeError(f"{what} has no backward pass; detach its output, or train without it")


@_missing_gradient.register_fake
def _missing_gradient_shape(what: str, upstream: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return upstream.new_empty(shape, dtype=dtype)
