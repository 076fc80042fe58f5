"""Turns a name into something to profile: a rung, a backend, or a user's own function."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import tilewise
from tilewise import ladder
from tilewise._kernels.table import BACKENDS
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.user_function import load_function
from tilewise._tools.profile.workload import DenseWorkload


class Job(NamedTuple):
    target: str
    workload: DenseWorkload

    def __str__(self) -> str:
        return f"{self.target} at {self.workload}"

    def bind(self, device: torch.device | str) -> Callable[[], Any]:
        """The call, with fresh inputs inside it."""
        return functools.partial(resolve(self.target), *self.workload.inputs(device), causal=self.workload.causal)


def resolve(target: str) -> Callable[..., Any]:
    """A function of (q, k, v, causal)."""
    if target in ladder.RUNGS:
        return ladder.rung(target)
    if target in BACKENDS:
        return functools.partial(tilewise.attention, backend=target)  # type: ignore[arg-type]
    if ":" in target:
        return load_function(target)
    raise UserError(
        f"nothing is named {target!r}; use a backend ({', '.join(BACKENDS)}), "
        f"a rung ({', '.join(ladder.RUNGS)}) or module:function"
    )
