"""Jagged nested tensors, in our SDPA and behind torch's."""

import pytest
import torch
from torch.nested import nested_tensor_from_jagged
from torch.nn import functional

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.oracle import compare, results_of

OURS = tilewise.scaled_dot_product_attention
CALLS = {
    "ours": OURS,
    "replaced": tilewise.replace_sdpa()(lambda *call, **named: functional.scaled_dot_product_attention(*call, **named)),
}


def offsets(*lengths):
    return AUTOMATIC.offsets(lengths).long()


def jagged(tokens, at):
    return nested_tensor_from_jagged(tokens, at).transpose(1, 2)


def check(call, q_offsets, k_offsets, kv_heads, is_causal):
    def on_tokens(q, k, v):
        query = jagged(q, q_offsets)
        out = call(query, jagged(k, k_offsets), jagged(v, k_offsets), is_causal=is_causal, scale=0.3, enable_gqa=True)
        assert out.shape == query.shape
        return out.transpose(1, 2).values()

    q, k, v = AUTOMATIC.packed_qkv(int(q_offsets[-1]), int(k_offsets[-1]), heads=4, kv_heads=kv_heads)
    d_out = torch.randn_like(q)
    found = results_of(on_tokens, q, k, v, d_out)

    def sequence(name, x, i):
        at = k_offsets if name in ("k", "v", "dk", "dv") else q_offsets
        return x[at[i] : at[i + 1]].transpose(0, 1)[None]

    for i in range(len(q_offsets) - 1):
        inputs = {name: sequence(name, x, i) for name, x in {"q": q, "k": k, "v": v, "d_out": d_out}.items()}
        compare({name: sequence(name, x, i) for name, x in found.items()}, **inputs, causal=is_causal, scale=0.3)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_each_sequence_attends_to_its_own_keys(runs, call):
    shared = offsets(3, 1, 6)
    check(call, shared, shared, kv_heads=2, is_causal=True)
    check(call, shared, offsets(5, 2, 4), kv_heads=4, is_causal=False)
    assert len(runs) == 2


@pytest.mark.gpu
def test_compiled():
    shared = offsets(3, 6)
    check(torch.compile(OURS, fullgraph=True), shared, shared, kv_heads=2, is_causal=True)


def test_without_heads_and_ragged_in_a_leading_dimension():
    at, tokens = offsets(2, 3), AUTOMATIC.normal(5, 4, 64)
    out = OURS(*[nested_tensor_from_jagged(tokens[:, 0], at)] * 3)
    for found, x in zip(out.unbind(), tokens[:, 0].split([2, 3]), strict=True):
        compare({"out": found[None, None]}, *[x[None, None]] * 3)
    out = OURS(*[nested_tensor_from_jagged(tokens, at)] * 3)
    compare({"out": out.values()[None]}, *[tokens[None]] * 3)


def test_refusals():
    tokens = AUTOMATIC.normal(5, 2, 64)
    x, other = jagged(tokens, offsets(2, 3)), jagged(tokens, offsets(4, 1))
    for call, named, message in [
        ((x, other, other), {"is_causal": True}, "is_causal has no one diagonal"),
        ((x, x, other), {}, "key and value have different offsets"),
        ((x, x, x, tokens), {}, "attn_mask is given"),
        ((x, tokens, x), {}, "but key is not"),
        ((tokens, x, x), {}, "key is a nested tensor"),
        ((x, *[jagged(tokens, offsets(5))] * 2), {}, "key's offsets"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            OURS(*call, **named)


def test_gaps_are_refused_with_advice_that_works():
    padded, lengths = AUTOMATIC.normal(2, 4, 2, 64), torch.tensor([2, 3], device=AUTOMATIC.device)
    x = torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged)
    with pytest.raises(ValueError, match=r"query is a nested tensor with gaps.*contiguous\(\)"):
        OURS(*[x.transpose(1, 2)] * 3)
    out = OURS(*[x.contiguous().transpose(1, 2)] * 3)
    compare({"out": out.unbind()[1][None]}, *[padded[1:, :3].transpose(1, 2)] * 3)
