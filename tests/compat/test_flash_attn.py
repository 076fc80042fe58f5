"""flash-attn 2's attention calls. Tests of how arguments are passed on stay on the CPU, and compile no kernel."""

import inspect

import numpy as np
import pytest
import torch

from tests.compat.flash_helpers import assert_close, compare_batched, exact, int32, normal, spans, tables, turned
from tests.support.oracle import results_of
from tilewise._reference import reference_attention
from tilewise.compat import flash_attn as fa

TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
OFFSETS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
# As in flash-attn 2.8.3.
SIGNATURES = {
    "func": f"q k v {TAIL}",
    "kvpacked_func": f"q kv {TAIL}",
    "qkvpacked_func": f"qkv {TAIL}",
    "varlen_func": f"q k v {OFFSETS} {TAIL} block_table=None",
    "varlen_kvpacked_func": f"q kv {OFFSETS} {TAIL}",
    "varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) "
    "softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    parameters = inspect.signature(getattr(fa, f"flash_attn_{name}")).parameters.values()
    assert [str(p.replace(annotation=p.empty)).replace(" ", "") for p in parameters] == SIGNATURES[name].split()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (70, 300), (300, 70)])
def test_dense_with_grouped_heads(device, queries, keys, causal):
    shapes = (2, queries, 4, 64), (2, keys, 2, 64), (2, keys, 2, 64), (2, queries, 4, 64)
    tensors = normal(*shapes, device=device, dtype=torch.bfloat16)
    found = results_of(fa.flash_attn_func, *tensors, causal=causal)
    compare_batched(found, *tensors, causal=causal)
    assert found["out"].is_contiguous()


@pytest.mark.parametrize(("queries", "keys", "rows"), [(2, 5, [2.5, 3]), (5, 2, [0, 0, 0, 1, 1.5])])
def test_the_diagonal_ends_bottom_right_and_a_keyless_row_has_an_infinite_lse(device, queries, keys, rows):
    q, k = normal((1, queries, 1, 64), (1, keys, 1, 64), device=device, dtype=torch.bfloat16)
    v = torch.arange(1, keys + 1).to(k)[:, None, None].repeat(1, 1, 1, 64)
    out, lse, mask = fa.flash_attn_func(q.zero_().requires_grad_(), k, v, causal=True, return_attn_probs=True)
    assert out[0, :, 0, 0].tolist() == rows
    seen = torch.arange(keys - queries + 1.0, keys + 1, device=device)
    assert_close(lse, seen.log().masked_fill(seen < 1, torch.inf)[None, None])
    assert (lse.dtype, mask.numel()) == (torch.float32, 0)


@pytest.mark.parametrize("layout", ["transposed", "summed"])
def test_strided_upstream_gradient_into_packed_qkv(device, layout):
    qkv, d_out = normal((2, 150, 3, 4, 64), (2, 4, 150, 64), device=device, dtype=torch.bfloat16)
    d_out = d_out.transpose(1, 2) if layout == "transposed" else d_out.new_ones(()).expand(2, 150, 4, 64)
    out = fa.flash_attn_qkvpacked_func(qkv.requires_grad_(), causal=True)
    found = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, qkv, d_out)[0].unbind(2), strict=True))
    compare_batched(found, *qkv.detach().unbind(2), d_out, causal=True)


def test_a_loss_on_the_lse_has_a_gradient():
    q, k, v = (x.requires_grad_() for x in normal(*[(1, 33, 2, 8)] * 3))
    lse = fa.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)[1]
    wanted = reference_attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=True)[1]
    assert_close(torch.autograd.grad(lse.sum(), (q, k)), torch.autograd.grad(wanted.sum(), (q, k)))


