"""The call that a name and a few options stand for, on CPU tensors that are never filled."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch

import tilewise
from tilewise import ladder
from tilewise._kernels.table import BACKENDS
from tilewise._tools.bench.errors import UserError
from tilewise._tools.profile.targets import resolve
from tilewise._tools.profile.workload import DTYPES, DenseWorkload
from tilewise.ladder._catalog import CATALOG, Rung
from tilewise.ladder._checks import dim_refusal

# The backend that `tilewise.attention` would choose.
AUTOMATIC = "auto"


def call_for(
    target: str, workload: DenseWorkload, capability: int, *, backward: bool, options: dict[str, Any]
) -> Callable[[], object]:
    """`options` are further arguments of `tilewise.attention`."""
    if target == "torch" or (target in CATALOG and CATALOG[target].needs == "pytorch"):
        raise UserError(f"{target} is plain PyTorch and has no kernel of its own; `tilewise profile` can measure it")
    if backward and target in CATALOG:
        raise UserError("the rungs have no backward pass; leave out --backward")
    if options and target not in (AUTOMATIC, *BACKENDS):
        raise UserError(f"{target} takes no {' or '.join(options)}; name a backend, or none")
    if target in CATALOG:
        function = _unchecked(CATALOG[target], workload, capability)
    else:
        function = tilewise.attention if target == AUTOMATIC else resolve(target)

    def call() -> None:
        q, k, v = (
            torch.empty(
                workload.batch, workload.heads, length, workload.dim, dtype=DTYPES[workload.dtype]
            ).requires_grad_(backward)
            for length in (workload.queries, workload.keys, workload.keys)
        )
        out = function(q, k, v, causal=workload.causal, **options)
        if backward:
            torch.autograd.grad(out, (q, k, v), torch.empty_like(out))

    return call


def _unchecked(entry: Rung, workload: DenseWorkload, capability: int) -> Callable[..., Any]:
    """A rung without the check of its tensors' device."""
    if reason := dim_refusal(entry, workload.dim):
        raise UserError(f"the {entry.name} rung {reason}")
    if DTYPES[workload.dtype] not in entry.dtypes:
        raise UserError(f"the {entry.name} rung does not take {workload.dtype}; use fp16 or bf16")
    if (entry.needs == "hopper" and capability != 90) or (entry.uses_tma and capability < 90):
        raise UserError(f"the {entry.name} rung does not run on sm_{capability}; use --arch 90")
    module = importlib.import_module(f"{ladder.__name__}.{entry.module}")
    return functools.partial(module.attention, **entry.settings)
