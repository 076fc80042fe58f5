"""torch's scaled_dot_product_attention, with its signature and its meaning."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, strided

from tilewise import _dispatch, _ops
from tilewise._api import jagged, repeats
from tilewise._api.arguments import TORCH_NAMES, flag, refuse_layout, rename_arguments, required_tensor
from tilewise._api.dense import dense_call
from tilewise._checks import FLOAT_DTYPES
from tilewise._problem import MAX_HEAD_DIM, Options, Tensors

_NAMES = TORCH_NAMES | {"mask": "attn_mask", "bias": "attn_mask"}


def scaled_dot_product_attention(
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
    """A replacement for `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: (..., heads, queries, dim), with two dimensions or more. Those before the last two broadcast. It
            may be a jagged nested tensor, if key and value are too.
        key: (..., heads, keys, dim).
        value: (..., heads, keys, v_dim).
        attn_mask: Broadcast to (..., heads, queries, keys). Boolean, where True means seen, or a float that is added
            to the scores. `causal_upper_left` and `causal_lower_right` of torch.nn.attention.bias work too.
        dropout_p: The share of weights dropped.
        is_causal: Query i sees keys 0 to i. This diagonal starts at the top left, unlike that of `attention`.
        scale: Multiplies query·key. The default is 1/sqrt(dim).
        enable_gqa: Lets key and value have any count of heads that divides query's.

    Returns:
        (..., heads, queries, v_dim). A row that sees no key gives zeros. The output has query's memory order if the
        inputs have four dimensions and none broadcasts, and is contiguous otherwise.
    """
    given = (query, key, value) if attn_mask is None else (query, key, value, attn_mask)
    repeated, repeat_key = repeats.attend(("sdpa", dropout_p, is_causal, scale, enable_gqa), given)
    if repeated is not None:
        return repeated
    if not (
        isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor)
        and query.layout is key.layout is value.layout is strided
        and not (query.is_nested or key.is_nested or value.is_nested)
        and query.ndim > 1 and key.ndim > 1 and value.ndim > 1
    ):  # fmt: skip
        return _attend_jagged(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if k_shape[-1] != q_shape[-1] or k_shape[-2] != v_shape[-2]:
        raise ValueError(
            f"{_shapes(query, key, value)}; key must have query's head dim, and as many positions as value"
        )
    top_left = is_causal = flag("is_causal", is_causal)
    enable_gqa = flag("enable_gqa", enable_gqa)
    if attn_mask is not None and type(attn_mask) is not Tensor and hasattr(attn_mask, "variant"):
        top_left = _is_top_left(attn_mask, is_causal, (q_shape[-2], k_shape[-2]))
        attn_mask, is_causal = None, True
    settings = (dropout_p, is_causal, top_left, scale)
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (enable_gqa or q_shape[1] == k_shape[1])
    ):
        if attn_mask is not None:
            _check_mask_dtype(attn_mask)
        attend = None if repeat_key is None else functools.partial(_attend_and_remember, repeat_key, given)
        return _attend(query, key, value, attn_mask, *settings, attend)
    return attend_broadcasting(query, key, value, attn_mask, enable_gqa, settings)


def _attend_jagged(
    query: Any, key: Any, value: Any, attn_mask: Any, dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any
) -> Tensor:
    """The one good call whose inputs are not ordinary tensors of two dimensions or more."""
    if not isinstance(query, Tensor) or query.layout is not torch.jagged:
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            _check_ordinary(name, tensor)
    if attn_mask is not None:
        raise ValueError("attn_mask is given, but query is a nested tensor; leave it unset, or pad query")
    is_causal, enable_gqa = flag("is_causal", is_causal), flag("enable_gqa", enable_gqa)
    return jagged.attend(scaled_dot_product_attention, query, key, value, dropout_p, is_causal, scale, enable_gqa)


def attend_broadcasting(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None, enable_gqa: bool, settings: tuple[Any, ...]
) -> Tensor:
    """Takes any ranks, and gives a contiguous output. `settings` are the last arguments of `_attend`."""
    rank = max(query.ndim, key.ndim, value.ndim)
    query, key, value = _broadcast(query, key, value, max(rank, 4), enable_gqa)
    if attn_mask is not None:
        _check_mask_dtype(attn_mask)
        _check_mask_shape(attn_mask, (*query.shape[:-1], key.shape[-2])[-rank:])
    # torch's output is contiguous for these shapes, and callers take views of it.
    out = _attend_folded(query, key, value, attn_mask, settings).contiguous()
    return out.view(out.shape[-rank:]) if rank < 4 else out


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None,
    dropout_p: float,
    causal: bool,
    top_left: bool,
    scale: float | None,
    attend: Callable[..., Any] | None = None,
) -> Tensor:
    mask, bias = (None, attn_mask) if attn_mask is None or attn_mask.dtype != torch.bool else (attn_mask, None)
    backend = None
    if q.dtype == torch.float64 or q.shape[3] > MAX_HEAD_DIM or v.shape[3] > MAX_HEAD_DIM:
        backend = _torch_backend("float64" if q.dtype == torch.float64 else f"head dims over {MAX_HEAD_DIM}")
    try:
        tensors, options = dense_call(
            q, k, v, causal, scale, mask=mask, bias=bias, dropout_p=dropout_p, backend=backend, top_left=top_left
        )
        return (attend or _ops.attend)(tensors, options)[0]
    except (TypeError, ValueError) as error:
        rename_arguments(error, _NAMES)
        raise


def _attend_and_remember(key: Hashable, given: tuple[Tensor, ...], tensors: Tensors, options: Options) -> Any:
    found = _ops.attend(tensors, options)
    repeats.remember(key, given, tensors, options)
    return found


def _torch_backend(cause: str) -> str:
    _dispatch.warn_once(f"tilewise has no kernel for {cause}, and runs such calls on its slow `torch` backend")
    return "torch"


# torch.compile cannot trace a warning, so it runs this while tracing. The mark is the one that
# torch.compiler.assume_constant_result sets; the decorator itself would import the whole compiler.
_torch_backend._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _attend_folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, settings: tuple[Any, ...]) -> Tensor:
    """Folds the leading dimensions into a batch and heads, in a way that leaves a broadcast mask small."""
    if q.ndim == 4:
        return _attend(q, k, v, mask, *settings)
    if mask is not None:
        mask = _unexpanded(_with_rank(mask, q.ndim))
    for split in range(q.ndim - 3, 0, -1):
        parts = (slice(split), slice(split, -2))
        if mask is None or all(_whole_or_one(mask.shape[part], q.shape[part]) for part in parts):
            folded = [x.flatten(split, -3).flatten(0, split - 1) for x in (q, k, v)]
            mask = None if mask is None else mask.flatten(split, -3).flatten(0, split - 1)
            return _attend(folded[0], folded[1], folded[2], mask, *settings).reshape(*q.shape[:-1], v.shape[-1])
    # A mask such as (batch, 1, heads, queries, keys) has no such view, so each batch entry is a call of its own.
    assert mask is not None
    entries = zip(q.unbind(), k.unbind(), v.unbind(), mask.expand(q.shape[0], *mask.shape[1:]).unbind(), strict=True)
    return torch.stack([_attend_folded(*entry, settings) for entry in entries])


def _whole_or_one(sizes: Sequence[int], wanted: Sequence[int]) -> bool:
    return math.prod(sizes) == 1 or math.prod(sizes) == math.prod(wanted)


def _unexpanded(mask: Tensor) -> Tensor:
    """Undoes `expand`, whose repeats folding would write out. Each repeat of a trained mask has its own gradient."""
    if mask.requires_grad:
        return mask
    return mask[tuple(slice(1) if stride == 0 else slice(None) for stride in mask.stride())]


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor[(None,) * (rank - tensor.ndim)] if tensor.ndim < rank else tensor


def _broadcast(query: Tensor, key: Tensor, value: Tensor, rank: int, grouped: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The three with one rank and one batch shape, and one count of heads for key and value."""
    q, k, v = (_with_rank(x, rank) for x in (query, key, value))
    shared = -3 if grouped else -2
    leading = []
    for sizes in zip(q.shape[:shared], k.shape[:shared], v.shape[:shared], strict=True):
        larger = [size for size in sizes if size != 1]
        if any(size != larger[0] for size in larger):
            hint = "" if grouped else ", or for fewer key heads pass enable_gqa=True"
            raise ValueError(f"{_shapes(query, key, value)}; make their leading dimensions broadcast{hint}")
        leading.append(larger[0] if larger else 1)
    heads = q.shape[-3] if grouped else leading.pop()
    k_heads, v_heads = k.shape[-3], v.shape[-3]
    if k_heads != v_heads:
        if k_heads * v_heads == 0 or heads % k_heads or heads % v_heads:
            raise ValueError(f"{_shapes(query, key, value)}; the heads of key and of value must divide query's")
        common = v_heads if v_heads % k_heads == 0 else k_heads if k_heads % v_heads == 0 else heads
        k, v = _repeat_heads(k, common), _repeat_heads(v, common)
    return q.expand(*leading, heads, -1, -1), k.expand(*leading, -1, -1, -1), v.expand(*leading, -1, -1, -1)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x.unsqueeze(-3).expand(*x.shape[:-2], heads // x.shape[-3], -1, -1).flatten(-4, -3)


def _check_ordinary(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor of shape (..., seq, dim)")
    if tensor.is_nested:
        raise TypeError(f"{name} is a nested tensor; make query, key and value all of layout torch.jagged, or pad it")
    if tensor.layout is not strided:
        refuse_layout(name, tensor)
    if tensor.ndim < 2:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be (..., seq, dim)")


def _shapes(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query has shape {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"


def _check_mask_dtype(mask: Any) -> None:
    if required_tensor("attn_mask", mask).dtype != torch.bool and mask.dtype not in FLOAT_DTYPES:
        raise TypeError(f"attn_mask is {mask.dtype}; it must be a boolean or a float tensor, of 16 bits or more")


def _check_mask_shape(mask: Tensor, scores: tuple[int, ...]) -> None:
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(size != wanted and size != 1 for size, wanted in sizes):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; it must broadcast to the scores, {scores}, of query and key"
        )


def _is_top_left(bias: Any, is_causal: bool, lengths: tuple[int, int]) -> bool:
    """Reads torch's CausalBias, a tensor that holds a rule and no values."""
    if is_causal:
        raise ValueError("attn_mask is a causal bias, which has its own diagonal; leave is_causal unset")
    if (bias.seq_len_q, bias.seq_len_kv) != lengths:
        raise ValueError(f"attn_mask is a causal bias for {bias.seq_len_q, bias.seq_len_kv}; make it for {lengths}")
    return bias.variant.name == "UPPER_LEFT"
