"""What `replace_sdpa` puts behind torch's operator: tilewise where it can take the call, and else torch's own code."""

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _DisableFuncTorch,
    _DisableTorchDispatch,
    _ExcludeDispatchKeyGuard,
    _SDPBackend,
)
from torch._subclasses.fake_tensor import is_fake

from tilewise._api.arguments import autocast
from tilewise._api.sdpa import attend_broadcasting, scaled_dot_product_attention
from tilewise._ops.routing import DTENSOR_CUTS_SECOND_DERIVATIVES, is_dtensor, needs_operator
from tilewise._ops.transforms import layers
from tilewise.compat._second_derivative import twice_differentiable

_TORCH_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_MATH, _EFFICIENT = _SDPBackend.MATH.value, _SDPBackend.EFFICIENT_ATTENTION.value
_WRAPPER_KEYS = DispatchKeySet(DispatchKey.FuncTorchBatched) | DispatchKeySet(DispatchKey.FuncTorchGradWrapper)

_warned: set[str] = set()


def warn_of_torch(cause: str) -> None:
    """Causes that differ only in their numbers count as one."""
    kind = re.sub(r"\d+", "", cause)
    if kind not in _warned:
        _warned.add(kind)
        warnings.warn(f"replace_sdpa leaves a call on torch: {cause}", RuntimeWarning, stacklevel=2)


def _first_that_works(ours: Callable[..., Tensor], theirs: Callable[..., Tensor], *call: Any, **named: Any) -> Tensor:
    try:
        return ours(*call, **named)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError) as error:
        cause = str(error)
    # If torch refuses the call too, the program gets the error that it would get without the block.
    out = theirs(*call, **named)
    warn_of_torch(cause)
    return out


def _as_torch_would(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A program may rely on what is special to the backend that torch would choose for it."""
    if not (query.is_cuda or query.is_cpu):
        raise NotImplementedError(f"tilewise has no kernels for {query.device.type} tensors")
    call = (query, key, value, attn_mask, dropout_p, is_causal)
    backend = _torchs_choice(*call, scale=scale, enable_gqa=enable_gqa)
    if backend == _MATH:
        if DTENSOR_CUTS_SECOND_DERIVATIVES and is_dtensor(query) and _wants_gradient(call[:4]):
            raise NotImplementedError("its math backend has a second derivative for DTensors, and tilewise has none")
        settings = (dropout_p, is_causal, is_causal, scale, functools.partial(twice_differentiable, warn_of_torch))
        return attend_broadcasting(query, key, value, attn_mask, enable_gqa, settings)
    out = scaled_dot_product_attention(*call, scale=scale, enable_gqa=enable_gqa)
    return _token_by_token(out) if backend == _EFFICIENT and out.ndim == 4 else out


def _token_by_token(out: Tensor) -> Tensor:
    """It usually lies so already, and then two views would only cost time, forward and backward."""
    _, heads, length, dim = out.shape
    if out.stride() == (length * heads * dim, dim, heads * dim, 1):
        return out
    return out.transpose(1, 2).contiguous().transpose(1, 2)


def _wants_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _torchs_choice(*call: Any, **named: Any) -> int | None:
    """None if torch cannot be asked: about symbolic shapes, or where it would refuse the call with warnings."""
    query, key, value = call[:3]
    if query.is_nested or key.is_nested or value.is_nested or min(query.ndim, key.ndim, value.ndim) < 2:
        return None
    if not torch.backends.cuda.math_sdp_enabled():
        return None
    if not needs_operator(call[:4]):
        return torch._fused_sdp_choice(*call, **named)
    if is_fake(query):
        return None
    # It reads only shapes and strides, and is no step of the program for a mode, a subclass or a transform to see.
    with _DisableTorchDispatch(), _DisableFuncTorch(), _ExcludeDispatchKeyGuard(_WRAPPER_KEYS):
        return torch._fused_sdp_choice(*call, **named)


def _dense(*call: Any, **named: Any) -> Tensor:
    if call[0].is_meta:
        return _TORCH_SDPA.decompose(*call, **named)
    return _first_that_works(_as_torch_would, _TORCH_SDPA.decompose, *call, **named)


def _under_transforms(*call: Any, **named: Any) -> Tensor:
    if call[0].is_meta:
        return _TORCH_SDPA.decompose(*call, **named)
    return _first_that_works(_differentiated_once, _autocast_and_decompose, *call, **named)


def _differentiated_once(*call: Any, **named: Any) -> Tensor:
    tensors = [x for x in call[:4] if x is not None]
    levels = {torch._C._functorch.maybe_get_level(x) for tensor in tensors for x in layers(tensor) if x.requires_grad}
    if len(levels) > 1 and torch.is_grad_enabled():
        raise NotImplementedError(
            "tilewise has no second derivative, and this call is differentiated at two levels; "
            "if one is enough, detach the parameters that torch.func.grad does not take"
        )
    return _as_torch_would(*call, **named)


def _autocast_and_decompose(*call: Any, **named: Any) -> Tensor:
    """The transforms come before autocast in the dispatcher."""
    tensors = [x if x is None else autocast(x, x, x)[0] for x in call[:4]]
    return _TORCH_SDPA.decompose(*tensors, *call[4:], **named)


def jagged(theirs: Callable[..., Tensor], *call: Any, **named: Any) -> Tensor:
    return _first_that_works(scaled_dot_product_attention, theirs, *call, **named)


def for_causal_bias(theirs: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """torch calls its fused kernels directly for a lower right diagonal, and the operator in every other case."""

    def dispatch(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, *rest: Any, **named: Any) -> Tensor:
        call = (query, key, value, attn_mask, *rest)
        if attn_mask.seq_len_q == attn_mask.seq_len_kv or attn_mask.variant.name == "UPPER_LEFT" or not query.is_cuda:
            return theirs(*call, **named)
        return _first_that_works(scaled_dot_product_attention, theirs, *call, **named)

    return dispatch


# The autograd keys serve ordinary calls. In inference mode the plain keys do, or "Python" for a subclass or a mode.
# They are removed in reverse: torch's table stays wrong for nested tensors unless their autograd key goes last.
_AUTOGRAD_KEYS = ("AutogradCUDA", "AutogradCPU", "AutogradMPS", "AutogradXPU", "AutogradNestedTensor")
_PLAIN_KEYS = ("CUDA", "CPU", "MPS", "XPU", "NestedTensorCUDA", "NestedTensorCPU", "Python")
BY_DISPATCH_KEY = dict.fromkeys(_AUTOGRAD_KEYS + _PLAIN_KEYS, _dense) | {
    "FuncTorchDynamicLayerFrontMode": _under_transforms
}
