"""What the adapters for flash-attn 2 and FlashAttention-3 share: layouts, conventions and the cached call."""

import functools
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from tilewise._api.arguments import PACKED, Window, check_rank
from tilewise._api.cached import cached_attention
from tilewise.compat._rotary import rotate_at, token_positions

BATCHED = "(batch, seq, heads, dim)"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_THEIR_NAMES = {
    "q_offsets": "cu_seqlens_q",
    "k_offsets": "cu_seqlens_k",
    "cache_lengths": "cache_seqlens",
    "cache_rows": "cache_batch_idx",
    "left_padding": "cache_leftpad",
    "q_scale": "q_descale",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
    # These are ordinary words too, and name an argument only at the start of a message.
    "^scale": "softmax_scale",
    "^window": "window_size",
    "^splits": "num_splits",
    "^rotary": "rotary_cos/rotary_sin",
}


def with_their_names(**more: str) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]:
    """Rewords an error of the core calls, so that it names the argument that the caller passed."""

    def decorate(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        @functools.wraps(function)
        def call(*arguments: _Arguments.args, **named: _Arguments.kwargs) -> _Result:
            try:
                return function(*arguments, **named)
            except (TypeError, ValueError) as error:
                message = str(error)
                for ours, theirs in (_THEIR_NAMES | more).items():
                    message = re.sub(rf"\b{ours}\b", theirs, message)
                error.args = (message,)
                raise

        return call

    return decorate


def heads_first(name: str, tensor: Tensor) -> Tensor:
    check_rank(name, tensor, BATCHED)
    return tensor.transpose(1, 2)


def unstack(name: str, stacked: Tensor, count: int, tokens: str) -> tuple[Tensor, ...]:
    """The views of a tensor that holds k and v, or q, k and v, on the axis before the heads."""
    if not isinstance(stacked, Tensor) or stacked.ndim != tokens.count(",") + 4 or stacked.shape[-3] != count:
        found = f"has shape {tuple(stacked.shape)}" if isinstance(stacked, Tensor) else "is not a tensor"
        raise ValueError(f"{name} {found}; it must be ({tokens}, {count}, heads, dim)")
    return stacked.unbind(-3)


def split_qkv(qkv: Tensor, q_heads: int | None) -> tuple[Tensor, ...]:
    """The views of (batch, seq, 3, heads, dim), or of (batch, seq, q_heads + 2 * kv_heads, dim)."""
    if not isinstance(qkv, Tensor) or qkv.ndim != 4:
        return unstack("qkv", qkv, 3, "batch, seq")
    rest = qkv.shape[2] - (q_heads or 0)
    if q_heads is None or rest <= 0 or rest % 2:
        raise ValueError(
            f"num_heads_q is {q_heads}; of qkv's {qkv.shape[2]} heads it must leave as many for k as for v"
        )
    return qkv.split([q_heads, rest // 2, rest // 2], 2)


def score_options(scale: float | None, causal: bool, window_size: Window, softcap: float | None) -> dict[str, Any]:
    """flash-attn turns a window side off with a negative number, and the softcap with zero."""
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}; it must be a pair (left, right), with -1 for no limit")
    window = [None if side is None or side < 0 else side for side in window_size]
    return {"scale": scale, "causal": causal, "window": window, "softcap": softcap or None}


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    lengths: Tensor | int | None,
    *,
    block_table: Tensor | None,
    rotary_interleaved: bool,
    q_offsets: Tensor | None = None,
    rotary_starts: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`cached_attention` with flash-attn's layouts and rotary positions. Gives the output and any log-sum-exp."""
    for name, tokens in (("q", q), ("k", k), ("v", v)):
        if tokens is not None or name == "q":
            check_rank(name, tokens, BATCHED if q_offsets is None else PACKED)
    k_cache, v_cache = heads_first("k_cache", k_cache), heads_first("v_cache", v_cache)
    capacity = k_cache.shape[2] * (1 if block_table is None else block_table.shape[-1])
    if lengths is None:
        if k is not None:
            raise ValueError("cache_seqlens is None, which means a full cache; say where k and v are to be written")
        lengths = capacity
    if (cos is None) != (sin is None):
        raise ValueError(f"rotary_{'cos' if cos is None else 'sin'} is missing; the two tables are given together")
    rotary = None if cos is None or sin is None else (cos, sin)
    if rotary is None and rotary_starts is not None:
        raise ValueError("rotary_seqlens is given without tables; pass rotary_cos and rotary_sin, or leave it unset")

    if rotary is not None and k is not None:
        # With no causal rule and no window, flash-attn puts every query at the position of the first.
        advance = options["causal"] or any(side is not None and side < capacity for side in options["window"])
        lone_query = q_offsets is None and q.shape[1] == 1
        # The append kernel turns each query and its key by the slot written to. Any other rule is applied here.
        if rotary_starts is not None or q.shape[:-2] != k.shape[:-2] or not (advance or lone_query):
            if rotary[0].shape[0] < capacity:
                raise ValueError(f"rotary_cos covers {rotary[0].shape[0]} positions; extend it to the {capacity} slots")
            starts = lengths if rotary_starts is None else rotary_starts
            q = rotate_at(q, *rotary, token_positions(q, starts, q_offsets, advance), rotary_interleaved)
            k = rotate_at(k, *rotary, token_positions(k, starts, q_offsets), rotary_interleaved)
            rotary = None

    if q_offsets is None:
        q, k, v = q.transpose(1, 2), k if k is None else k.transpose(1, 2), v if v is None else v.transpose(1, 2)
    found = cached_attention(
        q, k_cache, v_cache, lengths, k=k, v=v, q_offsets=q_offsets, block_table=block_table,
        rotary=rotary, rotary_interleaved=rotary_interleaved, **options,
    )  # fmt: skip
    out, lse = found if options["return_lse"] else (found, None)
    return out.transpose(1, 2) if q_offsets is None else out, lse
