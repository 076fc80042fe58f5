"""What FlashAttention-3's calls add to those of flash-attn 2."""

import pytest
import torch

from tests.compat.flash_helpers import assert_close, compare_batched, exact, int32, normal, spans, tables, turned
from tests.support.oracle import results_of
from tilewise.compat import flash_attn_interface as fa3

FP8 = torch.float8_e4m3fn


def stood_for(x, descale):
    """FP8 (seq, heads, dim) and one sequence's (kv_heads,) scales, as float32."""
    return x.float() * descale.repeat_interleave(x.shape[1] // len(descale))[:, None]


def test_dense_takes_the_scale_first_and_gives_a_keyless_row_minus_infinity(device):
    shapes = (2, 150, 4, 64), (2, 100, 2, 64), (2, 100, 2, 64), (2, 150, 4, 64)
    tensors = normal(*shapes, device=device, dtype=torch.bfloat16)
    found = results_of(lambda *qkv: fa3.flash_attn_func(*qkv, 0.2, True, return_attn_probs=True), *tensors)
    compare_batched(found, *tensors, scale=0.2, causal=True)
    assert found["lse"][..., :50].isneginf().all()


def test_packed_qkv_with_grouped_heads():
    qkv = torch.randn(1, 9, 8, 8)
    out = fa3.flash_attn_qkvpacked_func(qkv, 0.7, window_size=(2, 1), softcap=2.0, num_heads_q=4)
    assert_close(out[0], exact(*qkv[0].split([4, 2, 2], 1), scale=0.7, window=(2, 1), softcap=2.0))
    with pytest.raises(ValueError, match="num_heads_q is None"):
        fa3.flash_attn_qkvpacked_func(qkv)


def test_fp8_with_a_descale_for_each_key_head(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    qkv = normal((2, 150, 4, 64), (2, 150, 2, 64), (2, 150, 2, 64), device=device, dtype=FP8)
    descales = torch.rand(3, 2, 2, device=device) + 0.3
    out = fa3.flash_attn_func(*qkv, None, True, None, *descales)
    assert out.dtype == torch.bfloat16
    for row in range(2):
        values = (stood_for(x[row], descale[row]) for x, descale in zip(qkv, descales, strict=True))
        assert_close(out[row], exact(*values, causal=True), 0.03)


def test_fp8_varlen():
    qkv, descales = normal((12, 4, 16), (12, 2, 16), (12, 2, 16), dtype=FP8), torch.rand(3, 2, 2) + 0.3
    offsets = int32([0, 5, 12])
    out = fa3.flash_attn_varlen_func(*qkv, offsets, offsets, 7, 7, None, None, None, True, None, *descales)
    for row, span in enumerate(spans(offsets)):
        values = (stood_for(x[span], descale[row]) for x, descale in zip(qkv, descales, strict=True))
        assert_close(out[span], exact(*values, causal=True), 0.03)


def test_fp8_tokens_reach_an_fp8_cache_unchanged():
    q, k_cache, v_cache, k, v = normal((2, 3, 4, 16), *[(2, 8, 2, 16)] * 2, *[(2, 3, 2, 16)] * 2, dtype=FP8)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), torch.rand(3, 2, 2) + 0.3, strict=True))
    out = fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=5, **descales)
    assert torch.equal(k_cache[:, 5:].float(), k.float())
    assert torch.equal(v_cache[:, 5:].float(), v.float())
    for row in range(2):
        pairs = zip((q, k_cache, v_cache), descales.values(), strict=True)
        assert_close(out[row], exact(*(stood_for(x[row], descale[row]) for x, descale in pairs)), 0.03)


def test_seqused_leaves_out_the_end_of_each_sequence(device):
    q, k, v, d_out = normal(*[(100, 2, 64)] * 4, device=device, dtype=torch.bfloat16)
    offsets, used_q, used_k = (int32(x, device) for x in ([0, 40, 50, 100], [25, 0, 50], [33, 10, 20]))
    q[25:50] = k[33:40] = v[70:] = torch.nan

    def call(*qkv):
        return fa3.flash_attn_varlen_func(
            *qkv, offsets, offsets, 50, 50, used_q, used_k, None, True, return_attn_probs=True
        )

    found = results_of(call, q, k, v, d_out)
    lse = found.pop("lse")
    for rows, keys in ((slice(0, 25), slice(0, 33)), (slice(50, 100), slice(50, 70))):
        part = {name: x[None, rows if name in ("out", "dq") else keys] for name, x in found.items()}
        part["lse"] = lse[None, :, rows]
        compare_batched(part, q[None, rows], k[None, keys], v[None, keys], d_out[None, rows], causal=True)
    assert not any(found[name][25:50].any() for name in ("out", "dq"))
    assert not any(found[name][33:50].any() or found[name][70:].any() for name in ("dk", "dv"))


@pytest.mark.parametrize(("causal", "starts"), [(True, None), (False, None), (True, [7, 1])])
def test_packed_queries_append_to_a_paged_cache(causal, starts):
    q, k, v, k_cache, v_cache = normal((5, 4, 8), (5, 2, 8), (5, 2, 8), (8, 3, 2, 8), (8, 3, 2, 8))
    table, offsets, lengths, rotary = int32([[6, 1, 3, 0], [2, 7, 4, 5]]), int32([0, 2, 5]), [4, 8], tables(12, 4)
    out, lse, *_ = fa3.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, None, *rotary, int32(lengths), None, None, table, offsets, offsets.clone(), 3,
        starts and int32(starts), causal=causal, return_softmax_lse=True,
    )  # fmt: skip
    assert lse.shape == (4, 5)
    for span, pages, length, start in zip(spans(offsets), table, lengths, starts or lengths, strict=True):
        count = span.stop - span.start
        keys, values = (x[pages].flatten(0, 1)[: length + count] for x in (k_cache, v_cache))
        assert_close(keys[length:], turned(k[span], *rotary, range(start, start + count), True))
        assert torch.equal(values[length:], v[span])
        query = turned(q[span], *rotary, [start + step * causal for step in range(count)], True)
        assert_close(out[span], exact(query, keys, values, causal=causal))


X = torch.zeros(1, 4, 2, 8)
EVERYWHERE = [{"qv": X}, {"attention_chunk": 2}, {"pack_gqa": True}, {"sm_margin": 8}]
EVERYWHERE += [{f"{name}_descale": torch.ones(1, 2)} for name in "qkv"]
CACHED = [
    {"scheduler_metadata": int32([0])},
    {"cu_seqlens_k_new": int32([0, 4])},
    {"rotary_seqlens": int32([0])},
    {"page_table": torch.zeros(1, 1)},
]


@pytest.mark.parametrize("option", [*EVERYWHERE, {"num_splits": 2}], ids=lambda option: next(iter(option)))
def test_refusals_name_the_argument(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        fa3.flash_attn_func(X, X, X, **option)
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        fa3.flash_attn_varlen_func(X[0], X[0], X[0], int32([0, 4]), int32([0, 4]), 4, 4, **option)


@pytest.mark.parametrize("option", EVERYWHERE + CACHED, ids=lambda option: next(iter(option)))
def test_cached_refusals_name_the_argument(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))}"):
        fa3.flash_attn_with_kvcache(X, X, X, **option)
