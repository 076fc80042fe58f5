"""The arguments that engines pass to FlashAttention-3: qv, chunks, sinks, an output buffer and hints."""

import pytest
import torch

from tests.compat.flash_helpers import assert_close, compare_batched, exact, int32, normal, spans, tables, turned
from tilewise.compat import flash_attn_interface as fa3


def joined(q, k, v, qv):
    """The q, k and v of the plain attention that a call with qv stands for."""
    return torch.cat([qv, q], -1), torch.cat([v, k], -1), v


def test_latent_decoding_as_sglang_calls_it(device):
    q, cache, out = normal((5, 16, 576), (4, 64, 1, 576), (5, 16, 512), device=device, dtype=torch.bfloat16)
    table, offsets, lengths = int32([[2, 0], [3, 1]], device), int32([0, 1, 5], device), int32([100, 64], device)
    schedule = fa3.get_scheduler_metadata(
        batch_size=2, max_seqlen_q=4, max_seqlen_k=100, num_heads=16, num_heads_k=1, headdim=64, cache_seqlens=lengths
    )
    found, lse, *_ = fa3.flash_attn_with_kvcache(
        q[..., 512:], cache[..., 512:], cache[..., :512], qv=q[..., :512], page_table=table, cache_seqlens=lengths,
        cu_seqlens_q=offsets, cu_seqlens_k_new=int32([0, 100, 164], device), max_seqlen_q=4, causal=True,
        attention_chunk=None, scheduler_metadata=schedule, sinks=None, out=out, return_softmax_lse=True,
    )  # fmt: skip
    assert found is out
    for rows, pages, length in zip(spans(offsets), table, lengths, strict=True):
        keys = cache[pages].flatten(0, 1)[None, :length]
        part = {"out": out[None, rows], "lse": lse[None, :, rows]}
        compare_batched(part, q[None, rows], keys, keys[..., :512], causal=True)


def test_qv_with_keys_and_values_apart(device):
    shapes = (2, 70, 4, 64), (2, 90, 2, 64), (2, 90, 2, 256), (2, 70, 4, 256)
    q, k, v, qv = normal(*shapes, device=device, dtype=torch.bfloat16)
    out, lse = fa3.flash_attn_func(q, k, v, causal=True, qv=qv, return_attn_probs=True)
    compare_batched({"out": out, "lse": lse}, *joined(q, k, v, qv), causal=True)


def every_call(q, k, v, qv=None, buffers=False, **options):
    """The outputs of each route to the attention of one batch of two, whose keys are at least two for each row."""
    queries, keys = q.shape[1], k.shape[1]
    q_offsets, k_offsets, table = int32([0, queries, 2 * queries]), int32([0, keys, 2 * keys]), int32([[0], [1]])
    flat_q, flat_k, flat_v = (x.flatten(0, 1) for x in (q, k, v))
    flat_qv = None if qv is None else qv.flatten(0, 1)
    before = [torch.cat([x[:, :-2], torch.zeros_like(x[:, -2:])], 1) for x in (k, v)]
    new, packed_new = [x[:, -2:] for x in (k, v)], [x[:, -2:].flatten(0, 1) for x in (k, v)]
    lengths = int32([keys, keys])
    routes = [
        (fa3.flash_attn_varlen_func, (flat_q, flat_k, flat_v, q_offsets, k_offsets), {"qv": flat_qv}),
        (fa3.flash_attn_varlen_func, (q, k, v, None, None), {"qv": qv}),
        (fa3.flash_attn_varlen_func, (flat_q, k, v, q_offsets, None), {"qv": flat_qv, "seqused_q": q_offsets.diff()}),
        (fa3.flash_attn_varlen_func, (q, k, v, None, None), {"qv": qv, "page_table": table, "seqused_k": lengths}),
        (fa3.flash_attn_with_kvcache, (q, k, v), {"qv": qv}),
        (fa3.flash_attn_with_kvcache, (q, *(x.clone() for x in before), *new), {"qv": qv, "cache_seqlens": keys - 2}),
        (
            fa3.flash_attn_with_kvcache,
            (q, *before, *packed_new),
            {"qv": qv, "cache_seqlens": keys - 2, "cu_seqlens_k_new": int32([0, 2, 4])},
        ),
    ]
    for call, arguments, named in routes:
        buffer = torch.full((*arguments[0].shape[:-1], 2 * v.shape[3]), torch.nan)[..., ::2] if buffers else None
        out = call(*arguments, **named, **options, out=buffer)
        assert buffer is None or out is buffer
        yield out.reshape(*q.shape[:3], -1)


