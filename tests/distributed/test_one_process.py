"""What can be shown without a second process: errors, and the order and size of a ring's steps."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from tilewise._problem import Options
from tilewise.distributed import _ring, all_to_all_attention, gather_sequence, ring_attention, shard_sequence

both_calls = pytest.mark.parametrize("call", [ring_attention, all_to_all_attention])


@pytest.fixture
def one_rank(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", (tmp_path / "rendezvous").as_uri(), world_size=1, rank=0)
    yield
    dist.destroy_process_group()


def shard(tokens=4, heads=2, dtype=torch.float32):
    return torch.randn(1, heads, tokens, 8).to(dtype)


@pytest.mark.parametrize("rank", range(4))
def test_causal_steps_cost_the_same_and_run_during_a_transfer(rank):
    events, x = [], shard(tokens=8)

    def pass_on(tensors):
        events.append("send")
        return lambda: events.append("wait") or tensors

    for step in _ring._steps(x, x, x, Options(causal=True), SimpleNamespace(rank=rank, size=4, pass_on=pass_on)):
        scores = step.tensors.q.shape[2] * step.tensors.k.shape[2]
        events.append(scores // 2 if step.options.causal else scores)
    assert events == ["send", 32, "wait"] * 3 + [32]


@both_calls
def test_a_process_group_is_needed(call):
    with pytest.raises(RuntimeError, match="init_process_group"):
        call(shard(), shard(), shard())


@both_calls
@pytest.mark.parametrize(
    ("q", "k", "message"),
    [
        ({"tokens": 3}, {"tokens": 3}, "two equal chunks"),
        ({"tokens": 2}, {}, "must be equal"),
        ({"tokens": 0}, {"tokens": 0}, "empty"),
        ({"heads": 3}, {}, "does not divide"),
        ({"dtype": torch.float8_e4m3fn}, {"dtype": torch.float8_e4m3fn}, "float8"),
    ],
)
def test_bad_shards_are_refused(one_rank, call, q, k, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(shard(**q), shard(**k), shard(**k), causal=True)


@both_calls
def test_autocast(one_rank, call):
    q = shard().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        out = call(q, q, q, causal=True)
    out.sum().backward()
    assert (out.dtype, q.grad.dtype) == (torch.bfloat16, torch.float32)


@both_calls
def test_the_results_of_functional_collectives_as_inputs(one_rank, call):
    def run(wrap):
        out = call(q, wrap(k), wrap(v), causal=True)
        return out, *torch.autograd.grad(out, q, wrap(d_out))

    q, k, v, d_out = shard().requires_grad_(), shard(), shard(), shard()
    torch.testing.assert_close(run(AsyncCollectiveTensor), run(torch.clone), rtol=0, atol=0)


def test_gathering_keeps_lazy_signs_and_any_dtype(one_rank):
    z = torch.randn(4, 3, dtype=torch.complex64)
    for x in (z.conj(), z.conj().imag, z.real.to(torch.float8_e4m3fn), z.real > 0):
        torch.testing.assert_close(gather_sequence(x, 0), x, rtol=0, atol=0)


def test_the_helpers_refuse_what_they_cannot_do(one_rank):
    with pytest.raises(ValueError, match="multiple of 2"):
        shard_sequence(torch.zeros(5), 0)
    with pytest.raises(ValueError, match="detach"):
        gather_sequence(torch.zeros(4, requires_grad=True), 0)
