"""FlashMLA's calls, in each format of its cache."""

import pytest
import torch

from tests.compat.flash_helpers import assert_close, compare_batched, int32, normal, spans
from tests.support.graphs import captured
from tests.support.oracle import results_of
from tilewise.compat import flash_mla

FP8, BF16 = torch.float8_e4m3fn, torch.bfloat16
PAGES, PAGE, HEADS, TOP = 5, 64, 16, 64


def cache_of(kind, device, spare_slots=0):
    """A cache whose last page holds NaN, the float32 tokens that it stands for, and the arguments that go with it."""
    tokens = torch.randn(PAGES, PAGE + spare_slots, 1, 576, device=device)
    tokens[-1] = torch.nan
    if kind == "bf16":
        cache, extras = tokens.to(BF16), {}
        tokens = cache.float()
    elif kind == "fp8":
        cache, extras = tokens.to(FP8), {"is_fp8_kvcache": True, "descale_k": torch.tensor([0.75], device=device)}
        tokens = cache.float() * 0.75
    else:
        values, rotary = tokens[..., :512].to(FP8), tokens[..., 512:].to(BF16)
        scales = 2.0 ** torch.randint(-2, 2, (*tokens.shape[:3], 4), device=device)
        cache, extras = torch.cat([x.view(torch.uint8) for x in (values, scales, rotary)], 3), {"is_fp8_kvcache": True}
        tokens = torch.cat([values.float() * scales.repeat_interleave(128, 3), rotary.float()], 3)
    return cache[:, :PAGE], tokens[:, :PAGE], extras


def some_slots(*shape, device):
    """With repeats and empty entries. The first query has no key."""
    slots = torch.randint(-40, (PAGES - 1) * PAGE, (*shape, TOP), dtype=torch.int32, device=device).clamp(min=-1)
    slots[0, 0] = -1
    return slots


def decode(q, cache, table=None, lengths=None, **options):
    return flash_mla.flash_mla_with_kvcache(q, cache, table, lengths, 512, *flash_mla.get_mla_metadata(), **options)


def check(out, lse, q, keys, sinks=None, **options):
    """One sequence: q is (queries, heads, dim), and lse (heads, queries)."""
    if len(keys) == 0:
        assert not out.any()
        assert lse.isposinf().all()
        return
    assert not lse.isneginf().any()
    tensors = q[None].float(), keys[None].float(), keys[None, ..., :512].float()
    compare_batched({"out": out[None]}, *tensors, dtype=BF16, sinks=sinks, **options)
    compare_batched({"lse": lse.masked_fill(lse.isposinf(), -torch.inf)[None]}, *tensors, dtype=BF16, **options)


def check_chosen(out, lse, q, keys_of, **options):
    assert (out.dtype, out.is_contiguous(), lse.dtype, lse.is_contiguous()) == (BF16, True, torch.float32, True)
    for row in range(q.shape[0]):
        for query in range(q.shape[1]):
            one = slice(query, query + 1)
            check(out[row, one], lse[row, :, one], q[row, one], keys_of(row, query), **options)


def at(tokens, slots):
    return tokens.flatten(0, 1)[slots[slots >= 0]]


@pytest.mark.parametrize(("kind", "causal"), [("bf16", False), ("bf16", True), ("fp8", True), ("656", True)])
def test_dense_decoding(kind, causal, device):
    cache, tokens, extras = cache_of(kind, device)
    (q,), table, lengths = normal((3, 2, HEADS, 576), device=device, dtype=BF16), [[2, 0], [3, 4], [4, 4]], [100, 1, 0]
    out, lse = decode(q, cache, int32(table, device), int32(lengths, device), causal=causal, **extras)
    assert (out.shape, out.is_contiguous(), lse.shape) == ((3, 2, HEADS, 512), True, (3, HEADS, 2))
    for row, length in enumerate(lengths):
        check(out[row], lse[row], q[row], tokens[table[row]].flatten(0, 1)[:length], causal=causal)


def test_fp8_queries_have_a_descale():
    cache, tokens, extras = cache_of("fp8", "cpu")
    (q,) = normal((1, 1, HEADS, 576), dtype=FP8)
    out, lse = decode(q, cache, int32([[1]]), int32([50]), descale_q=torch.tensor([0.5]), softmax_scale=0.1, **extras)
    check(out[0], lse[0], q[0].float() * 0.5, tokens[1, :50], scale=0.1)


