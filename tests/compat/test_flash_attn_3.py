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


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("window", "advance"), [((-1, 2), False), ((-1, 1), True), ((15, -1), False), ((14, -1), True)]
)
def test_a_window_side_that_can_hide_no_key_does_not_advance_the_queries(window, advance, packed):
    q, k, v, k_cache, v_cache = normal(*[(2, 3, 2, 8)] * 3, *[(2, 16, 2, 8)] * 2)
    rotary, offsets = tables(16, 4), int32([0, 3, 6])
    packing = {"cu_seqlens_q": offsets, "cu_seqlens_k_new": offsets, "max_seqlen_q": 3} if packed else {}
    first, *new = (x.flatten(0, 1) if packed else x for x in (q, k, v))
    out = fa3.flash_attn_with_kvcache(first, k_cache, v_cache, *new, None, *rotary, 5, window_size=window, **packing)
    sides = tuple(None if side < 0 else side for side in window)
    for row in range(2):
        query = turned(q[row], *rotary, [5 + step * advance for step in range(3)], True)
        assert_close(out.view(q.shape)[row], exact(query, k_cache[row, :8], v_cache[row, :8], window=sides))


@pytest.mark.parametrize(("q_counts", "k_counts"), [([1, 4], [3, 0]), ([2, 2], [1, 5]), ([1, 4], [3, 3])])
@pytest.mark.parametrize("rotated", [False, True])
def test_new_keys_are_packed_in_their_own_way(q_counts, k_counts, rotated):
    """Equal counts are passed as a batch."""
    q, k, v, k_cache, v_cache = normal((sum(q_counts), 4, 8), *[(sum(k_counts), 2, 8)] * 2, *[(8, 3, 2, 8)] * 2)
    table, lengths, rotary = int32([[6, 1, 3, 0], [2, 7, 4, 5]]), [4, 6], tables(12, 4)
    q_offsets, k_offsets = (int32([0, counts[0], sum(counts)]) for counts in (q_counts, k_counts))
    given = {"q": q, "k": k, "v": v, "cu_seqlens_q": q_offsets, "cu_seqlens_k_new": k_offsets}
    for counts, names, offsets in ((q_counts, "q", "cu_seqlens_q"), (k_counts, "kv", "cu_seqlens_k_new")):
        if counts[0] == counts[1]:
            given |= {offsets: None} | {name: given[name].unflatten(0, (2, -1)) for name in names}
    if rotated:
        given |= {"rotary_cos": rotary[0], "rotary_sin": rotary[1]}
    wanted_k, wanted_v = (x[table].flatten(1, 2) for x in (k_cache, v_cache))
    out = fa3.flash_attn_with_kvcache(
        k_cache=k_cache, v_cache=v_cache, cache_seqlens=int32(lengths), page_table=table, causal=True, **given
    ).view(q.shape)

    def placed(x, start):
        return turned(x, *rotary, range(start, start + len(x)), True) if rotated else x

    for row, (rows, new, start) in enumerate(zip(spans(q_offsets), spans(k_offsets), lengths, strict=True)):
        end = start + k_counts[row]
        wanted_k[row, start:end], wanted_v[row, start:end] = placed(k[new], start), v[new]
        assert_close(out[rows], exact(placed(q[rows], start), wanted_k[row, :end], wanted_v[row, :end], causal=True))
    assert_close([x[table].flatten(1, 2) for x in (k_cache, v_cache)], [wanted_k, wanted_v])


def test_new_keys_with_their_own_offsets_on_the_device(device):
    q, k, v, *caches = normal(
        (5, 4, 64), *[(70, 2, 64)] * 2, *[(2, 128, 2, 64)] * 2, device=device, dtype=torch.bfloat16
    )
    q_offsets, k_offsets = int32([0, 2, 5], device), int32([0, 50, 70], device)
    out = fa3.flash_attn_with_kvcache(
        q, *caches, k, v, cache_seqlens=30, cu_seqlens_q=q_offsets, cu_seqlens_k_new=k_offsets, causal=True
    )
    for row, (rows, new) in enumerate(zip(spans(q_offsets), spans(k_offsets), strict=True)):
        keys, values = (x[None, row, : 30 + len(k[new])] for x in caches)
        assert torch.equal(keys[0, 30:], k[new])
        assert torch.equal(values[0, 30:], v[new])
        compare_batched({"out": out[None, rows]}, q[None, rows], keys, values, causal=True)


def test_what_describes_absent_tables_and_absent_keys_has_no_effect():
    q, k, v = normal((1, 2, 2, 8), *[(1, 6, 2, 8)] * 2)
    out = fa3.flash_attn_with_kvcache(q, k, v, rotary_seqlens=int32([4]), cu_seqlens_k_new=int32([0, 2]))
    assert_close(out[0], exact(q[0], k[0], v[0]))


