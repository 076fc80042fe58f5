"""flash-attn's rotary embedding, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import PACKED, check_rank
from tilewise.compat._flash import BATCHED, split_qkv, unstack
from tilewise.compat._rotary import join_pairs, rotate, rotate_at, split_pairs, token_positions

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of elements, turned by a right angle."""
    first, second = split_pairs(x, interleaved)
    return join_pairs(-second, first, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns (batch, seq, heads, dim) by tables with a row for each token: (seq, n) or (batch, seq, n)."""
    return rotate(x, cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Tensor | int = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Turns the first 2n elements of each head by its token's position.

    Args:
        x: (batch, seq, heads, dim), or (tokens, heads, dim) with cu_seqlens.
        cos: (positions, n), and sin likewise. They get no gradient.
        interleaved: Pairs neighbouring elements, not element i with i + n.
        inplace: Writes the result to x. Gradients flow through the returned tensor.
        seqlen_offsets: The position of each sequence's first token: (sequences,), or one int for all.
        cu_seqlens: (sequences + 1,), the offsets of packed sequences.
        max_seqlen: With cu_seqlens, the longest sequence, which the tables are checked against.
    """
    check_rank("x", x, BATCHED if cu_seqlens is None else PACKED)
    longest = x.shape[1] if cu_seqlens is None else max_seqlen or 0
    needed = longest + (0 if isinstance(seqlen_offsets, Tensor) else seqlen_offsets)
    if needed > cos.shape[0]:
        raise ValueError(f"cos covers {cos.shape[0]} positions, but x reaches {needed}; extend the tables")
    turned = rotate_at(x, cos.detach(), sin.detach(), token_positions(x, seqlen_offsets, cu_seqlens), interleaved)
    return _overwrite(x, turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: Tensor | int = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Turns q and k in place, in (batch, seq, 3, heads, dim) or (batch, seq, num_heads_q + 2 * kv_heads, dim)."""
    q, k, v = split_qkv(qkv, num_heads_q)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwrite(qkv, torch.cat([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: Tensor | int = 0
) -> Tensor:
    """Turns k in place, in (batch, seq, 2, heads, dim)."""
    k, v = unstack("kv", kv, 2, "batch, seq")
    k = apply_rotary_emb(k, cos, sin, interleaved, seqlen_offsets=seqlen_offsets)
    return _overwrite(kv, torch.stack([k, v], 2))


def _overwrite(x: Tensor, turned: Tensor) -> Tensor:
    if not turned.requires_grad:
        return x.copy_(turned)
    # flash-attn's kernel writes unseen by autograd, so its callers pass leaves and outputs of `unbind`, which
    # autograd would refuse to overwrite.
    x.data.copy_(turned.detach())
    return turned


class RotaryEmbedding(torch.nn.Module):
    """Makes and applies the tables of RoFormer (Su et al.), or with scale_base those of XPos (Sun et al.).

    Subclasses in other projects use the members whose names begin with an underscore, so they keep flash-attn's names.
    """

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Tensor | int = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns qkv in place, or, when kv is given, q (the first argument) and kv."""
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is None and self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so the tables' length is unknown; pass max_seqlen")
        self._update_cos_sin_cache(max_seqlen or self._seq_len_cached, qkv.device, qkv.dtype)
        cos, sin = self._cos_cached, self._sin_cached
        cos_k, sin_k = (cos, sin) if self.scale_base is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** -self._pair_fractions(device)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        held = self._cos_cached
        if held is not None and seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype):
            return
        # Casting a model to 16 bits rounds the buffer too coarsely for distant positions.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies.to(positions.device)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale_base is not None:
            decay = ((self._pair_fractions(device) + 0.4) / 1.4) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen
