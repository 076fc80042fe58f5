"""Autograd's corners, autocast and checkpointing."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.caches import filled_cache
from tests.support.memory import assert_same_bits
from tests.support.oracle import check_dense, results_of


def test_double_backward_raises(backend):
    q, k, v = backend.qkv(20)
    (dq,) = torch.autograd.grad(backend.attention(q.requires_grad_(), k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dq.sum().backward()


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_gradient_of_one_input_only(backend, name):
    inputs, d_out = dict(zip("qkv", backend.qkv(20), strict=True)), backend.normal(1, 2, 20, 64)
    wanted = results_of(backend.attention, *inputs.values(), d_out, deterministic=True)[f"d{name}"]
    inputs[name].requires_grad_()
    backend.attention(**inputs, deterministic=True).backward(d_out)
    assert_same_bits(inputs[name].grad, wanted)


def test_a_second_pass_over_a_retained_graph_gives_the_same(backend):
    qkv = [x.requires_grad_() for x in backend.qkv(20)]
    out = backend.attention(*qkv, deterministic=True)
    d_out = torch.randn_like(out)
    first, second = (torch.cat(torch.autograd.grad(out, qkv, d_out, retain_graph=True)) for _ in range(2))
    assert_same_bits(second, first)


def test_changing_an_input_before_the_backward_pass_raises(backend):
    q, k, v = backend.qkv(20)
    out = backend.attention(q.requires_grad_(), k, v)
    k += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_inference_mode(backend):
    qkv = backend.qkv(20)
    with torch.inference_mode():
        found = backend.attention(*(x.clone() for x in qkv))
    assert_same_bits(found, backend.attention(*qkv))


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (150, 20)}], ids=str)
def test_deterministic_gradients_are_right(backend, options):
    qkv = backend.qkv(*backend.size((140, 200), (900, 1100)), heads=backend.size(2, 8), kv_heads=backend.size(1, 2))
    check_dense(backend, *qkv, deterministic=True, **options)


def test_torchs_switch_makes_gradients_deterministic(backend):
    q, k, v = backend.qkv(backend.size(40, 2000), heads=backend.size(2, 8), kv_heads=1)
    wanted = results_of(backend.attention, q, k, v, q, deterministic=True)
    # This also fills every new tensor with NaN, so a result that rests on fresh memory shows.
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert_same_bits(results_of(backend.attention, q, k, v, q), wanted)
    finally:
        torch.use_deterministic_algorithms(False)


def test_bias_and_sink_gradients_are_deterministic(backend):
    q, k, v = backend.qkv(backend.size(40, 700), batch=backend.size(2, 8))
    options = {"bias": backend.normal(1, 2, 1, k.shape[2]), "sinks": backend.normal(2, dtype=torch.float32)}
    first = check_dense(backend, q, k, v, d_out=q, deterministic=True, **options)
    for _ in range(backend.size(1, 10)):
        assert_same_bits(
            results_of(backend.attention, q, k, v, q, deterministic=True, return_lse=True, **options), first
        )


@pytest.mark.parametrize("packed", [False, True])
def test_autocast(backend, packed):
    q, k, v = (backend.packed_qkv if packed else backend.qkv)(20, dtype=torch.float32)
    call, options = (
        (backend.varlen_attention, {"q_offsets": backend.offsets([8, 12])}) if packed else (backend.attention, {})
    )
    wanted = results_of(call, *(x.to(backend.half) for x in (q, k, v)), q, **options)
    with torch.autocast(backend.device.type, backend.half):
        found = results_of(call, q, k, v.to(backend.half), q, **options)
    assert_same_bits(found, wanted | {name: wanted[name].float() for name in ("dq", "dk")})


def test_under_autocast_new_tokens_follow_the_cache(backend):
    q, k, v = backend.qkv(1, dtype=torch.float32)
    caches = [filled_cache(backend, [5], 16) for _ in range(2)]
    wanted = backend.cached_attention(q.to(backend.half), *caches, 5, k=k.to(backend.half), v=v.to(backend.half))
    with torch.autocast(backend.device.type, torch.bfloat16):
        assert_same_bits(backend.cached_attention(q, *caches, 5, k=k, v=v), wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    def layer(q, k, v):
        return backend.attention(q * 2, k, v, causal=True, deterministic=True)

    qkv = [x.requires_grad_() for x in backend.qkv(40)]
    wanted = results_of(layer, *qkv, qkv[0].detach())
    out = checkpoint(layer, *qkv, use_reentrant=reentrant)
    out.backward(qkv[0].detach())
    assert_same_bits(dict(zip(wanted, (out, *(x.grad for x in qkv)), strict=True)), wanted)