def test_the_output_is_contiguous_when_q_is_not():
    q, k, v = (x.transpose(1, 2) for x in normal(*[(1, 2, 5, 8)] * 3))
    offsets, qkv = int32([0, 5]), torch.cat([x.transpose(1, 2) for x in (q, k, v)], 1).transpose(1, 2)
    for out in (
        fa3.flash_attn_func(q, k, v),
        fa3.flash_attn_func(q, k, v, return_attn_probs=True)[0],
        fa3.flash_attn_qkvpacked_func(qkv, num_heads_q=2),
        fa3.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 5, 5),
        fa3.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 5, 5, int32([5]), return_attn_probs=True)[0],
        fa3.flash_attn_with_kvcache(q, k, v),
        fa3.flash_attn_with_kvcache(q[0], k, v, cu_seqlens_q=offsets, return_softmax_lse=True)[0],
    ):
        assert_close(out.view(5, 16), exact(q[0], k[0], v[0]).flatten(1))


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, FP8])
def test_autocast_leaves_16_bit_inputs_alone(cache_dtype):
    q, offsets = torch.zeros(1, 4, 2, 8, dtype=torch.bfloat16), int32([0, 4])
    v = q + 2**17
    scale = {"v_descale": torch.full((1, 2), 2.0**17)} if cache_dtype == FP8 else {}
    caches = torch.zeros(2, *q.shape, dtype=cache_dtype)
    with torch.autocast("cpu", torch.float16):
        outs = [
            fa3.flash_attn_func(q, q, v),
            fa3.flash_attn_varlen_func(q[0], q[0], v[0], offsets, offsets, 4, 4)[None],
            fa3.flash_attn_with_kvcache(q, *caches, q, v, None, *tables(4, 2), 0, **scale),
        ]
    torch.testing.assert_close(outs, [v] * 3, atol=0, rtol=0)


@pytest.mark.parametrize("wanting", ["q", "v", "k_descale"])
@pytest.mark.parametrize("call", [fa3.flash_attn_func, fa3.flash_attn_with_kvcache])
def test_fp8_inputs_may_require_a_gradient_until_one_is_taken(call, wanting):
    given = dict(zip("qkv", normal(*[(1, 4, 2, 16)] * 3, dtype=FP8), strict=True), k_descale=torch.ones(1, 2))
    wanted = exact(*(given[name][0].float() for name in "qkv"))
    given[wanting].requires_grad_()
    out = call(given["q"], given["k"], given["v"], k_descale=given["k_descale"])
    assert_close(out[0], wanted, 0.03)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("scale", [1.5, torch.tensor(1.5), torch.tensor([1.5, 1.5])], ids=["number", "0-d", "by head"])
def test_a_descale_broadcasts(scale):
    q, k, v = normal((1, 4, 4, 16), *[(1, 4, 2, 16)] * 2, dtype=FP8)
    options, offsets = dict.fromkeys(["q_descale", "k_descale", "v_descale"], scale), int32([0, 4])
    for out in (
        fa3.flash_attn_func(q, k, v, num_splits=None, **options)[0],
        fa3.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 4, 4, num_splits=None, **options),
        fa3.flash_attn_with_kvcache(q, k, v, num_splits=None, **options)[0],
    ):
        assert_close(out, exact(*(x[0].float() * 1.5 for x in (q, k, v))), 0.03)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_combine_joins_attention_over_parts_of_the_keys(dtype):
    q, k, v = normal((2, 5, 4, 8), *[(2, 9, 2, 8)] * 2)
    parts = [fa3.flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True) for keys in (slice(4), slice(4, 9))]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    given = None if dtype is None else torch.empty(q.shape, dtype=dtype)
    out, lse = fa3.flash_attn_combine(outs, lses.transpose(2, 3), given, dtype)
    assert given is None or out is given
    assert out.dtype == (dtype or torch.float32)
    assert lse.transpose(1, 2).is_contiguous()
    assert_close(lse.transpose(1, 2), fa3.flash_attn_func(q, k, v, return_attn_probs=True)[1])
    for row in range(2):
        assert_close(out[row], exact(q[row], k[row], v[row]), 0.01 if dtype else 1e-5)


def test_combine_reads_no_part_that_saw_no_key():
    outs, lses = torch.full((2, 1, 2, 1, 4), torch.nan), torch.full((2, 1, 2, 1), -torch.inf)
    outs[1, 0, 0], lses[1, 0, 0] = 3, 7
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=torch.float16)
    assert (out.dtype, out[0, :, 0, 0].tolist(), lse.flatten().tolist()) == (torch.float16, [3, 0], [7, -torch.inf])


X = torch.zeros(1, 4, 2, 8)
EVERYWHERE = [{"qv": X[..., :4]}, *({f"{name}_descale": torch.ones(1, 2)} for name in "qkv")]
CACHED = [{"out": X.half()}, {"page_table": torch.zeros(1, 1)}]


@pytest.mark.parametrize("option", EVERYWHERE, ids=lambda option: next(iter(option)))
def test_refusals_name_the_argument(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        fa3.flash_attn_func(X, X, X, **option)
    with pytest.raises(ValueError, match=f"^{next(iter(option))}"):
        fa3.flash_attn_varlen_func(X[0], X[0], X[0], int32([0, 4]), int32([0, 4]), 4, 4, **option)


@pytest.mark.parametrize("option", EVERYWHERE + CACHED, ids=lambda option: next(iter(option)))
def test_cached_refusals_name_the_argument(option):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(option))}"):
        fa3.flash_attn_with_kvcache(X, X, X, **option)
