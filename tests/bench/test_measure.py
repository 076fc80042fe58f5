import gc
import sys
import types
import weakref
from dataclasses import replace

import pytest
import torch

import tilewise
from tilewise._tools.bench import records, suites
from tilewise._tools.bench.contenders import CONTENDERS, Contender, Selection
from tilewise._tools.bench.contenders.call import Call
from tilewise._tools.bench.measure import Settings, measure, read_bandwidth
from tilewise._tools.bench.workloads import Workload

CPU = torch.device("cpu")
SMALL = Workload(2, 4, 2, 48, 48, 32, 32)
CACHED = replace(SMALL, call="cached", queries=1)
ONE_OF_EACH = {
    "chunk": (replace(CACHED, queries=20), ["tilewise-paged", "tilewise-dense", "sdpa", "textbook"]),
    "decode": (CACHED, ["tilewise-paged-256", "tilewise-fp8-cache", "sdpa", "textbook"]),
    "uneven": (replace(CACHED, lengths=(5, 48)), ["tilewise-paged"]),
    "packed": (replace(SMALL, call="packed", lengths=(48, 7), step="training"), ["tilewise-deterministic"]),
    "window": (replace(SMALL, window=9, v_dim=16, step="backward"), ["textbook"]),
    "mask": (replace(SMALL, causal=False, option="mask", lengths=(48, 20), step="training"), ["sdpa", "textbook"]),
    "bias": (replace(SMALL, causal=False, option="bias", dtype="fp16"), ["sdpa", "textbook"]),
    "dropout": (replace(SMALL, option="dropout", step="training"), ["sdpa", "textbook"]),
    "fp8": (replace(SMALL, dtype="fp8"), ["tilewise-quantize", "tilewise-bf16"]),
    "fp32": (replace(SMALL, dtype="fp32", step="backward"), ["sdpa"]),
    "one key": (replace(SMALL, keys=1, causal=False, step="backward"), []),
}


def run(workload, *rivals, runs=0, device=CPU, sustained_s=0):
    contenders = [CONTENDERS[rival] if isinstance(rival, str) else rival for rival in ("tilewise", *rivals)]
    return measure(suites.Case(workload, (), sustained_s=sustained_s), contenders, Settings(device, runs, rest_s=0))


def contender(function, peer=False):
    return Contender("other", "other", lambda inputs: Call(function, (inputs.q, inputs.k, inputs.v)), peer)


def causal(q, k, v):
    return tilewise.attention(q, k, v, causal=True)


