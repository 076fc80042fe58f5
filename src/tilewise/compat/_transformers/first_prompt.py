"""Compiles the kernels for a model's first prompt and those for the tokens after it at the same time."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from tilewise import _dispatch
from tilewise._kernels import table
from tilewise._ops.routing import needs_operator
from tilewise._schedules import entered

_compiled: set[Hashable] = set()


def compile_with_decoding(route: str, attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> None:
    """Acts once for each route and kind of head. A kernel that it misses is compiled when it is needed, as ever."""
    # A shared schedule would keep the table that a rehearsal leaves unwritten.
    if needs_operator((q, k, v)) or torch.is_grad_enabled() or not q.is_cuda or entered.tables:
        return
    kind = (route, q.device, q.dtype, q.shape[3], v.shape[3])
    if kind in _compiled or isinstance(table.load_backend("triton"), str):
        return
    _compiled.add(kind)
    # Only the `torch` backend works without Triton.
    from tilewise._kernels.shared.launch import compile_together

    try:
        compile_together(lambda: (attend(q, k, v), attend(q[:, :, -1:], k, v)))
    finally:
        _dispatch.forget_plans()
