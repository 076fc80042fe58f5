"""flash-attn's rotary embedding, in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import FLOAT32_MAX, flag, optional_float, required_tensor
from tilewise._checks import FLOAT_DTYPES
from tilewise._problem import FP8_DTYPES
from tilewise.compat._flash import split_qkv, unstack
from tilewise.compat._packing import token_count
from tilewise.compat._rotary import check_factors, check_writable, embed, join_pairs, overwrite, rotate, split_pairs
from tilewise.compat._wrapping import outside_autocast, with_their_names
from tilewise.compat.flash_attn.ops.triton.rotary import apply_rotary

__all__ = [
    "ApplyRotaryEmb",
    "ApplyRotaryEmbKV_",
    "ApplyRotaryEmbQKV_",
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Each pair of elements, turned by a right angle."""
    if required_tensor("x", x).ndim == 0 or x.shape[-1] % 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; its last dimension holds pairs, so it must be even")
    if x.dtype in (torch.bool, *FP8_DTYPES):
        raise TypeError(f"x is {x.dtype}, which torch cannot negate; cast it to float32")
    first, second = split_pairs(x, flag("interleaved", interleaved))
    return join_pairs(-second, first, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """Turns (batch, seq, heads, dim) by tables with a row for each token: (seq, n) or (batch, seq, n)."""
    check_factors(("x", "cos", "sin"), x, cos, sin)
    if any(1 != rows != tokens != 1 for rows, tokens in zip(cos.shape[-2::-1], x.shape[-3::-1], strict=False)):
        raise ValueError(
            f"cos and sin have shape {tuple(cos.shape)} and x {tuple(x.shape)}; give them a row for each token"
        )
    return rotate(x, cos, sin, flag("interleaved", interleaved))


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
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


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
    k_names = "qkv", "cos" if cos_k is None else "cos_k", "sin" if sin_k is None else "sin_k"
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = embed(("qkv", "cos", "sin"), q, cos, sin, interleaved, seqlen_offsets)
    k = embed(k_names, k, cos_k, sin_k, interleaved, seqlen_offsets)
    return overwrite("qkv", qkv, outside_autocast(torch.cat, qkv)([q, k, v], 2).reshape(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: Tensor | int = 0
) -> Tensor:
    """Turns k in place, in (batch, seq, 2, heads, dim)."""
    k, v = unstack("kv", kv, 2, "batch, seq")
    k = embed(("kv", "cos", "sin"), k, cos, sin, interleaved, seqlen_offsets)
    return overwrite("kv", kv, outside_autocast(torch.stack, kv)([k, v], 2))


class ApplyRotaryEmb:
    """flash-attn's autograd function, for code that calls its `apply`. So are the next two."""

    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    apply = staticmethod(apply_rotary_emb_kv_)


def _checked_base(base: Any) -> float:
    try:
        # YAML reads 1e4 as text.
        number = optional_float("base", float(base) if isinstance(base, str) else base)
    except ValueError as error:
        raise ValueError(f"base is {base!r}; it must be a number") from error
    if number is None or not 0 < number <= FLOAT32_MAX:
        raise ValueError(f"base is {number}; it must be positive, and finite in float32")
    return number


class RotaryEmbedding(torch.nn.Module):
    """Makes and applies the tables of RoFormer (Su et al.), or with scale_base those of XPos (Sun et al.).

    Subclasses in other projects use the members whose names begin with an underscore, so they keep flash-attn's names.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        # A share of the head dim is often given as a float.
        self.dim = token_count("dim", int(dim) if isinstance(dim, float) and dim % 1 == 0 else dim)
        self.base = _checked_base(base)
        self.interleaved, self.scale_base = flag("interleaved", interleaved), optional_float("scale_base", scale_base)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decay_rates(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    @with_their_names(seqlen_offsets="seqlen_offset", cos="the cosine table", sin="the sine table")
    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Tensor | int = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Turns qkv in place, or, when kv is given, q (the first argument) and kv."""
        ranks = (4,) if kv is not None else (5,) if num_heads_q is None else (4, 5)
        if required_tensor("qkv", qkv).ndim not in ranks:
            raise ValueError(
                f"qkv has shape {tuple(qkv.shape)}; it must be (batch, seq, 3, heads, dim), "
                "or (batch, seq, heads, dim) with kv or num_heads_q"
            )
        self._cover(qkv, seqlen_offset, max_seqlen)
        cos, sin = self._cos_cached, self._sin_cached
        cos_k, sin_k = (cos, sin) if self.scale_base is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        # q is written last, so that a refusal of either tensor leaves both as they were.
        q = embed(("qkv", "cos", "sin"), qkv, cos, sin, self.interleaved, seqlen_offset)
        check_writable("qkv", qkv)
        kv = apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)
        return overwrite("qkv", qkv, q), kv

    def _cover(self, qkv: Tensor, starts: Tensor | int, longest: int | None) -> None:
        """Makes tables that reach the last token."""
        if qkv.dtype not in FLOAT_DTYPES:
            raise TypeError(f"qkv is {qkv.dtype}; cast it to float16, bfloat16 or float32")
        each_its_own = isinstance(starts, Tensor) and starts.ndim > 0
        needed = qkv.shape[1] + (0 if each_its_own else token_count("seqlen_offset", starts))
        if longest is not None:
            longest = token_count("max_seqlen", longest)
            if max(longest, self._seq_len_cached) < needed:
                raise ValueError(f"max_seqlen is {longest}, but qkv and seqlen_offset reach {needed}; raise it")
        elif not each_its_own:
            longest = needed
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so the tables' length is unknown; pass max_seqlen")
        self._update_cos_sin_cache(longest or self._seq_len_cached or 1, qkv.device, qkv.dtype)

    def _pair_fractions(self, device: torch.device | str | None) -> Tensor:
        return torch.arange(0, self.dim, 2, device=device, dtype=torch.float32) / self.dim

    def _decay_rates(self, device: torch.device | str | None) -> Tensor:
        return (self._pair_fractions(device) + 0.4) / 1.4

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return self.base ** -self._pair_fractions(device)

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        held = self._cos_cached
        if held is not None and seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype):
            # Autograd cannot save a table that was made in inference mode. torch.compile cannot ask about that.
            if torch.compiler.is_compiling() or not held.is_inference() or torch.is_inference_mode_enabled():
                return
        # Casting a model to 16 bits rounds the buffers too coarsely for distant positions.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, device=device, dtype=torch.float32)[:, None]
        angles = positions * frequencies.to(positions.device)
        tables = torch.stack([angles.cos(), angles.sin()])
        if self.scale_base is not None:
            rates = self.scale
            rates = self._decay_rates(device) if rates is None or rates.dtype != torch.float32 else rates
            decay = rates.to(positions.device) ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (tables / decay).to(dtype)
            tables = tables * decay
        self._cos_cached, self._sin_cached = tables.to(dtype)
        self._seq_len_cached = seqlen
