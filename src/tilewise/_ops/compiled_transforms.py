"""Dynamo cannot trace an autograd.Function under a torch.func transform, so it gets such a call as one node."""

from typing import Any

import torch
from torch import Tensor

from tilewise import _ops
from tilewise._ops import flex, schema
from tilewise._problem import Options, Tensors


def attend(tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    if tensors.captured is None:
        return _attend(*schema.flatten(tensors, options))
    return _attend_with_functions(*flex.flatten(tensors, options))


@torch.compiler.allow_in_graph
def _attend(*call: Any) -> tuple[Tensor, Tensor | None]:
    return _ops.attend(*schema.split(call))


@torch.compiler.allow_in_graph
def _attend_with_functions(*call: Any) -> tuple[Tensor, Tensor | None]:
    return flex.attend(*flex.split(call))
