"""Says how a call would run."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewise._api.dense import gather
from tilewise._checks import describe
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


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """Which backend `attention` would use with these arguments, and why. Bad arguments raise as they would there."""
    tensors, gathered = gather(q, k, v, **options, draw_seed=False)
    problem = describe(tensors, gathered)
    choice = choose("forward", problem, tensors, gathered)
    return Explanation(choice.backend, choice.kernel.summary(problem, tensors), choice.passed_over)
