"""What can be shown without a second process: errors, and the order and size of a ring's steps."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import tilewise
from tilewise._problem import Options
from tilewise.distributed import _ring, all_to_all_attention, gather_sequence, ring_attention, shard_sequence
from tilewise.distributed._ranks import Ranks
from tilewise.distributed._ring_plan import plan_sequence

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

    ranks, plan = SimpleNamespace(rank=rank, size=4, pass_on=pass_on), plan_sequence(8, 8, True, rank, 4)
    for (part,) in _ring._Ring(ranks, plan, Options(), packed=False).steps(x, x, x):
        scores = part.tensors.q.shape[2] * part.tensors.k.shape[2]
        events.append(scores // 2 if part.options.causal else scores)
    assert events == ["send", 32, "wait"] * 3 + [32]


def test_a_step_that_sees_nothing_launches_nothing(monkeypatch):
    events, x = [], shard(tokens=8).requires_grad_()

    def pass_on(tensors, tag=None):
        events.append("keys" if tag is None else "sums")
        return lambda: tensors

    def noted(function):
        return lambda *arguments, **named: events.append("call") or function(*arguments, **named)

    monkeypatch.setattr(_ring, "Ranks", lambda group: SimpleNamespace(rank=0, size=4, pass_on=pass_on))
    monkeypatch.setattr(_ring._ops, "attend", noted(_ring._ops.attend))
    monkeypatch.setattr(_ring, "gradients", noted(_ring.gradients))
    # Rank 0's last chunk sees into rank 1's, which comes last.
    out = ring_attention(x, x, x, window=(2, 0))
    assert " ".join(events) == "keys call call keys keys call"
    events.clear()
    out.sum().backward()
    assert " ".join(events) == "keys call call sums keys sums keys sums call sums"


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
@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"offsets": [0, 5]}, "offsets is a list"),
        ({"offsets": torch.tensor([0.0, 5.0])}, "offsets is torch.float32"),
        ({"offsets": torch.tensor([[0, 5]])}, "offsets has shape"),
        ({"offsets": torch.tensor([0, 5], device="meta")}, "offsets is a meta"),
        ({"offsets": torch.tensor([0, 3, 2, 5])}, "offsets falls from 3 to 2"),
        ({"offsets": torch.tensor([-1, 5])}, "offsets falls from 0 to -1"),
        ({"offsets": torch.tensor([0, 6])}, "offsets ends at 6"),
        ({"offsets": None}, "or come with the offsets"),
        ({"q": shard()}, r"with offsets it must be \(tokens"),
        ({"k": torch.zeros(4, 2, 8)}, "must be equal"),
        ({"window": (-1, 0)}, "window holds -1"),
        ({"backend": "hopper"}, "backend='hopper'"),
    ],
)
def test_bad_documents_are_refused_before_any_transfer(one_rank, monkeypatch, call, wrong, message):
    for transfer in ("pass_on", "exchange"):
        monkeypatch.delattr(Ranks, transfer)
    with pytest.raises((ValueError, TypeError), match=message):
        call(**dict.fromkeys("qkv", torch.zeros(5, 2, 8)) | {"offsets": torch.tensor([0, 5])} | wrong)


def test_a_ring_with_a_window_needs_the_balanced_order(one_rank):
    with pytest.raises(ValueError, match="two equal chunks"):
        ring_attention(*[shard(tokens=3)] * 3, window=(1, 1))


def test_each_document_may_have_slopes_of_its_own(one_rank):
    x, offsets, slopes = torch.randn(7, 2, 8), torch.tensor([0, 3, 7], dtype=torch.int32), torch.rand(2, 2)
    exact = tilewise.varlen_attention(x, x, x, offsets, alibi_slopes=slopes)
    assert torch.equal(all_to_all_attention(x, x, x, offsets=offsets, alibi_slopes=slopes), exact)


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


def test_new_offsets_compile_nothing_new(one_rank):
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def layer(x, offsets):
        return ring_attention(x, x, x, offsets=offsets) - all_to_all_attention(x, x, x, offsets=offsets)

    for middle in range(1, 4):
        assert layer(torch.randn(7, 2, 8), torch.tensor([0, middle, 7])).abs().max() < 1e-5
    assert len(graphs) == 1


def test_gathering_keeps_lazy_signs_and_any_dtype(one_rank):
    z = torch.randn(4, 3, dtype=torch.complex64)
    for x in (z.conj(), z.conj().imag, z.real.to(torch.float8_e4m3fn), z.real > 0):
        torch.testing.assert_close(gather_sequence(x, 0), x, rtol=0, atol=0)
        offsets = torch.tensor([0, 1, 4])
        round_trip = gather_sequence(shard_sequence(x, 0, offsets=offsets), 0, offsets=offsets)
        torch.testing.assert_close(round_trip, x, rtol=0, atol=0)


def test_the_helpers_refuse_what_they_cannot_do(one_rank):
    with pytest.raises(ValueError, match="multiple of 2"):
        shard_sequence(torch.zeros(5), 0)
    with pytest.raises(ValueError, match="detach"):
        gather_sequence(torch.zeros(4, requires_grad=True), 0)
    for helper in (shard_sequence, gather_sequence):
        with pytest.raises(ValueError, match="offsets ends at 5"):
            helper(torch.zeros(4), 0, offsets=torch.tensor([0, 5]))
    for length in (2, 5):
        with pytest.raises(ValueError, match=f"length is {length}"):
            gather_sequence(torch.zeros(4), 0, offsets=torch.tensor([0, 3]), length=length)
    with pytest.raises(ValueError, match="length is given without offsets"):
        gather_sequence(torch.zeros(4), 0, length=4)