def every_entry_point(qkv):
    """Each call on one (2, 9, 3, heads, dim) batch, waiting for its options."""
    q, k, v = qkv.unbind(2)
    flat, offsets = qkv.flatten(0, 1), int32([0, 9, 18])
    return [
        (fa.flash_attn_func, q, k, v),
        (fa.flash_attn_kvpacked_func, q, qkv[:, :, 1:]),
        (fa.flash_attn_qkvpacked_func, qkv),
        (fa.flash_attn_varlen_func, *flat.unbind(1), offsets, offsets, 9, 9),
        (fa.flash_attn_varlen_kvpacked_func, flat[:, 0], flat[:, 1:], offsets, offsets, 9, 9),
        (fa.flash_attn_varlen_qkvpacked_func, flat, offsets, 9),
        (fa.flash_attn_with_kvcache, q, k, v),
    ]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"softmax_scale": 0.7, "softcap": 1.5}, {"scale": 0.7, "softcap": 1.5}),
        ({"window_size": (2, -1)}, {"window": (2, None)}),
        ({"window_size": [-1, 0], "softcap": -1.0}, {"causal": True}),
        ({"window_size": (np.int64(2), np.int32(-1))}, {"window": (2, None)}),
        ({"window_size": np.array([-1, 1])}, {"window": (None, 1)}),
        ({"window_size": torch.tensor([2, -1])}, {"window": (2, None)}),
        ({"window_size": (torch.tensor(3), torch.tensor(1))}, {"window": (3, 1)}),
        ({"softmax_scale": torch.tensor(0.5), "softcap": np.float32(1.5)}, {"scale": 0.5, "softcap": 1.5}),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, {"alibi_slopes": torch.ones(2)}),
        ({"window_size": (3, 2), "causal": True}, {"window": (3, 0)}),
        ({"alibi_slopes": torch.tensor([[0.5, 0.1], [1, 0]])}, {"alibi_slopes": torch.tensor([[0.5, 0.1], [1, 0]])}),
    ],
)
def test_every_entry_point_passes_its_options_on(theirs, ours):
    qkv = torch.randn(2, 9, 3, 2, 8)
    wanted = reference_attention(*qkv.transpose(1, 3).unbind(2), **ours)[0].transpose(1, 2)
    for call, *arguments in every_entry_point(qkv):
        assert_close(call(*arguments, **theirs).reshape(wanted.shape), wanted)


def test_every_entry_point_but_the_cached_one_drops_and_returns_the_lse():
    for call, *arguments in every_entry_point(torch.randn(2, 9, 3, 2, 8))[:-1]:
        out, lse, _ = call(*arguments, 1.0, return_attn_probs=True)
        assert not out.any()
        assert lse.shape == ((2, 18) if out.ndim == 3 else (2, 2, 9))


@pytest.mark.parametrize(("dtype", "value"), [(torch.bfloat16, 99840), (torch.float32, 3)])
def test_autocast_leaves_16_bit_inputs_alone_and_casts_wider_ones(dtype, value):
    qkv = torch.zeros(2, 9, 3, 2, 8, dtype=dtype)
    qkv[:, :, 2] = value
    for call, *arguments in every_entry_point(qkv)[:-1]:
        with torch.autocast("cpu", torch.float16):
            out = call(*arguments)
        assert out.dtype == (torch.float16 if dtype == torch.float32 else dtype)
        assert (out == value).all()


def test_autocast_is_left_out_on_the_device_and_when_compiled(device):
    q = torch.zeros(2, 150, 4, 64, device=device, dtype=torch.bfloat16)

    def run(q, v):
        with torch.autocast(device.type, torch.float16):
            return fa.flash_attn_func(q, q, v)

    for call in (run, torch.compile(run, fullgraph=True, backend="aot_eager")):
        torch.testing.assert_close(call(q, q + 1e5), q + 99840, atol=0, rtol=0)


def test_varlen_with_empty_sequences_and_trailing_tokens(device):
    q, k, v, d_out = normal((50, 4, 64), (170, 1, 64), (170, 1, 64), (50, 4, 64), device=device, dtype=torch.bfloat16)
    q_offsets, k_offsets = int32([0, 0, 30, 48, 48], device), int32([0, 50, 90, 110, 160], device)
    found = results_of(
        lambda *qkv: fa.flash_attn_varlen_func(*qkv, q_offsets, k_offsets, 30, 50, causal=True), q, k, v, d_out
    )
    for rows, keys in zip(spans(q_offsets)[1:3], spans(k_offsets)[1:3], strict=True):
        part = {name: x[None, rows if name in ("out", "dq") else keys] for name, x in found.items()}
        compare_batched(part, q[None, rows], k[None, keys], v[None, keys], d_out[None, rows], causal=True)
    assert not any(found[name][48:].any() for name in ("out", "dq"))
    assert not any(found[name][:50].any() or found[name][110:].any() for name in ("dk", "dv"))


