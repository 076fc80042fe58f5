"""Tells torch's FlopCounterMode what the operators cost.

The count is torch's own for attention: two operations for each term of each product, with no discount for what a
mask, a window or the diagonal hides.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

from tilewise._ops.schema import split
from tilewise._problem import Tensors


def register() -> None:
    """Importing torch's counter imports Triton, so this waits for a call that may be counted."""
    module = sys.modules.get("torch.utils.flop_counter")
    if module is None:
        return
    formulas: dict[Any, Callable[..., int]] = {
        torch.ops.tilewise.attention: lambda *call, out_val: _forward(*_pairs_and_dims(call)),
        torch.ops.tilewise.attention_backward: lambda *call, out_val: _backward(*_pairs_and_dims(call[5:])),
        torch.ops.tilewise.flex_attention: lambda *call, out_val: _forward(*_dense(Tensors(*call[:3]))),
        torch.ops.tilewise.flex_attention_backward: lambda *call, out_val: _backward(*_dense(Tensors(*call[5:8]))),
    }
    # A counter copies the registry when it is made.
    counters = [getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack()]
    for owner in [module, *(counter for counter in counters if isinstance(counter, module.FlopCounterMode))]:
        for operator, formula in formulas.items():
            owner.flop_registry.setdefault(operator, formula)


# Dynamo runs it while tracing. The mark is the one that torch.compiler.assume_constant_result sets.
register._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _forward(pairs: int, qk_dim: int, v_dim: int) -> int:
    return 2 * pairs * (qk_dim + v_dim)


def _backward(pairs: int, qk_dim: int, v_dim: int) -> int:
    """The scores again, dq and dk; then the weights' gradient and dv."""
    return 2 * pairs * (3 * qk_dim + 2 * v_dim)


def _dense(tensors: Tensors) -> tuple[int, int, int]:
    (batch, heads, queries, qk_dim), v_dim = tensors.q.shape, tensors.v.shape[3]
    keys = tensors.k.shape[2] if tensors.indices is None else tensors.indices.shape[3]
    return batch * heads * queries * keys, qk_dim if tensors.qv is None else qk_dim + v_dim, v_dim


def _pairs_and_dims(call: tuple[Any, ...]) -> tuple[int, int, int]:
    tensors, options = split(call)
    pairs, qk_dim, v_dim = _dense(tensors)
    lengths = tensors.k_offsets if tensors.cache_lengths is None else tensors.cache_lengths
    if lengths is None or tensors.indices is not None:
        return pairs, qk_dim, v_dim
    if type(lengths) is not Tensor or lengths.is_meta:
        return _pairs_without_lengths(tensors, pairs), qk_dim, v_dim
    with _disable_current_modes():
        return tensors.q.shape[1] * _ragged_pairs(tensors, lengths.long(), options.appended), qk_dim, v_dim


def _ragged_pairs(tensors: Tensors, lengths: Tensor, appended: int) -> int:
    queries = tensors.q.shape[2] if tensors.q_offsets is None else tensors.q_offsets.diff()
    if tensors.cache_lengths is None:
        return int((queries * lengths.diff()).sum())
    added = queries if appended and tensors.q_offsets is not None else appended
    padding = 0 if tensors.left_padding is None else tensors.left_padding
    return int((queries * (lengths + added - padding).clamp(min=0)).sum())


def _pairs_without_lengths(tensors: Tensors, dense_pairs: int) -> int:
    """Packed sequences count as equally long, and a cache as full."""
    if tensors.k_offsets is not None:
        return dense_pairs // max(tensors.k_offsets.shape[0] - 1, 1)
    return dense_pairs if tensors.block_table is None else dense_pairs * tensors.block_table.shape[1]
