"""Picks the kernel for a call from the table."""

from collections.abc import Mapping
from typing import NamedTuple

from tilewise._kernels import table
from tilewise._kernels.features import features_of
from tilewise._kernels.table import BACKENDS, Job, Kernel
from tilewise._problem import Options, Problem, Tensors


class Choice(NamedTuple):
    backend: str
    kernel: Kernel
    passed_over: dict[str, str]


def choose(
    job: Job, problem: Problem, tensors: Tensors, options: Options, broken: Mapping[str, str] | None = None
) -> Choice:
    """The best kernel that takes the call, with the reason against each backend that is preferred to its own."""
    wanted, asked = options.backend, features_of(problem, tensors, options)
    if wanted is not None and wanted not in BACKENDS:
        raise ValueError(f"backend is {wanted!r}; use 'hopper', 'triton', 'torch', or None to have it chosen")
    names = list(BACKENDS) if wanted is None else [wanted]
    offers = {
        name: (broken or {}).get(name) or _offer(name, job, asked, problem, tensors, bool(wanted)) for name in names
    }
    candidates = [(name, offer) for name, offer in offers.items() if not isinstance(offer, str)]
    if not candidates and options.fp8_weights:
        reason = offers.get("hopper", f"backend is {wanted!r}")
        raise ValueError(f"precision='fp8_fast' runs only on the hopper backend, but {reason}; leave precision unset")
    if not candidates:
        advice = "" if wanted is None else "; leave backend unset"
        raise ValueError(f"backend={wanted!r} cannot run this call: {offers[names[-1]]}{advice}")
    chosen, kernel = min(candidates, key=lambda candidate: candidate[1].rank)
    preferred = {name: offers[name] for name in names[: names.index(chosen)]}
    return Choice(
        chosen, kernel, {name: x if isinstance(x, str) else kernel.advantage for name, x in preferred.items()}
    )


def _offer(
    name: str, job: Job, asked: frozenset[str], problem: Problem, tensors: Tensors, insisted: bool
) -> Kernel | str:
    """A backend's best kernel for the call, or why it has none."""
    backend = table.load_backend(name)
    if isinstance(backend, str):
        return backend
    if objection := backend.device_objection(problem, tensors, insisted):
        return objection
    suited = [kernel for kernel in backend.kernels if kernel.job == job and kernel.suits(problem, tensors)]
    nearest = sorted(suited, key=lambda kernel: (len(asked - kernel.takes), kernel.rank))
    for kernel in nearest:
        if asked <= kernel.takes and not kernel.objection(problem, tensors):
            return kernel
    lacking = " or ".join(sorted(asked - nearest[0].takes))
    return f"it does not take {lacking}" if lacking else str(nearest[0].objection(problem, tensors))