@pytest.mark.parametrize(("kind", "spare_slots"), [("656", 0), ("656", 1), ("bf16", 0)])
def test_sparse_decoding(kind, spare_slots, device):
    cache, tokens, extras = cache_of(kind, device, spare_slots)
    (q,), slots = normal((2, 2, HEADS, 576), device=device, dtype=BF16), some_slots(2, 2, device=device)
    out, lse = decode(q, cache, indices=slots, **extras)
    check_chosen(out, lse, q, lambda row, query: at(tokens, slots[row, query]))


def test_lengths_a_second_cache_and_sinks(device):
    (cache, tokens, extras), (second, second_tokens, _) = cache_of("656", device), cache_of("656", device)
    (q,), sinks = normal((2, 2, HEADS, 576), device=device, dtype=BF16), torch.randn(HEADS, device=device) * 3
    slots, second_slots = some_slots(2, 2, device=device), some_slots(2, 2, device=device)
    lengths, second_lengths = [20, 0], [0, 9]
    slots[0, :, 20:] = (PAGES - 1) * PAGE
    out, lse = decode(
        q, cache, indices=slots, topk_length=int32(lengths, device), attn_sink=sinks, extra_k_cache=second.view(FP8),
        extra_indices_in_kvcache=second_slots, extra_topk_length=int32(second_lengths, device), **extras,
    )  # fmt: skip

    def keys_of(row, query):
        first = at(tokens, slots[row, query, : lengths[row]])
        return torch.cat([first, at(second_tokens, second_slots[row, query, : second_lengths[row]])])

    check_chosen(out, lse, q, keys_of, sinks=sinks)


def test_infinite_sinks_take_all_or_nothing():
    (q,), (cache, *_), slots = (
        normal((1, 2, 2, 576), dtype=BF16),
        cache_of("656", "cpu"),
        some_slots(1, 2, device="cpu"),
    )
    plain, plain_lse = decode(q, cache, indices=slots)
    out, lse = decode(q, cache, indices=slots, attn_sink=torch.tensor([-torch.inf, torch.inf]))
    assert torch.equal(out[:, :, 0], plain[:, :, 0])
    assert not out[:, :, 1].any()
    assert torch.equal(lse, plain_lse)


def test_sparse_prefill(device):
    q, kv = normal((5, HEADS, 576), (200, 1, 576), device=device, dtype=BF16)
    indices, lengths = some_slots(5, 1, device=device), int32([TOP, TOP, 7, 0, TOP], device)
    sinks = torch.randn(HEADS, device=device)
    out, largest, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.05, 512, sinks, lengths)
    assert all(x.is_contiguous() for x in (out, largest, lse))
    for query, length in enumerate(lengths.tolist()):
        chosen = indices[query, 0, :length]
        keys = kv[chosen[(chosen >= 0) & (chosen < 200)]]
        check(out[query, None], lse[query, :, None], q[query, None], keys, sinks, scale=0.05)
        scores = q[query].double() @ keys[:, 0].double().T * 0.05
        assert_close(largest[query], torch.nn.functional.pad(scores, (0, 1), value=-torch.inf).amax(1), 1e-4)


def test_sparse_prefill_gives_its_statistics_in_base_two_or_not_at_all():
    arguments = *normal((3, 2, 24), (200, 1, 24)), some_slots(3, 1, device="cpu"), 0.3, 16
    out, *statistics = flash_mla.flash_mla_sparse_fwd(*arguments)
    _, *in_base_two = flash_mla.flash_mla_sparse_fwd(*arguments, return_log2_lse=True)
    assert_close([x.exp2() for x in in_base_two], [x.exp() for x in statistics])
    assert_close(flash_mla.flash_mla_sparse_fwd(*arguments, return_log2_lse=False), (out, None, None))


