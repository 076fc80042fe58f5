"""Every kernel, and what it takes. A backend's modules are imported when it is first asked for."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from tilewise._kernels import features
from tilewise._problem import FP8_DTYPES, Problem, Tensors, Write

Job = Literal["forward", "backward", "append"]

_ANY_CALL = frozenset(
    {"causal", "top_left", "left", "right", "chunk", "scale", "softcap", "alibi_slopes", "sinks"}
    | {"backend", "stat_planes", "deterministic"}
)
_DROPOUT = {"dropout_p", "dropout_seed"}
_PACKED = {"q_offsets", "k_offsets"}
_PAIRWISE = {"mask", "bias"}
_FUNCTIONS = {"functions", "captured"}
_CACHED = {"q_offsets", "cache_lengths", "cache_rows", "left_padding", "block_table", "appended", "batch_invariant"}
_FP8 = {features.FP8_PRODUCTS, "q_scale", "k_scale", "v_scale"}
_WIDE = {features.FLOAT32, features.OVER_256}
_ANY_CACHE = _CACHED | {features.FP8_CACHE, "k_scale", "v_scale", features.ODD_PAGES, "splits"}
_ANY_CACHE |= {features.TOKEN_SCALES}
_LATENT = {"qv", features.LATENT}

_TRAINING = _ANY_CALL | _DROPOUT | _PACKED | _PAIRWISE | _FUNCTIONS
_HOPPER_SHORT = _ANY_CALL | _DROPOUT | _PAIRWISE | _FP8
_HOPPER_FORWARD = _TRAINING | _CACHED | _FP8
_HOPPER_FP8_WEIGHTS = _ANY_CALL | _CACHED | _FP8 | {features.FP8_CACHE, "splits", "fp8_weights"}
_SM80 = _ANY_CALL | _DROPOUT | _PACKED
_DECODE = _ANY_CALL | _PAIRWISE | _FUNCTIONS | _ANY_CACHE | _WIDE | _LATENT | {"parents"}
_PORTABLE_FORWARD = _TRAINING | _ANY_CACHE | _FP8 | _WIDE | _LATENT | {features.FP8_PAIRWISE}
# Of "functions", a call with indices can ask only for the largest scores.
_CHOSEN = _ANY_CALL | _ANY_CACHE | _WIDE | _LATENT | {"indices", "functions"}
_SERVING = _ANY_CALL | _ANY_CACHE | {"parents"}
_HOPPER_LATENT = _SERVING - {"alibi_slopes"} | _LATENT | {features.OVER_256, "indices", "functions"}
_TORCH = _PORTABLE_FORWARD | {features.FLOAT64, features.OVER_512, "indices", "parents"}


def _always(problem: Problem, tensors: Tensors) -> bool:
    return True


def _mixes_long_and_short(problem: Problem, tensors: Tensors) -> bool:
    return problem.packed and problem.cached


def _has_fp8_weights(problem: Problem, tensors: Tensors) -> bool:
    return problem.fp8_weights


def _mixes_with_fp8_weights(problem: Problem, tensors: Tensors) -> bool:
    return problem.fp8_weights and _mixes_long_and_short(problem, tensors)


def _has_indices(problem: Problem, tensors: Tensors) -> bool:
    return tensors.indices is not None


class Kernel(NamedTuple):
    """Of the kernels that take a call and `suit` it, the one of the lowest `rank` runs it.

    `advantage` says why it goes before the kernels of a backend that is otherwise preferred, and an `objection` why it
    cannot run a call whose features it takes.
    """

    job: Job
    rank: int
    takes: frozenset[str]
    plan: Callable[..., Any]
    summary: Callable[[Problem, Tensors], str] = lambda problem, tensors: ""
    suits: Callable[[Problem, Tensors], bool] = _always
    advantage: str = ""
    objection: Callable[[Problem, Tensors], str | None] = lambda problem, tensors: None


class Backend(NamedTuple):
    """The objection says why none of its kernels can run a call. It also learns if the caller insisted."""

    kernels: list[Kernel]
    device_objection: Callable[[Problem, Tensors, bool], str | None] = lambda problem, tensors, insisted: None


def _hopper() -> Backend:
    from tilewise._kernels.portable.backward.extras import plan_bias_gradient, plan_captured_gradients
    from tilewise._kernels.portable.decode import plan_decode
    from tilewise._kernels.routes import backward_by, forward_by
    from tilewise._kernels.sm90 import backend, tiles
    from tilewise._kernels.sm90.backward.plan import plan_sweeps
    from tilewise._kernels.sm90.forward.fp8.plan import fp8_summary, plan_fp8
    from tilewise._kernels.sm90.forward.plan import persistent_summary, plan_persistent, plan_short, short_summary

    mixed_takes, mixed = _HOPPER_FORWARD & _DECODE | {"splits"}, forward_by(plan_persistent, plan_decode)
    mixed_fp8 = forward_by(plan_fp8, plan_decode)
    by_tma = [
        Kernel("forward", 2, _HOPPER_SHORT, forward_by(plan_short), short_summary, tiles.is_short),
        Kernel("forward", 3, mixed_takes, mixed, _with_decode(persistent_summary), _mixes_long_and_short),
        Kernel("forward", 4, _HOPPER_FORWARD, forward_by(plan_persistent), persistent_summary),
        Kernel("forward", 4, _HOPPER_FP8_WEIGHTS, forward_by(plan_fp8), fp8_summary, _has_fp8_weights),
        Kernel("forward", 3, _HOPPER_FP8_WEIGHTS, mixed_fp8, _with_decode(fp8_summary), _mixes_with_fp8_weights),
        Kernel("backward", 1, _TRAINING, backward_by(plan_sweeps, plan_bias_gradient, plan_captured_gradients)),
    ]
    kernels = [kernel._replace(objection=backend.layout_objection) for kernel in by_tma]
    return Backend(kernels + _hopper_serving(), backend.device_objection)


def _hopper_serving() -> list[Kernel]:
    from tilewise._kernels.portable.backward.chosen import plan_chosen_gradients
    from tilewise._kernels.portable.chosen import plan_chosen
    from tilewise._kernels.portable.decode import has_few_queries, plan_decode
    from tilewise._kernels.portable.forward import plan_prefill
    from tilewise._kernels.routes import forward_by
    from tilewise._kernels.sm90.serving import fit
    from tilewise._kernels.sm90.serving.plan import grouped_summary, latent_summary, plan_grouped, plan_latent

    def plan_any_latent(problem: Problem, tensors: Tensors, few: int) -> Any:
        """Only a call can show that its values, though laid out like the front of its keys, lie elsewhere."""
        if problem.values_in_keys or tensors.qv is not None:
            return plan_latent(problem, tensors, few)
        if has_few_queries(problem, tensors) and tensors.indices is None:
            return plan_decode(problem, tensors, problem.q_length)
        return (plan_prefill if tensors.indices is None else plan_chosen)(problem, tensors, few)

    latent = Kernel("forward", 0, _HOPPER_LATENT, forward_by(plan_any_latent), latent_summary, fit.is_latent)
    grouped = Kernel("forward", 5, _SERVING, forward_by(plan_grouped), grouped_summary, fit.is_grouped)
    grouped = grouped._replace(objection=fit.grouped_objection)
    preferred = grouped._replace(rank=0, suits=fit.is_faster_grouped)
    gradients = Kernel("backward", 0, _CHOSEN - {"deterministic"}, plan_chosen_gradients, suits=_has_indices)
    return [latent._replace(objection=fit.latent_objection), preferred, grouped, gradients]


def _triton() -> Backend:
    from tilewise._kernels.portable import backend
    from tilewise._kernels.portable.append import plan_append
    from tilewise._kernels.portable.backward.chosen import plan_chosen_gradients
    from tilewise._kernels.portable.backward.extras import plan_bias_gradient, plan_captured_gradients
    from tilewise._kernels.portable.backward.one_tile import fits_one_tile, plan_one_tile
    from tilewise._kernels.portable.backward.plan import plan_sweeps
    from tilewise._kernels.portable.chosen import chosen_summary, plan_chosen
    from tilewise._kernels.portable.decode import decode_summary, has_few_queries, plan_decode
    from tilewise._kernels.portable.forward import plan_prefill, prefill_summary
    from tilewise._kernels.routes import backward_by, forward_by

    few, mixed = "the queries are few, so splitting the keys is faster", forward_by(plan_prefill, plan_decode)
    kernels = [
        Kernel("forward", 1, _DECODE, forward_by(decode=plan_decode), decode_summary, has_few_queries, few),
        Kernel("forward", 6, _DECODE, mixed, _with_decode(prefill_summary), _mixes_long_and_short),
        Kernel("forward", 7, _PORTABLE_FORWARD, forward_by(plan_prefill), prefill_summary),
        Kernel("backward", 0, _ANY_CALL | _DROPOUT | {"bias"}, plan_one_tile, suits=fits_one_tile),
        Kernel("backward", 2, _TRAINING | _WIDE, backward_by(plan_sweeps, plan_bias_gradient, plan_captured_gradients)),
        Kernel("forward", 7, _CHOSEN, forward_by(plan_chosen), chosen_summary, _has_indices),
        Kernel("backward", 1, _CHOSEN - {"deterministic"}, plan_chosen_gradients, suits=_has_indices),
        Kernel("append", 1, _CHOSEN | {"parents", "fp8_weights"}, plan_append),
    ]
    return Backend(kernels + _sm80(), backend.device_objection)


def _sm80() -> list[Kernel]:
    from tilewise._kernels.portable.tuning import is_trying
    from tilewise._kernels.routes import forward_by
    from tilewise._kernels.sm80 import fit
    from tilewise._kernels.sm80.plan import forward_summary, plan_backward, plan_forward

    def suits(problem: Problem, tensors: Tensors) -> bool:
        """`tilewise tune` must reach the portable kernels, whose tiles it tries."""
        return fit.suits(problem, tensors) and not is_trying()

    return [
        Kernel("forward", 6, _SM80, forward_by(plan_forward), forward_summary, suits),
        Kernel("backward", 1, _SM80, plan_backward, suits=suits),
    ]


def _torch() -> Backend:
    from tilewise._kernels.pytorch.append import plan_append
    from tilewise._kernels.pytorch.backend import plan_backward, plan_forward, summary

    return Backend(
        [
            Kernel("forward", 8, _TORCH, plan_forward, summary),
            Kernel("backward", 3, _TORCH, plan_backward),
            Kernel("append", 2, _TORCH, plan_append),
        ]
    )


def _with_decode(summary: Callable[[Problem, Tensors], str]) -> Callable[[Problem, Tensors], str]:
    return lambda problem, tensors: f"{summary(problem, tensors)}, and the split-key decode kernel for few queries"


# In order of preference.
BACKENDS = {"hopper": _hopper, "triton": _triton, "torch": _torch}


@functools.cache
def load_backend(name: str) -> Backend | str:
    """The backend, or why it cannot be imported. Only `torch` works without Triton."""
    try:
        return BACKENDS[name]()
    except (ImportError, AttributeError) as error:
        return f"it needs Triton 3.6 or later ({error})"


def quantize_planner(device: torch.device) -> Callable[..., Any]:
    if _compiles_for(device, capability=89):
        from tilewise._kernels.portable.quantize import plan_quantize as plan_kernel

        return plan_kernel
    from tilewise._kernels.pytorch.quantize import plan_quantize

    return plan_quantize


def write_planner(writes: Sequence[Write]) -> Callable[..., Any]:
    fp8 = any(write.cache.dtype in FP8_DTYPES for write in writes)
    if _compiles_for(writes[0].cache.device, capability=89 if fp8 else 80):
        from tilewise._kernels.portable.write import plan_write as plan_kernel

        return plan_kernel
    from tilewise._kernels.pytorch.write import plan_write

    return plan_write


def survey_planner(device: torch.device) -> Callable[..., Any]:
    if _compiles_for(device, capability=80):
        from tilewise._kernels.shared.kinds import plan_survey as plan_kernel

        return plan_kernel
    from tilewise._kernels.pytorch.survey import plan_survey

    return plan_survey


def _compiles_for(device: torch.device, capability: int) -> bool:
    if isinstance(load_backend("triton"), str):
        return False
    from tilewise._kernels.portable.backend import compiles_for

    return compiles_for(device, capability)
