"""Chooses a backend for each call, and keeps the plan so that the next call like it skips checking and choosing."""

import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from tilewise._checks import check_new_tokens, describe
from tilewise._kernels import Append, Backend, Backward, BuildError, Forward, Quantize, empty
from tilewise._problem import NewTokens, Options, Problem, Saved, Tensors, Wanted

# In order of preference.
BACKEND_MODULES = {"hopper": "sm90.backend", "triton": "portable.backend", "torch": "pytorch.backend"}
_MAX_PLANS = 2048

_Plan = TypeVar("_Plan", bound=Callable[..., Any])
_plans: dict[Hashable, Any] = {}


class Choice(NamedTuple):
    name: str
    backend: Backend
    passed_over: dict[str, str]


@functools.cache
def load_backend(name: str) -> Backend | str:
    """The backend, or why it cannot be imported. Only `torch` works without Triton."""
    try:
        return cast(Backend, importlib.import_module(f"tilewise._kernels.{BACKEND_MODULES[name]}"))
    except (ImportError, AttributeError) as error:
        return f"it needs Triton 3.6 or later ({error})"


def choose(problem: Problem, tensors: Tensors, wanted: str | None, broken: dict[str, str] | None = None) -> Choice:
    """The first backend that takes the call, with the reason for each one before it."""
    if wanted is not None and wanted not in BACKEND_MODULES:
        raise ValueError(f"backend is {wanted!r}; use 'hopper', 'triton', 'torch', or None to have it chosen")
    passed_over = dict(broken or {})
    for name in BACKEND_MODULES if wanted is None else [wanted]:
        if name in passed_over:
            continue
        backend = load_backend(name)
        reason = backend if isinstance(backend, str) else backend.refusal(problem, tensors, wanted is not None)
        if reason is None:
            return Choice(name, cast(Backend, backend), passed_over)
        passed_over[name] = reason
    raise ValueError(f"backend={wanted!r} cannot run this call: {passed_over[str(wanted)]}; leave backend unset")


def forward(tensors: Tensors, options: Options) -> Forward:
    key = (options, _signature(tensors), _precision(tensors))
    return _plans.get(key) or _plan(
        key, tensors, options, lambda backend, problem: backend.plan_forward(problem, tensors)
    )


def backward(tensors: Tensors, options: Options, saved: Saved, bias_gradient: bool) -> Backward:
    key = (options, _signature(tensors), _precision(tensors), _signature(saved), bias_gradient)
    return _plans.get(key) or _plan(
        key,
        tensors,
        options,
        lambda backend, problem: backend.plan_backward(problem, tensors, saved, Wanted(bias_gradient)),
    )


def append(tensors: Tensors, options: Options, new: NewTokens, interleaved: bool) -> Append:
    """Checks the whole call, attention included, so that a bad one leaves the cache as it was."""

    def build(backend: Backend, problem: Problem) -> Append:
        check_new_tokens(tensors, new, problem)
        return backend.plan_append(problem, tensors, new, interleaved)

    key = ("append", options, _signature(tensors), _signature(new), interleaved)
    return _plans.get(key) or _plan(key, tensors, options, build)


def quantizer(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> Quantize:
    key = ("quantize", _signature([x]), dtype, by_block, rotate)
    if (plan := _plans.get(key)) is None:
        portable = load_backend("triton")
        fused = not isinstance(portable, str) and portable.takes_fp8(x.device) and x.numel() > 0
        backend = cast(Backend, portable if fused else load_backend("torch"))
        plan = _keep(key, backend.plan_quantize(x, dtype, by_block, rotate))
    return plan


def forget_plans() -> None:
    """For whoever changes a tile table while the process runs."""
    _plans.clear()


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _precision(tensors: Tensors) -> str | None:
    return torch.backends.cuda.matmul.fp32_precision if tensors.q.dtype is torch.float32 else None


def _signature(tensors: Iterable[Tensor | None]) -> Hashable:
    """All that a plan may depend on."""
    return tuple([t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15) for t in tensors])


def _keep(key: Hashable, plan: _Plan) -> _Plan:
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _plan(key: Hashable, tensors: Tensors, options: Options, build: Callable[[Backend, Problem], _Plan]) -> _Plan:
    """Kernels compile on a plan's first run, so only then can it show that a Hopper kernel does not build."""
    problem = describe(tensors, options)
    choice = choose(problem, tensors, options.backend)
    if choice.name == "torch" and options.backend is None and problem.device.type == "cuda":
        warn_once(f"tilewise runs this call on its slow `torch` backend: {choice.passed_over['triton']}")
    plan = build(cast(Backend, empty) if empty.takes(problem) else choice.backend, problem)

    def first_run(*arguments: Any) -> Any:
        working = plan
        try:
            result = working(*arguments)
        except BuildError as error:
            if choice.name != "hopper" or options.backend is not None:
                raise
            warn_once(f"tilewise cannot build a Hopper kernel, and runs the portable one in its place: {error}")
            working = build(choose(problem, tensors, None, {"hopper": str(error)}).backend, problem)
            result = working(*arguments)
        _keep(key, working)
        return result

    return cast(_Plan, first_run)
