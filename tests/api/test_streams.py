"""Calls never wait for the GPU, run on any stream, and can be captured in a CUDA graph."""

import functools

import pytest
import torch

from tests.support.caches import filled_cache, rotary_tables
from tests.support.graphs import captured
from tests.support.memory import assert_same_bits
from tests.support.oracle import results_of
from tilewise import _dispatch
from tilewise._kernels.shared import counters

pytestmark = pytest.mark.gpu
CALLS = pytest.mark.parametrize("call", ["dense", "packed", "decode", "chunk", "fp8"])


def _step(backend, call):
    """A function that runs one kind of call and returns its results, and the queries that it reads."""
    if call == "fp8":
        backend.require("fp8")
        q, k, v = backend.qkv(1500, heads=16, dim=128)
        return functools.partial(results_of, backend.attention, q, k, v, precision="fp8"), q
    if call == "dense":
        q, k, v = backend.qkv(1500, heads=16)
        return functools.partial(results_of, backend.attention, q, k, v, q, causal=True, deterministic=True), q
    if call == "packed":
        q, k, v = backend.packed_qkv(1500, heads=16)
        options = {"q_offsets": backend.offsets([1000, 0, 3, 497]), "causal": True, "deterministic": True}
        return functools.partial(results_of, backend.varlen_attention, q, k, v, q, **options), q
    q, k, v = backend.qkv(1 if call == "decode" else 200, batch=2)
    caches = [filled_cache(backend, [3000, 3000], 4096) for _ in range(2)]
    lengths = backend.indices([3000, 7]) if call == "decode" else 3000
    rotary = rotary_tables(4096, 32, backend.device)
    return lambda: {"out": backend.cached_attention(q, *caches, lengths, k=k, v=v, rotary=rotary)}, q


@CALLS
def test_no_call_waits_for_the_gpu(backend, call):
    step, _ = _step(backend, call)
    wanted = step()
    _dispatch.forget_plans()
    torch.cuda.set_sync_debug_mode("error")
    try:
        while_planning, planned = step(), step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same_bits(while_planning, wanted)
    assert_same_bits(planned, wanted)


@CALLS
def test_a_graph_replays_on_new_values(backend, call):
    step, q = _step(backend, call)
    graph, results = captured(step)
    for _ in range(3):
        q.normal_()
        graph.replay()
        assert_same_bits(results, step())


@CALLS
def test_two_streams_at_once(backend, call):
    steps = [_step(backend, call)[0] for _ in range(2)]
    wanted, streams, found = [step() for step in steps], [torch.cuda.Stream() for _ in steps], []
    _hold_back(streams)
    for _ in range(10):
        for step, stream in zip(steps, streams, strict=True):
            with torch.cuda.stream(stream):
                found.append(step())
    torch.cuda.synchronize()
    for index, results in enumerate(found):
        assert_same_bits(results, wanted[index % 2])


@pytest.mark.parametrize("call", ["dense", "decode"])
def test_two_graphs_replay_at_once(backend, call):
    steps = [_step(backend, call)[0] for _ in range(2)]
    wanted, graphs = [step() for step in steps], [captured(step) for step in steps]
    streams = [torch.cuda.Stream() for _ in steps]
    _hold_back(streams)
    for _ in range(10):
        for (graph, _), stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for (_, results), expected in zip(graphs, wanted, strict=True):
        assert_same_bits(results, expected)


@pytest.mark.parametrize("call", ["dense", "decode"])
def test_a_graph_clears_its_own_counters_once_none_are_spare(backend, call, monkeypatch):
    step, _ = _step(backend, call)
    wanted = step()
    monkeypatch.setattr(counters, "_spare", {wanted["out"].device.index: wanted["out"][:0]})
    graph, results = captured(step)
    for _ in range(2):
        graph.replay()
        assert_same_bits(results, wanted)


def _hold_back(streams):
    """Keeps the streams waiting while the host fills them, so that their kernels then overlap."""
    torch.cuda._sleep(50_000_000)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