@pytest.mark.parametrize("with_qv", [False, True])
def test_qv_sinks_and_out_on_every_route(with_qv):
    q, k, v, qv, sinks = normal((2, 3, 4, 8), (2, 7, 2, 8), (2, 7, 2, 16), (2, 3, 4, 16), (4,))
    tensors = joined(q, k, v, qv) if with_qv else (q, k, v)
    for out in every_call(q, k, v, qv if with_qv else None, buffers=True, sinks=sinks, causal=True):
        compare_batched({"out": out}, *tensors, sinks=sinks, causal=True)


@pytest.mark.parametrize(("causal", "queries"), [(True, 6), (False, 6), (False, 13)])
def test_a_query_sees_the_chunk_of_its_diagonal(causal, queries):
    """The rule is that of FlashAttention-3's mask.h."""
    q, k, v = normal((2, queries, 4, 8), *[(2, 11, 2, 8)] * 2)
    diagonal, keys = torch.arange(11 - queries, 11)[:, None], torch.arange(11)
    first = diagonal - diagonal % 4
    mask = (keys >= first) & (keys < first + 4) & (keys >= diagonal - 2)
    options = {"causal": causal, "attention_chunk": 4, "window_size": (2, -1)}
    for out in (fa3.flash_attn_func(q, k, v, **options), *every_call(q, k, v, **options)):
        compare_batched({"out": out}, q, k, v, mask=mask, causal=causal)


def test_chunks_advance_the_rotated_queries_without_causal():
    q, k, v, k_cache, v_cache = normal(*[(1, 3, 2, 8)] * 3, *[(1, 16, 2, 8)] * 2)
    rotary = tables(16, 4)
    out = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, None, *rotary, 5, attention_chunk=6)
    assert_close(out[0], exact(turned(q[0], *rotary, [5, 6, 7], True), k_cache[0, :8], v_cache[0, :8], chunk=6))


def test_hints_change_nothing():
    q, k, v = normal((2, 3, 4, 8), *[(2, 7, 2, 8)] * 2)
    hints = {"pack_gqa": True, "sm_margin": 8, "num_splits": 2}
    schedule = fa3.get_scheduler_metadata(2, 3, 7, 4, 2, 8, int32([7, 7]), torch.float32, causal=False, **hints)
    assert (schedule.dtype, schedule.ndim) == (torch.int32, 1)
    scheduled = fa3.flash_attn_with_kvcache(q, k, v, scheduler_metadata=schedule)
    for out in (scheduled, fa3.flash_attn_func(q, k, v, **hints), *every_call(q, k, v, **hints)):
        compare_batched({"out": out}, q, k, v)


def test_a_padded_batch_has_its_log_sum_exp_by_row():
    q, k, v = normal((2, 3, 4, 8), *[(2, 7, 2, 8)] * 2)
    out, lse = fa3.flash_attn_varlen_func(q, k, v, None, None, seqused_k=int32([7, 4]), return_softmax_lse=True)
    mask = (torch.arange(7) < torch.tensor([7, 4])[:, None])[:, None, None]
    compare_batched({"out": out, "lse": lse}, q, k, v, mask=mask)


def test_qv_raises_only_when_a_gradient_is_taken():
    q, k, v, qv = normal(*[(2, 3, 2, 8)] * 4)
    for out in (fa3.flash_attn_func(q, k, v, qv=qv.requires_grad_()), *every_call(q, k, v, qv)):
        with pytest.raises(RuntimeError, match="no backward pass"):
            out.sum().backward()