def test_varlen_reads_pages_through_a_block_table():
    q, k, v = normal((7, 4, 8), (6, 4, 2, 8), (6, 4, 2, 8))
    table, q_offsets = int32([[4, 0, 2], [5, 1, 3]]), int32([0, 2, 7])
    out = fa.flash_attn_varlen_func(q, k, v, q_offsets, int32([0, 10, 16]), 5, 10, causal=True, block_table=table)
    for rows, pages, length in zip(spans(q_offsets), table, (10, 6), strict=True):
        assert_close(out[rows], exact(q[rows], *(x[pages].flatten(0, 1)[:length] for x in (k, v)), causal=True))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_paged_call_runs_on_inputs_that_require_a_gradient_and_refuses_the_backward(compiled):
    q, k, v = normal((3, 2, 8), (2, 4, 2, 8), (2, 4, 2, 8))
    q_offsets, k_offsets, table = int32([0, 3]), int32([0, 4]), int32([[1]])

    def run(q):
        return fa.flash_attn_varlen_func(q, k, v, q_offsets, k_offsets, 3, 4, block_table=table).mul_(2)

    out = (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(q.requires_grad_())
    assert_close(out, 2 * exact(q, k[1], v[1]))
    with pytest.raises(RuntimeError, match="block_table has no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize("wanting", range(7))
def test_a_cached_call_runs_whichever_input_requires_a_gradient(wanting):
    tensors = [*normal((1, 2, 2, 8), *[(1, 6, 2, 8)] * 2, *[(1, 2, 2, 8)] * 2), *tables(6, 4)]
    wanted = fa.flash_attn_with_kvcache(*(x.clone() for x in tensors), 3, causal=True, return_softmax_lse=True)
    tensors[wanting].requires_grad_()
    found = fa.flash_attn_with_kvcache(*tensors, 3, causal=True, return_softmax_lse=True)
    assert_close(found, wanted)
    assert tensors[1].grad_fn is tensors[2].grad_fn is None
    for result in found:
        with pytest.raises(RuntimeError, match="no backward pass"):
            result.sum().backward(retain_graph=True)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("length", "splits"), [(np.int64(3), np.int32(2)), (np.uint8(3), torch.tensor(-1))])
def test_a_cached_call_takes_integers_of_any_kind(length, splits, causal):
    tensors = [*normal((1, 2, 2, 8), *[(1, 6, 2, 8)] * 2, *[(1, 2, 2, 8)] * 2), *tables(6, 4)]
    wanted = fa.flash_attn_with_kvcache(*(x.clone() for x in tensors), 3, causal=causal)
    assert_close(fa.flash_attn_with_kvcache(*tensors, length, causal=causal, num_splits=splits), wanted)


@pytest.mark.parametrize("num_splits", [0, 2, 3, 64])
def test_decoding_appends_to_the_chosen_rows_and_reads_no_unused_slot(device, num_splits):
    shapes = (2, 1, 4, 64), *[(3, 300, 2, 64)] * 2, *[(2, 1, 2, 64)] * 2
    q, k_cache, v_cache, k, v = normal(*shapes, device=device, dtype=torch.bfloat16)
    rows, starts, lengths = [2, 0], [0, 5], [256, 40]
    for row, start, length in zip(rows, starts, lengths, strict=True):
        for cache in (k_cache, v_cache):
            cache[row, :start] = cache[row, length:] = torch.nan
    wanted_k, wanted_v = k_cache.clone(), v_cache.clone()
    wanted_k[rows, lengths], wanted_v[rows, lengths] = k[:, 0], v[:, 0]
    out, lse = fa.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, None, None, *(int32(x, device) for x in (lengths, rows, starts)),
        num_splits=num_splits, return_softmax_lse=True,
    )  # fmt: skip
    torch.testing.assert_close((k_cache, v_cache), (wanted_k, wanted_v), atol=0, rtol=0, equal_nan=True)
    for index, (row, start, length) in enumerate(zip(rows, starts, lengths, strict=True)):
        used = (x[None, row, start : length + 1] for x in (wanted_k, wanted_v))
        compare_batched({"out": out[None, index], "lse": lse[None, index]}, q[None, index], *used)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(
    ("queries", "options", "advance"),
    [
        (3, {"causal": True}, True),
        (3, {"window_size": (15, -1)}, True),
        (3, {"window_size": (-1, 2)}, True),
        (2, {"causal": True}, True),
        (3, {}, False),
        (3, {"window_size": (16, -1)}, False),
    ],
)
def test_rotary_positions(queries, options, advance, interleaved):
    q, k_cache, v_cache, k, v = normal((2, queries, 2, 12), *[(2, 16, 1, 12)] * 2, *[(2, 3, 1, 12)] * 2)
    rotary, lengths = tables(16, 4), [4, 9]
    out = fa.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, *rotary, int32(lengths), rotary_interleaved=interleaved, **options
    )
    for row, length in enumerate(lengths):
        end = length + 3
        assert_close(k_cache[row, length:end], turned(k[row], *rotary, range(length, end), interleaved))
        query = turned(q[row], *rotary, [length + step * advance for step in range(queries)], interleaved)
        assert_close(out[row], exact(query, k_cache[row, :end], v_cache[row, :end], causal="causal" in options))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cache_seqlens": 16}, ValueError, "cache_seqlens is 16"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
        ({"cache_seqlens": torch.tensor([1])}, TypeError, "cache_seqlens is torch.int64"),
        ({"cache_batch_idx": int32([0, 0])}, ValueError, "cache_batch_idx has shape"),
        ({"cache_leftpad": [0]}, TypeError, "cache_leftpad is a list"),
        ({"rotary_cos": torch.ones(16, 4)}, ValueError, "rotary_sin is missing"),
        ({"rotary_cos": torch.ones(8, 4), "rotary_sin": torch.ones(8, 4)}, ValueError, "rotary_cos covers 8"),
        ({"softmax_scale": torch.nan}, ValueError, "softmax_scale is nan"),
        ({"window_size": 4}, TypeError, "window_size is .*pair"),
        ({"num_splits": 1.5}, TypeError, "num_splits is "),
        ({"alibi_slopes": torch.ones(3)}, ValueError, "alibi_slopes has shape"),
    ],
)
def test_a_bad_cached_call_names_its_argument_and_writes_nothing(change, error, message):
    new, cache = torch.ones(1, 4, 2, 8), torch.zeros(2, 1, 16, 2, 8)
    with pytest.raises(error, match=message):
        fa.flash_attn_with_kvcache(new, *cache, new, new, **{"cache_seqlens": 3} | change)
    assert not cache.any()


def test_bad_packed_calls_name_their_argument():
    x, offsets = torch.zeros(4, 3, 2, 8), int32([0, 4])
    with pytest.raises(TypeError, match=r"cu_seqlens is torch\.int64"):
        fa.flash_attn_varlen_qkvpacked_func(x, offsets.long(), 4)
    with pytest.raises(ValueError, match="kv has shape"):
        fa.flash_attn_varlen_kvpacked_func(x[:, 0], x, offsets, offsets, 4, 4)
    with pytest.raises(ValueError, match="dropout_p"):
        fa.flash_attn_varlen_func(x[:, 0], x, x, offsets, offsets, 4, 4, 0.1, block_table=int32([[0, 1]]))


def test_every_entry_point_compiles_whole():
    calls = every_entry_point(torch.randn(2, 9, 3, 2, 8))

    def run():
        return [call(*arguments, causal=True, window_size=(3, -1)) for call, *arguments in calls]

    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(), run())
