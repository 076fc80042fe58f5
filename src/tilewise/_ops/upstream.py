"""Brings the gradients that autograd hands on into a form that a kernel can read."""

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor


def in_memory(upstream: Tensor) -> Tensor:
    """`strided`, for a backward pass whose operator torch cannot repeat for each of a batch of upstream gradients."""
    if is_legacy_batchedtensor(upstream):
        raise RuntimeError(
            "this tilewise call takes one upstream gradient at a time; leave is_grads_batched and vectorize unset"
        )
    return strided(upstream)


def is_in_memory(upstream: Tensor) -> bool:
    """Whether a kernel can read it as it is."""
    return upstream.layout is torch.strided and not (upstream._is_zerotensor() or is_legacy_batchedtensor(upstream))


def strided(upstream: Tensor) -> Tensor:
    """Autograd may hand on a sparse gradient, as `gather` can, or zeros with no memory behind them, as `sgn` does."""
    if upstream.layout is not torch.strided:
        return upstream.to_dense()
    return upstream.new_zeros(upstream.shape) if upstream._is_zerotensor() else upstream
