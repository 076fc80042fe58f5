"""Keeps torch.compile out of the work on the host, which it would trace anew for every batch's offsets."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def untraced(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`torch.compiler.disable`, without the seconds that it takes to import a compiler that nobody uses."""
    disabled = torch._disable_dynamo(function)

    def call(*arguments: Any) -> Tensor:
        return (disabled if "torch._dynamo" in sys.modules else function)(*arguments)

    return call
