"""Two inputs on which FP8 in both products goes wrong. All values are equal, so the exact output is that value."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewise
from tilewise import ladder
from tilewise._tools.bench.errors import one_line

_QUERIES = 128
_DIM = 128


class Trap(NamedTuple):
    name: str
    keys: int
    value: float
    # How far the first key's score lies above all the others.
    lead: float = 0.0

    def inputs(self, device: torch.device | str) -> tuple[Tensor, Tensor, Tensor]:
        q = torch.zeros(1, 1, _QUERIES, _DIM, dtype=torch.float16, device=device)
        k = q.new_zeros(1, 1, self.keys, _DIM)
        q[..., 0] = k[:, :, 0, 0] = math.sqrt(self.lead * math.sqrt(_DIM))
        return q, k, torch.full_like(k, self.value)


TRAPS = (
    Trap("q = 0, v = 1.5, 1K keys", 1024, 1.5),
    Trap("q = 0, v = 1.5, 128K keys", 131072, 1.5),
    Trap("v = 1, one key 7 above 8191 others", 8192, 1.0, lead=7.0),
)
PATHS: dict[str, Callable[..., Tensor]] = {
    "rung": ladder.rung("fp8"),
    "production": functools.partial(tilewise.attention, precision="fp8", backend="hopper"),
}


def spring(trap: Trap, path: str, device: torch.device | str) -> dict[str, Any]:
    """The output that lies furthest from the exact one, and its error."""
    row = {"input": trap.name, "path": path, "exact": trap.value}
    try:
        out = PATHS[path](*trap.inputs(device)).double().flatten()
        worst = out[(out - trap.value).abs().argmax()].item()
    except Exception as error:
        return row | {"failed": one_line(error)}
    return row | {"output": worst, "error": abs(worst - trap.value)}
