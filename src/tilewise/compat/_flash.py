"""What the adapters for flash-attn 2 and FlashAttention-3 share: names, layouts and conventions."""

import functools
from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import (
    PACKED,
    Window,
    check_rank,
    int_pair,
    optional_float,
    optional_int,
    optional_tensor,
    required_tensor,
)
from tilewise.compat._wrapping import with_their_names

BATCHED = "(batch, seq, heads, dim)"

_THEIR_NAMES = {
    "q_offsets": "cu_seqlens_q",
    "k_offsets": "cu_seqlens_k",
    "cache_lengths": "cache_seqlens",
    "cache_rows": "cache_batch_idx",
    "left_padding": "cache_leftpad",
    "q_scale": "q_descale",
    "k_scale": "k_descale",
    "v_scale": "v_descale",
    "return_lse": "return_attn_probs",
    "cos": "rotary_cos",
    "sin": "rotary_sin",
    # These are ordinary words too, and name an argument only at the start of a message.
    "^scale": "softmax_scale",
    "^window": "window_size",
    "^splits": "num_splits",
    "^rotary": "rotary_cos/rotary_sin",
}
with_flash_names = functools.partial(with_their_names, **_THEIR_NAMES)
IN_KV = {part: f"kv's {part}" for part in "kv"}
IN_QKV = {part: f"qkv's {part}" for part in "qkv"}


def heads_first(name: str, tensor: Tensor) -> Tensor:
    check_rank(name, tensor, BATCHED)
    return tensor.transpose(1, 2)


def check_tokens(name: str, x: Any, offsets_name: str, offsets: Any) -> None:
    """Tokens are a batch, or packed if they have offsets."""
    packed = optional_tensor(offsets_name, offsets) is not None
    if required_tensor(name, x).ndim != (3 if packed else 4):
        relation, layout = ("with", PACKED) if packed else ("without", BATCHED)
        raise ValueError(f"{name} has shape {tuple(x.shape)}; {relation} {offsets_name} it must be {layout}")


def unstack(name: str, stacked: Tensor, count: int, tokens: str) -> tuple[Tensor, ...]:
    """The views of a tensor that holds k and v, or q, k and v, on the axis before the heads."""
    if required_tensor(name, stacked).ndim != tokens.count(",") + 4 or stacked.shape[-3] != count:
        raise ValueError(f"{name} has shape {tuple(stacked.shape)}; it must be ({tokens}, {count}, heads, dim)")
    return stacked.unbind(-3)


def split_qkv(qkv: Tensor, q_heads: int | None) -> tuple[Tensor, ...]:
    """The views of (batch, seq, 3, heads, dim), or of (batch, seq, q_heads + 2 * kv_heads, dim)."""
    if required_tensor("qkv", qkv).ndim != 4:
        return unstack("qkv", qkv, 3, "batch, seq")
    q_heads = optional_int("num_heads_q", q_heads)
    if q_heads is None or not 0 <= q_heads < qkv.shape[2] or (qkv.shape[2] - q_heads) % 2:
        raise ValueError(
            f"num_heads_q is {q_heads}; of qkv's {qkv.shape[2]} heads it must leave as many for keys as for values"
        )
    kv_heads = (qkv.shape[2] - q_heads) // 2
    return qkv.split([q_heads, kv_heads, kv_heads], 2)


def score_options(scale: float | None, causal: bool, window_size: Window, softcap: float | None) -> dict[str, Any]:
    """flash-attn turns a window side off with a negative number, and the softcap with zero or less."""
    window = open_where_negative(*int_pair("window_size", window_size))
    softcap = optional_float("softcap", softcap)
    softcap = None if softcap is None or softcap <= 0 else softcap
    return {"scale": scale, "causal": causal, "window": window, "softcap": softcap}


def open_where_negative(left: int | None, right: int | None) -> Window:
    return None if left is None or left < 0 else left, None if right is None or right < 0 else right


def window_of(left: int | None, right: int | None) -> Window:
    """The private functions take each side as an argument of its own."""
    return optional_int("window_size_left", left), optional_int("window_size_right", right)


def constant(slopes: Tensor | None) -> Tensor | None:
    """flash-attn 2 takes slopes that require a gradient, and gives them none."""
    return slopes.detach() if slopes is not None and getattr(slopes, "requires_grad", False) else slopes


def infinite_where_keyless(lse: Tensor) -> Tensor:
    """flash-attn 2 and FlashMLA mark a row that sees no key with +inf."""
    return lse.nan_to_num(torch.nan, torch.inf, torch.inf)


def split_count(num_splits: int | None) -> int | None:
    """flash-attn leaves the choice to its kernel with zero or less."""
    num_splits = optional_int("num_splits", num_splits)
    return None if num_splits is None or num_splits < 1 else num_splits