@pytest.mark.gpu
def test_one_graph_serves_other_lengths_and_indices(device):
    (plain, *_), (quantised, *_) = cache_of("bf16", device), cache_of("656", device)
    (q,), table = normal((3, 2, HEADS, 576), device=device, dtype=BF16), int32([[2, 0], [3, 1], [1, 1]], device)
    lengths, slots = int32([100, 1, 0], device), some_slots(3, 2, device=device)

    def step():
        prefill = flash_mla.flash_mla_sparse_fwd(q[:, 0], plain.flatten(0, 1), slots[:, :1], 0.05)
        return decode(q, plain, table, lengths, causal=True), decode(q, quantised, indices=slots), prefill

    graph, results = captured(step)
    lengths.copy_(int32([3, 128, 64]))
    slots.copy_(some_slots(3, 2, device=device).flip(0))
    graph.replay()
    assert_close(results, step(), 0)


def test_no_call_reads_a_value_on_the_host():
    """A fake tensor has none."""
    (cache, *_), slots = cache_of("656", "cpu"), some_slots(2, 2, device="cpu")
    real = *normal((2, 2, 4, 576), (9, 1, 576), dtype=BF16), cache, slots, int32([[0], [1]]), int32([3, 4])
    with torch._subclasses.FakeTensorMode() as mode:
        q, kv, cache, slots, table, lengths = map(mode.from_tensor, real)
        assert decode(q, cache, table, lengths)[0].shape == (2, 2, 4, 512)
        assert decode(q, cache, indices=slots, topk_length=lengths, attn_sink=torch.zeros(4))[1].shape == (2, 4, 2)
        assert flash_mla.flash_mla_sparse_fwd(q[0], kv, slots[:, :1], 0.1, topk_length=lengths)[1].shape == (2, 4)


def test_varlen_prefill_and_its_packed_forms():
    q, k, v, d_out = normal((9, 2, 12), (9, 2, 12), (9, 2, 8), (9, 2, 8))
    q_offsets, k_offsets = int32([0, 2, 9]), int32([0, 5, 9])
    for call, key_spans in (
        (lambda *qkv: flash_mla.flash_attn_varlen_func(*qkv, q_offsets, k_offsets, 7, 5, 0.0, 0.4, True), k_offsets),
        (
            lambda q, *kv: flash_mla.flash_attn_varlen_kvpacked_func(
                q, torch.cat(kv, 2), q_offsets, k_offsets, 7, 5, 12, 0.0, 0.4, True
            ),
            k_offsets,
        ),
        (
            lambda *qkv: flash_mla.flash_attn_varlen_qkvpacked_func(
                torch.cat(qkv, 2), q_offsets, 7, 12, 0.0, 0.4, True
            ),
            q_offsets,
        ),
    ):
        found = results_of(call, q, k, v, d_out)
        assert found["lse"].stride(0) == 1
        for rows, keys in zip(spans(q_offsets), spans(key_spans), strict=True):
            part = {name: x[None, keys if name in ("dk", "dv") else rows] for name, x in found.items()}
            tensors = q[None, rows], k[None, keys], v[None, keys], d_out[None, rows]
            compare_batched(part | {"lse": part["lse"].mT}, *tensors, scale=0.4, causal=True)


def test_without_is_varlen_the_sequences_are_equally_long():
    q, k, v = normal((6, 2, 8), (8, 2, 8), (8, 2, 8))
    out, _ = flash_mla.flash_attn_varlen_func(q, k, v, int32([0, 1, 6]), int32([0, 0, 0]), 3, 4, is_varlen=False)
    compare_batched({"out": out.unflatten(0, (2, 3))}, *(x.unflatten(0, (2, -1)) for x in (q, k, v)))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"causal": True}, "^causal"),
        ({"is_fp8_kvcache": False}, "^is_fp8_kvcache"),
        ({"descale_k": torch.ones(1)}, "^descale_k"),
        ({"extra_topk_length": int32([1])}, "^extra_topk_length"),
        ({"indices": None}, "block_table and cache_seqlens"),
        ({"cache": torch.zeros(1, 4, 1, 584, dtype=torch.uint8)}, "^k_cache .* 656 bytes"),
        ({"cache": torch.zeros(1, 4, 1, 657, dtype=torch.uint8)[..., 1:]}, "^k_cache.*clone it"),
    ],
)
def test_refusals_name_the_argument(changes, named):
    call = {"cache": torch.zeros(1, 4, 1, 656, dtype=torch.uint8), "indices": int32([[[0]]])}
    with pytest.raises(ValueError, match=named):
        decode(torch.zeros(1, 1, 2, 576, dtype=BF16), **call | changes)
