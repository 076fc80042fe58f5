"""Says how a call would run."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewise._api.arguments import checked_out
from tilewise._api.cached import cached_attention, cached_call
from tilewise._api.dense import attention, dense_call
from tilewise._api.varlen import packed_call, varlen_attention
from tilewise._checks import check_new_tokens, describe
from tilewise._choice import choose


@dataclass(frozen=True)
class Explanation:
    """The backend that takes a call, its kernel in words, and why each preferred backend was passed over."""

    backend: str
    kernel: str
    passed_over: dict[str, str]

    def __str__(self) -> str:
        reasons = [f"not {name}: {reason}" for name, reason in self.passed_over.items()]
        return "\n".join([f"{self.backend}: {self.kernel}", *reasons])


def explain(*qkv: Tensor, **options: Any) -> Explanation:
    """Which backend a call would use, and why. It changes no tensor. Bad arguments raise as they would in the call.

    The arguments are those of `cached_attention` if `cache_lengths` is among them, else those of `varlen_attention`
    if `q_offsets` is, and else those of `attention`. All but the first three are given by name.
    """
    if len(qkv) > 3:
        raise TypeError("explain takes three tensors by position; give q_offsets, cache_lengths and the rest by name")
    new, out = None, options.pop("out", None)
    if "cache_lengths" in options:
        tensors, settings, new, _ = cached_call(**_by_name(cached_attention, qkv, options))
    elif "q_offsets" in options:
        tensors, settings = packed_call(**_by_name(varlen_attention, qkv, options), draw_seed=False)
    else:
        tensors, settings = dense_call(**_by_name(attention, qkv, options), draw_seed=False)
    problem = describe(tensors, settings)
    if out is not None:
        checked_out(out, tensors, settings)
    if new is not None:
        check_new_tokens(tensors, new, problem)
    choice = choose("forward", problem, tensors, settings)
    return Explanation(choice.backend, choice.kernel.summary(problem, tensors), choice.passed_over)


def _by_name(call: Callable[..., Any], qkv: tuple[Tensor, ...], options: dict[str, Any]) -> dict[str, Any]:
    try:
        bound = inspect.signature(call).bind(*qkv, **options)
    except TypeError as error:
        raise TypeError(f"explain takes the arguments of {call.__name__} here: {error}") from None
    bound.apply_defaults()
    return {name: value for name, value in bound.arguments.items() if name != "out"}
