"""The calls of flash-attn 2.8.3's compiled module, `flash_attn_2_cuda`, which xFormers and TransformerEngine import.

A forward call gives the output, the log-sum-exp, an empty tensor in place of the dropout mask, and the dropout seed.
A backward call gives dq, dk, dv, and an empty tensor in place of each row's dout·out. Tokens outside every sequence
always get zeros, so zero_tensors has no effect.
"""

from typing import Any

import torch
from torch import Tensor

from tilewise import _ops
from tilewise._api.arguments import as_packed, checked_out, required_tensor
from tilewise._api.dense import dense_call
from tilewise._api.varlen import packed_call
from tilewise._problem import Options, Tensors
from tilewise.compat._flash import (
    constant,
    heads_first,
    infinite_where_keyless,
    score_options,
    window_of,
    with_flash_names,
)
from tilewise.compat._flash_backward import fill_gradients
from tilewise.compat._flash_packed import check_layouts, in_order, packing_of
from tilewise.compat._packing import check_indices
from tilewise.compat._qv import check_like_output
from tilewise.compat._wrapping import outside_autocast
from tilewise.compat.flash_attn._pages import attend_to_pages, check_paging, count_both

Results = tuple[Tensor, Tensor, Tensor, Tensor]


@with_flash_names()
def fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: None,
) -> Results:
    options = _options(alibi_slopes, softmax_scale, causal, window_size_left, window_size_right, softcap, generator)
    inputs = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    check_like_output(q, v, None, out)
    call = outside_autocast(dense_call, *inputs)(*inputs, dropout_p=dropout_p, return_lse=True, **options)
    found, lse, seed = _attend(*call, None if out is None else out.transpose(1, 2))
    return _results(found.transpose(1, 2) if out is None else out, lse, seed)


@with_flash_names(cache_lengths="cu_seqlens_k (or seqused_k)", left_padding="leftpad_k", k_cache="k", v_cache="v")
def varlen_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None,
    block_table: Tensor | None,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    return_softmax: bool,
    generator: None,
) -> Results:
    """A sequence's keys run from leftpad_k to seqused_k, both counted from its start."""
    options = _options(alibi_slopes, softmax_scale, causal, window_size_left, window_size_right, softcap, generator)
    check_paging(k, block_table)
    if block_table is not None:
        options.update(left_padding=leftpad_k, return_lse=True)
        found, lse = attend_to_pages(
            q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, dropout_p, options, seqused_k, out
        )
        assert lse is not None
        return _results(found, lse, None)
    if seqused_k is not None or leftpad_k is not None:
        k, v, cu_seqlens_k = _keys_in_use(q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k)
    call = outside_autocast(packed_call, q, k, v)(
        q, k, v, cu_seqlens_q, cu_seqlens_k,
        chunk=None, sinks=None, dropout_p=dropout_p, deterministic=False, return_lse=True, backend=None, **options,
    )  # fmt: skip
    found, lse, seed = _attend(*call, out)
    return _results(as_packed(found) if out is None else out, lse[0], seed)


@with_flash_names()
def bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    alibi_slopes: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> Results:
    options = _options(alibi_slopes, softmax_scale, causal, window_size_left, window_size_right, softcap, generator)
    options.update(dropout_p=dropout_p, deterministic=deterministic)
    dq, dk, dv = fill_gradients(dout, q, k, v, out, softmax_lse, (dq, dk, dv), options, rng_state=rng_state)
    return dq, dk, dv, softmax_lse.new_empty(0)


@with_flash_names()
def varlen_bwd(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    zero_tensors: bool,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    deterministic: bool,
    generator: None,
    rng_state: Tensor | None,
) -> Results:
    options = _options(alibi_slopes, softmax_scale, causal, window_size_left, window_size_right, softcap, generator)
    options.update(dropout_p=dropout_p, deterministic=deterministic)
    offsets = required_tensor("cu_seqlens_q", cu_seqlens_q), required_tensor("cu_seqlens_k", cu_seqlens_k)
    dq, dk, dv = fill_gradients(
        dout, q, k, v, out, softmax_lse, (dq, dk, dv), options, rng_state=rng_state, offsets=offsets
    )
    return dq, dk, dv, softmax_lse.new_empty(0)


def _options(
    slopes: Tensor | None, scale: float | None, causal: bool, left: int, right: int, softcap: float, generator: None
) -> dict[str, Any]:
    if generator is not None:
        raise ValueError("generator is given, but dropout follows torch's own; pass None, and use torch.manual_seed")
    return score_options(scale, causal, window_of(left, right), softcap) | {"alibi_slopes": constant(slopes)}


def _keys_in_use(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, offsets: Tensor, ends: Tensor | None, starts: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Copies of k and v with the unused tokens last, and the offsets of the others."""
    sequences = count_both(q, q_offsets, offsets)
    check_layouts(q, k, v, (q_offsets, offsets))
    for name, counts in (("seqused_k", ends), ("leftpad_k", starts)):
        if counts is not None:
            check_indices(name, counts, "cu_seqlens_k", offsets, sequences)
    used = offsets.diff() if ends is None else torch.minimum(ends, offsets.diff())
    if starts is not None:
        starts = torch.minimum(starts.clamp(min=0), offsets.diff())
        offsets, used = offsets + torch.nn.functional.pad(starts, (0, 1)), used - starts
    order, offsets = packing_of("k", k, offsets, used)
    return in_order(k, order), in_order(v, order), offsets


def _attend(tensors: Tensors, options: Options, out: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    found, stats = _ops.attend(tensors, options, None if out is None else checked_out(out, tensors, options))
    assert stats is not None
    return found, stats[0], tensors.dropout_seed


def _results(out: Tensor, lse: Tensor, seed: Tensor | None) -> Results:
    rng_state = out.new_empty(2, dtype=torch.int64) if seed is None else seed
    return out, infinite_where_keyless(lse), out.new_empty(0), rng_state
