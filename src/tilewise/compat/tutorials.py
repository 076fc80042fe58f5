"""The entry points of three well-known Triton write-ups on flash attention, for code written against them."""

from torch import Tensor

from tilewise._api.arguments import DENSE, PACKED, as_batch_of_one, as_packed, check_rank, flag, required_tensor
from tilewise._api.dense import attention
from tilewise.compat._wrapping import forward_only, outside_autocast, with_their_names

__all__ = [
    "call_flash_attention_v1",
    "call_flash_attention_v2",
    "call_flash_attention_v3",
    "call_flash_decoding",
    "custom_attention_forward",
    "flash_attention_triton",
]


@with_their_names(**{"^scale": "sm_scale"})
def custom_attention_forward(
    q: Tensor, k: Tensor, v: Tensor, causal: bool = True, sm_scale: float | None = None
) -> Tensor:
    """Attention on (batch, heads, seq, dim), causal by default."""
    check_rank("q", q, DENSE)
    check_rank("k", k, DENSE)
    _check_diagonal("causal", causal, q, k)
    return outside_autocast(attention, q, k, v)(q, k, v, causal=causal, scale=sm_scale)


@with_their_names(q="Q", k="K", v="V")
def flash_attention_triton(Q: Tensor, K: Tensor, V: Tensor, causal: bool = False) -> Tensor:
    """Attention on (seq, dim), (batch, seq, dim) or (batch, heads, seq, dim)."""
    Q, K, V = required_tensor("Q", Q), required_tensor("K", K), required_tensor("V", V)
    if not 2 <= Q.ndim == K.ndim == V.ndim <= 4:
        raise ValueError(f"Q, K and V have {Q.ndim}, {K.ndim} and {V.ndim} dimensions; all must have 2, 3 or 4")
    _check_diagonal("causal", causal, Q, K)
    if Q.ndim == 4:
        return outside_autocast(attention, Q, K, V)(Q, K, V, causal=causal)
    q, k, v = (x[:, None] if x.ndim == 3 else x[None, None] for x in (Q, K, V))
    return outside_autocast(attention, q, k, v)(q, k, v, causal=causal).view(*Q.shape[:-1], V.shape[-1])


def call_flash_attention_v1(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    """The teaching kernel that normalises after every block of keys, on (seq, heads, dim)."""
    return _call_rung("queries_outer", q, k, v, is_causal)


def call_flash_attention_v2(q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False) -> Tensor:
    """The teaching kernel that normalises once, at the end, on (seq, heads, dim)."""
    return _call_rung("normalise_once", q, k, v, is_causal)


@with_their_names(**{"precision='fp8'": "use_fp8"})
def call_flash_attention_v3(q: Tensor, k: Tensor, v: Tensor, use_fp8: bool = False, is_causal: bool = False) -> Tensor:
    """The tuned kernel, on (seq, heads, dim). use_fp8 is `precision="fp8"` of `tilewise.attention`."""
    q, k, v = _as_dense(q, k, v, is_causal)
    call = outside_autocast(attention, q, k, v)
    if flag("use_fp8", use_fp8):
        call = forward_only(call, "a call with use_fp8", q, k, v)
    return as_packed(call(q, k, v, causal=is_causal, precision="fp8" if use_fp8 else None))


@with_their_names()
def call_flash_decoding(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One query, (batch, heads, 1, dim), against all of k and v, (batch, heads, seq, dim)."""
    check_rank("q", q, DENSE)
    if q.shape[2] != 1:
        raise ValueError(f"q holds {q.shape[2]} queries, and decoding takes one; for more, use tilewise.attention")
    return outside_autocast(attention, q, k, v)(q, k, v)


def _call_rung(name: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    # The ladder needs Triton, and the other calls do not.
    from tilewise.ladder import rung

    tensors = _as_dense(q, k, v, causal)
    return as_packed(forward_only(rung(name), f"the {name} rung", *tensors)(*tensors, causal=bool(causal)))


def _as_dense(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_rank(name, tensor, PACKED)
    q, k, v = as_batch_of_one(q), as_batch_of_one(k), as_batch_of_one(v)
    _check_diagonal("is_causal", causal, q, k)
    return q, k, v


def _check_diagonal(name: str, causal: bool, q: Tensor, k: Tensor) -> None:
    if flag(name, causal) and q.shape[-2] != k.shape[-2]:
        raise ValueError(
            f"{name} is set for {q.shape[-2]} queries and {k.shape[-2]} keys, so q and k have no one diagonal; use "
            "tilewise.attention for the bottom right, or tilewise.scaled_dot_product_attention for the top left"
        )
