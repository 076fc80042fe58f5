"""What a backend is. Each plans a call once, and returns a function that runs every call with the same signature."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from tilewise._problem import Gradients, NewTokens, Problem, Saved, Tensors

Forward = Callable[[Tensors], tuple[Tensor, Tensor | None]]
Backward = Callable[[Tensors, Saved], Gradients]
Append = Callable[[Tensors, NewTokens], Tensor]
Quantize = Callable[[Tensor], tuple[Tensor, Tensor]]


class BuildError(RuntimeError):
    """A kernel did not compile, or does not fit the GPU."""


class Backend(Protocol):
    """A plan may keep shapes and strides, but no tensor of the call that it was made for."""

    def refusal(self, problem: Problem, tensors: Tensors, insisted: bool) -> str | None:
        """Why this backend cannot run the call, or, unless the caller insisted on it, why another is better."""

    def summary(self, problem: Problem, tensors: Tensors) -> str: ...

    def takes_fp8(self, device: torch.device) -> bool: ...

    def plan_forward(self, problem: Problem, tensors: Tensors) -> Forward: ...

    def plan_backward(self, problem: Problem, tensors: Tensors, saved: Saved, bias_gradient: bool) -> Backward: ...

    def plan_append(self, problem: Problem, tensors: Tensors, new: NewTokens, interleaved: bool) -> Append: ...

    def plan_quantize(self, x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> Quantize: ...
