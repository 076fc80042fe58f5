"""Plans each call, and keeps the plan so that the next call like it skips checking and choosing."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from tilewise._checks import check_new_tokens, describe
from tilewise._checks.serving import check_writes
from tilewise._choice import choose
from tilewise._kernels import Append, Backward, BuildError, Forward, Quantize, Survey, WriteSlots, table
from tilewise._kernels.shared import empty
from tilewise._kernels.shared.replay import replaying
from tilewise._kernels.table import Job
from tilewise._problem import NewTokens, Options, Saved, Tensors, Wanted, Write

_MAX_PLANS = 4096

_Plan = TypeVar("_Plan", bound=Callable[..., Any])
_Kept = TypeVar("_Kept")
_plans: dict[Hashable, Any] = {}


def forward(tensors: Tensors, options: Options) -> Forward:
    key = (options, _call_signature(tensors))
    return _plans.get(key) or _plan(key, "forward", empty.plan_forward, tensors, options)


def backward(tensors: Tensors, options: Options, saved: Saved, wanted: Wanted) -> Backward:
    key = (options, _call_signature(tensors), _signature(saved), wanted)
    return _plans.get(key) or _plan(key, "backward", empty.plan_backward, tensors, options, saved, wanted)


def append(tensors: Tensors, options: Options, new: NewTokens, interleaved: bool) -> Append:
    key = ("append", options, _call_signature(tensors), _signature(new), interleaved)
    return _plans.get(key) or keep(key, _plan_append(tensors, options, new, interleaved))


def writer(writes: Sequence[Write], slots: Tensor) -> WriteSlots:
    key = ("write", _signature((slots, *writes[0], *(writes[1] if len(writes) > 1 else ()))))
    if (plan := _plans.get(key)) is None:
        check_writes(writes, slots)
        plan = keep(key, table.write_planner(writes)(writes, slots))
    return plan


def quantizer(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> Quantize:
    key = ("quantize", _signature([x]), dtype, by_block, rotate)
    if (plan := _plans.get(key)) is None:
        planner = table.quantize_planner(x.device if x.numel() else torch.device("meta"))
        plan = keep(key, planner(x, dtype, by_block, rotate))
    return plan


def surveyor(
    program: str, captured: Sequence[Tensor], sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> Survey:
    key = ("survey", program, _signature(captured), *sizes, *block_size, device)
    if (plan := _plans.get(key)) is None:
        planner = table.survey_planner(device if all(sizes) else torch.device("meta"))
        plan = keep(key, planner(program, captured, sizes, block_size, device))
    return plan


def keep(key: Hashable, plan: _Kept) -> _Kept:
    """Holds a plan, or anything that leads to one, until the plans are forgotten."""
    if len(_plans) >= _MAX_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def kept(key: Hashable) -> Any:
    return _plans.get(key)


def forget_plans() -> None:
    """For whoever changes a tile table while the process runs."""
    _plans.clear()


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _call_signature(tensors: Tensors) -> Hashable:
    precision = torch.backends.cuda.matmul.fp32_precision if tensors.q.dtype is torch.float32 else None
    every: Any = tensors
    if (captured := tensors.captured) is not None:
        every = (*tensors[:-1], *captured.by_score, *captured.by_mask, *(captured.lists or ()))
    return _signature(every), precision


def _signature(tensors: Iterable[Tensor | None]) -> Hashable:
    """All that a plan may depend on."""
    # One flat tuple, without the absent tensors, is the quickest to make, to hash and to compare.
    facts: tuple[Any, ...] = ()
    place = 0
    for t in tensors:
        if t is not None:
            facts += (place, t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15)
        place += 1
    return facts


def _plan_append(tensors: Tensors, options: Options, new: NewTokens, interleaved: bool) -> Append:
    """Checks the whole call, attention included, so that a bad one leaves the cache as it was."""
    problem = describe(tensors, options)
    attending = choose("forward", problem, tensors, options).backend
    check_new_tokens(tensors, new, problem)
    # Both GPU backends write with the portable kernel.
    writing = options._replace(backend="torch" if attending == "torch" else "triton")
    planner = empty.plan_append if empty.takes(problem) else choose("append", problem, tensors, writing).kernel.plan
    plan = planner(problem, tensors, new, interleaved)
    return plan if attending == "torch" else replaying(plan)


def _plan(
    key: Hashable, job: Job, plan_empty: Callable[..., _Plan], tensors: Tensors, options: Options, *rest: Any
) -> _Plan:
    """Kernels compile on a plan's first run, so only then can it show that a Hopper kernel does not build."""
    problem = describe(tensors, options)
    choice = choose(job, problem, tensors, options)
    if choice.backend == "torch" and options.backend is None and problem.device.type == "cuda":
        warn_once(f"tilewise runs this call on its slow `torch` backend: {choice.passed_over['triton']}")
    plan = (plan_empty if empty.takes(problem) else choice.kernel.plan)(problem, tensors, *rest)

    def first_run(*arguments: Any) -> Any:
        working = plan
        try:
            result = working(*arguments)
        except BuildError as error:
            if choice.backend != "hopper" or options.backend is not None:
                raise
            warn_once(f"tilewise cannot build a Hopper kernel, and runs the portable one in its place: {error}")
            replacement = choose(job, problem, tensors, options, {"hopper": str(error)})
            working = replacement.kernel.plan(problem, tensors, *rest)
            result = working(*arguments)
        keep(key, working if choice.backend == "torch" else replaying(working))
        return result

    return cast(_Plan, first_run)