@pytest.mark.parametrize(("workload", "rivals"), ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_every_kind_of_workload_is_checked_and_timed(workload, rivals):
    record = run(workload, *rivals, runs=1)
    found = {name: (outcome.status, outcome.reason, len(outcome.ms)) for name, outcome in record.outcomes.items()}
    assert found == dict.fromkeys(["tilewise", *rivals], (records.OK, None, 1))


@pytest.mark.parametrize(("runs", "host", "turns"), [(1, False, 2), (0, False, 0), (1, True, 0)])
def test_only_timed_kernels_that_are_right_are_sustained(runs, host, turns):
    record = run(replace(SMALL, host=host), contender(lambda q, k, v: q), runs=runs, sustained_s=0.001)
    assert [len(outcome.sustained_ms) for outcome in record.outcomes.values()] == [turns, 0]


def test_by_default_only_the_headline_suite_is_sustained_and_only_on_a_gpu():
    for on_gpu, expected in ((True, ["headline"] * 6), (False, [])):
        assert [c.suite for name in suites.SUITES for c in suites.suite(name, on_gpu) if c.sustained_s] == expected


def test_small_late_rows_are_checked_as_closely_as_the_first():
    def off_at_the_end(q, k, v):
        out = causal(q, k, v)
        out[:, :, -64:] *= 0.9
        return out

    record = run(Workload(1, 1, 1, 2048, 2048, 32, 32), contender(off_at_the_end), runs=1)
    assert record.outcomes["tilewise"].status == records.OK
    assert (record.outcomes["other"].status, record.outcomes["other"].ms) == (records.WRONG, [])


@pytest.mark.parametrize(("index", "name"), [(0, "dq"), (1, "dk"), (2, "dv")])
def test_a_wrong_gradient_is_found_from_a_sample_of_rows(monkeypatch, index, name):
    def spoiled(*tensors):
        tensors[index].register_hook(lambda gradient: gradient * 1.2)
        return causal(*tensors)

    monkeypatch.setattr("tilewise._tools.bench.checking._MAX_SCORES", 1000)
    record = run(replace(SMALL, step="backward"), contender(spoiled))
    assert record.outcomes["tilewise"].status == records.OK
    assert f"a row of {name} is off" in record.outcomes["other"].reason


def test_nan_is_found_outside_the_sample():
    def poisoned(q, k, v):
        out = causal(q, k, v)
        out[0, 1, 3, 0] = torch.nan
        return out

    assert "NaN" in run(replace(SMALL, heads=8, kv_heads=8), contender(poisoned)).outcomes["other"].reason


@pytest.mark.parametrize(
    ("error", "peer", "status", "fails"),
    [
        (RuntimeError("no fp16"), True, records.UNSUPPORTED, False),
        (RuntimeError("a bug"), False, records.FAILED, True),
        (torch.OutOfMemoryError(), False, records.OUT_OF_MEMORY, False),
    ],
)
def test_a_contender_that_raises_is_marked_and_the_rest_are_timed(error, peer, status, fails):
    def raising(q, k, v):
        raise error

    record = run(SMALL, contender(raising, peer), "sdpa", runs=1)
    assert record.outcomes["other"].status == status
    assert record.fastest_peer == "sdpa"
    assert bool(records.Run({}, [record]).failures()) == fails


@pytest.mark.parametrize("workload", [SMALL, CACHED, replace(SMALL, call="packed", lengths=(48, 7))], ids=str)
def test_flash_attention_gets_its_own_layout(monkeypatch, workload):
    def dense(q, k, v, causal):
        assert q.is_contiguous()
        return tilewise.attention(*(x.transpose(1, 2) for x in (q, k, v)), causal=causal).transpose(1, 2), None

    def cached(q, k, v, cache_seqlens, num_splits, causal):
        return dense(q, k, v, causal)[0]

    def packed(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal):
        return tilewise.varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=causal)

    for name in ("flash_attn_interface", "flash_attn.cute"):
        module = types.ModuleType(name)
        module.flash_attn_func, module.flash_attn_with_kvcache, module.flash_attn_varlen_func = dense, cached, packed
        monkeypatch.setitem(sys.modules, name, module)
    assert [outcome.status for outcome in run(workload, "fa3", "fa4").outcomes.values()] == [records.OK] * 3


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], ["tilewise", "tilewise-triton", "cudnn", "flex"]),
        (["-flex", "+textbook"], ["tilewise", "tilewise-triton", "cudnn", "textbook"]),
        (["flash"], ["tilewise", "tilewise-triton", "flash"]),
        (["tilewise", "-tilewise-triton"], ["tilewise"]),
        (["tilewise:attention"], ["tilewise", "tilewise-triton", "cudnn", "flex", "tilewise:attention"]),
    ],
)
def test_selection(monkeypatch, words, expected):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    selection = Selection(words, on_gpu=True)
    assert [chosen.name for chosen in selection.of(("tilewise-triton", "cudnn", "flex", "fa4"))] == expected
    assert ("fa4" in selection.absent) == ("flex" in expected or "textbook" in expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes", [{}, {"step": "backward"}, {"host": True}, {"call": "cached", "queries": 1}], ids=str
)
def test_on_a_gpu_time_and_memory_are_measured(changes):
    workload = replace(Workload(2, 8, 8, 2048, 2048, 128, 128), **changes)
    record = run(workload, "flash", runs=1, device=torch.device("cuda", 0), sustained_s=0.01)
    for outcome in record.outcomes.values():
        assert (outcome.status, outcome.reason, len(outcome.ms)) == (records.OK, None, 1)
        assert len(outcome.sustained_ms) == (0 if workload.host else 2)
        assert outcome.peak_bytes >= 2 * 8 * workload.queries * 128 * 2


@pytest.mark.gpu
def test_read_bandwidth_is_measured():
    assert read_bandwidth(torch.device("cuda", 0)) > 0


def test_a_failed_call_frees_its_memory_without_a_garbage_collection():
    held = []

    def greedy(q, k, v):
        scores = q.clone()
        held.append(weakref.ref(scores))
        raise torch.OutOfMemoryError

    gc.disable()
    try:
        run(SMALL, contender(greedy, peer=True))
        assert held[0]() is None
    finally:
        gc.enable()
