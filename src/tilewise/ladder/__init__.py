"""Attention made fast one idea at a time. Each rung is a short file, and its diff from the one before is the lesson.

>>> out = tilewise.ladder.rung("normalise_once")(q, k, v, causal=True)
"""

import functools
import importlib
from typing import Protocol

import torch
from torch import Tensor

from tilewise.ladder._catalog import CATALOG, look_up
from tilewise.ladder._checks import check_inputs

__all__ = ["RUNGS", "Attention", "rung"]

RUNGS: tuple[str, ...] = tuple(CATALOG)


class Attention(Protocol):
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor: ...


@functools.cache
def rung(name: str) -> Attention:
    """The rung's function of q, k and v, each (batch, heads, seq, dim). `RUNGS` has the names, from the bottom up.

    The scale is 1/sqrt(dim), the causal diagonal ends at the last query and key, and the output has q's dtype.
    """
    entry = look_up(name)

    def attend(q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
        check_inputs(entry, q, k, v, causal)
        module = importlib.import_module(f"{__name__}.{entry.module}")
        with torch.cuda.device_of(q):
            return module.attention(q, k, v, bool(causal), **entry.settings)

    attend.__name__ = attend.__qualname__ = name
    attend.__doc__ = entry.idea
    return attend
