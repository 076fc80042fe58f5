"""FlopCounterMode gives tilewise the count that it gives torch's fused attention."""

import pytest
import torch
from torch.utils import flop_counter
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import tilewise
from tests.support.backends import AUTOMATIC
from tilewise.compat.flash_attn import flash_attn_func

DENSE_CALLS = {
    "attention": lambda *qkv: tilewise.attention(*qkv, causal=True),
    "flex": lambda *qkv: tilewise.flex_attention(*qkv, lambda score, *at: score * 2, enable_gqa=True),
    "flash-attn": lambda *qkv: flash_attn_func(*(x.transpose(1, 2) for x in qkv)),
    "replace_sdpa": tilewise.replace_sdpa()(
        lambda *qkv: torch.nn.functional.scaled_dot_product_attention(*qkv, enable_gqa=True)
    ),
}


@pytest.fixture(autouse=True)
def _before_any_counted_call(monkeypatch):
    others = {op: formula for op, formula in flop_counter.flop_registry.items() if "tilewise" not in str(op)}
    monkeypatch.setattr(flop_counter, "flop_registry", others)


def counted(call):
    with FlopCounterMode(display=False) as counter:
        result = call()
    return counter.get_total_flops(), result


def forward_count(queries, keys, batch=1):
    return sdpa_flop_count((batch, 4, queries, 16), (batch, 4, keys, 16), (batch, 4, keys, 16))


@pytest.mark.parametrize("call", DENSE_CALLS.values(), ids=DENSE_CALLS)
def test_dense(call):
    qkv = [x.requires_grad_() for x in AUTOMATIC.qkv(5, 7, batch=3, heads=4, kv_heads=2, dim=16, v_dim=32)]
    shapes = (3, 4, 5, 16), (3, 4, 7, 16), (3, 4, 7, 32)
    forward, out = counted(lambda: call(*qkv))
    assert forward == sdpa_flop_count(*shapes)
    assert counted(out.sum().backward)[0] == sdpa_backward_flop_count((3, 4, 5, 32), *shapes)
    with torch.inference_mode():
        assert counted(lambda: call(*qkv))[0] == forward


def test_packed_sequences_count_their_own_lengths():
    qkv = [x.requires_grad_() for x in AUTOMATIC.packed_qkv(8, 10, heads=4, dim=16)]
    offsets = AUTOMATIC.offsets([2, 6]), AUTOMATIC.offsets([7, 3])
    forward, out = counted(lambda: tilewise.varlen_attention(*qkv, *offsets))
    assert forward == forward_count(2, 7) + forward_count(6, 3)
    assert counted(out.sum().backward)[0] == forward * 5 // 2
    on_meta = [x.to("meta") for x in (*qkv, *offsets)]
    assert counted(lambda: tilewise.varlen_attention(*on_meta))[0] == forward_count(4, 5, batch=2)


def test_a_cache_counts_the_slots_in_use():
    q, k, v = AUTOMATIC.qkv(1, batch=2, heads=4, dim=16)
    caches, lengths = AUTOMATIC.qkv(16, batch=2, heads=4, dim=16)[1:], AUTOMATIC.indices([3, 9])
    count, _ = counted(lambda: tilewise.cached_attention(q, *caches, lengths, k=k, v=v))
    assert count == forward_count(1, 4) + forward_count(1, 10)
