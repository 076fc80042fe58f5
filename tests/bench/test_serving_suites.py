import copy
import sys
import types
from dataclasses import replace

import pytest
import torch

from tests.bench import serving_peers
from tests.bench.test_measure import CACHED, CPU, run
from tests.bench.test_plots import made_up_run
from tilewise._tools.bench import measure, records, report, results, suites
from tilewise._tools.bench.contenders import CONTENDERS, Contender, Selection
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.pages import Pages
from tilewise._tools.bench.workloads import Workload

SMALL_CASES = [*suites.suite("serving", on_gpu=False), *suites.suite("latent", on_gpu=False)]
PAGED = Workload(4, 4, 2, 9, 70, 16, 16, call="cached", page_size=16)
MIXED = replace(PAGED, lengths=(20, 30, 40, 70), query_lengths=(1, 9, 1, 1), table_keys=256)
TREE = replace(PAGED, page_size=None, tree=True)
TOP_K = Workload(1, 4, 1, 6, 40, 576, 512, causal=False, top_k=8)


@pytest.fixture
def stand_ins(monkeypatch):
    for name, module in serving_peers.MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)


def statuses(record):
    return {name: (outcome.status, outcome.reason) for name, outcome in record.outcomes.items()}


def ours_after(change):
    def prepare(inputs):
        changed = copy.copy(inputs)
        change(changed)
        return CONTENDERS["tilewise"].prepare(changed)

    return Contender("other", "other", prepare, serves=True)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize("case", SMALL_CASES, ids=str)
def test_ours_and_the_peers_are_right_on_a_small_copy_of_every_case(case):
    peers = [name for name in case.rivals if name not in ("fa3", "tilewise-fp8-fast")]
    assert statuses(run(case.workload, *peers)) == dict.fromkeys(["tilewise", *peers], (records.OK, None))


@pytest.mark.usefixtures("stand_ins")
def test_vllm_takes_an_uneven_contiguous_cache_with_a_window():
    record = run(replace(CACHED, queries=3, lengths=(9, 40), window=5), "vllm-fa3", "vllm-fa3-scheduled")
    assert set(statuses(record).values()) == {(records.OK, None)}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("peer", "workload"),
    [
        ("vllm-fa3-scheduled", replace(MIXED, dim=128, v_dim=128)),
        ("flashmla", Workload(2, 16, 1, 2, 256, 576, 512, call="cached", page_size=64)),
    ],
)
def test_a_real_peer_is_right_and_is_timed(peer, workload):
    pytest.importorskip("flash_mla" if peer == "flashmla" else "vllm.vllm_flash_attn")
    record = run(workload, peer, runs=1, device=torch.device("cuda", 0))
    assert set(statuses(record).values()) == {(records.OK, None)}
    assert record.ratio > 0


@pytest.mark.parametrize(
    ("workload", "change"),
    [
        (TREE, lambda inputs: setattr(inputs, "parents", None)),
        (TOP_K, lambda inputs: setattr(inputs, "indices", inputs.indices[..., 1:].contiguous())),
        (MIXED, lambda inputs: setattr(inputs, "lengths", inputs.lengths - torch.tensor([0, 1, 0, 0]).int())),
    ],
    ids=["a chain for a tree", "an index short", "a key short in the one chunk"],
)
def test_a_result_from_the_wrong_keys_is_not_timed(workload, change):
    record = run(workload, ours_after(change), runs=1)
    found = {name: (outcome.status, len(outcome.ms)) for name, outcome in record.outcomes.items()}
    assert found == {"tilewise": (records.OK, 1), "other": (records.WRONG, 0)}


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    ("workload", "rivals"),
    [(TREE, ["sdpa", "tilewise-dense", "vllm-fa3", "flashmla"]), (PAGED, ["textbook", "tilewise-paged", "flashmla"])],
    ids=["tree", "pages"],
)
def test_a_contender_that_would_run_another_problem_refuses(workload, rivals):
    outcomes = run(workload, *rivals).outcomes
    assert [outcomes[name].status for name in rivals] == [records.UNSUPPORTED] * len(rivals)


def test_absent_peers_are_reported_and_so_is_a_vllm_without_fa3(monkeypatch):
    without_fa3 = types.SimpleNamespace(FA3_AVAILABLE=False, fa_version_unsupported_reason=lambda version: "not built")
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", without_fa3)
    monkeypatch.setitem(sys.modules, "flash_mla", None)
    selection = Selection([], on_gpu=True)
    assert [contender.name for contender in selection.of(("vllm-fa3", "flashmla"))] == ["tilewise"]
    assert "not built" in selection.absent["vllm-fa3"]
    assert "cannot be imported" in selection.absent["flashmla"]


def test_pages_are_shuffled_and_only_the_table_is_wide():
    inputs = Inputs(MIXED, CPU)
    pages = Pages(inputs, 16)
    used = [page for row, count in zip(pages.table.tolist(), (2, 2, 3, 5), strict=True) for page in row[:count]]
    assert sorted(used) == list(range(12)) != used
    assert (pages.table.shape, pages.holding(inputs.k).shape) == ((4, 16), (12, 16, 2, 16))


def test_every_copy_of_a_latent_cache_holds_its_own_values(monkeypatch):
    seen = []
    monkeypatch.setattr(
        "tilewise.cached_attention", lambda q, k, v, **options: seen.append((k.data_ptr(), v.data_ptr()))
    )
    inputs = Inputs(replace(PAGED, dim=576, v_dim=512), CPU)
    step = measure._step(CONTENDERS["tilewise"].prepare(inputs), inputs, cache_copies=3)
    for _ in range(6):
        step()
    assert len(set(seen)) == 3
    assert all(k == v for k, v in seen)


def test_flops_count_the_scores_that_are_seen():
    def scores(workload):
        return workload.flops / workload.heads / workload.flops_per_score

    # A query's own key counts half.
    assert scores(MIXED) == 20 + sum(range(22, 31)) + 40 + 70 - 12 / 2
    assert Inputs(TREE, CPU).parents.tolist() == [[-1, 0, 0, 1, 1, 2, 2, 3, 3]] * 4
    assert scores(TREE) == 4 * (9 * 61 + (1 + 2 * 2 + 4 * 3 + 2 * 4) - 9 / 2)
    assert scores(TOP_K) == 6 * 8


def test_bytes_count_each_key_that_is_read_once():
    assert MIXED.cache_bytes() == 2 * replace(MIXED, fp8_cache=True).cache_bytes() == 160 * 2 * 32 * 2
    assert replace(PAGED, kv_heads=1, dim=576, v_dim=512).cache_bytes() == 4 * 70 * 576 * 2
    sparse = replace(TOP_K, batch=32, queries=2, keys=64, top_k=16, call="cached", page_size=64, fp8_cache=True)
    distinct = sum(len(chosen.unique()) for chosen in Inputs(sparse, CPU).indices)
    assert sparse.cache_bytes() == pytest.approx(distinct * 656, rel=0.03)


def test_a_step_is_told_in_the_unit_that_bounds_it():
    serving, latent = ([record.unit for record in made_up_run(name).records] for name in ("serving", "latent"))
    assert [place for place, unit in enumerate(serving) if unit == "TFLOP/s"] == [4, 7, 10]
    assert latent == ["GB/s"] * 2 + ["TFLOP/s"] * 5


@pytest.mark.parametrize(
    ("suite", "counts"),
    [
        ("serving", {"Pages of 16": 6, "Pages of 1": 2, "FP8 cache": 3, "Contiguous cache": 2}),
        ("latent", {"Pages of 64": 5, "Top-k": 2}),
    ],
)
def test_a_saved_suite_loads_and_is_summed_up_by_the_kind_of_cache(tmp_path, suite, counts):
    made_up = made_up_run(suite)
    results.save(tmp_path / "run.json", records.to_document(made_up))
    assert records.load(tmp_path / "run.json") == made_up
    summaries = [note for note in report.notes(suite, made_up) if "geometric mean" in note]
    for summary, (title, count) in zip(summaries, counts.items(), strict=True):
        assert summary.startswith(f"{title}. Against the fastest peer: geometric mean 2.000× over {count} of")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"page_size": 0}, "page_size is 0"),
        ({"page_size": None}, "need a page_size"),
        ({"query_lengths": [1, 2]}, "query_lengths must be 64 counts"),
        ({"call": "dense"}, "need a cached call"),
        ({"tree": True}, "an even batch"),
        ({"top_k": 0}, "top_k is 0"),
        ({"window": 4}, "no window"),
    ],
    ids=str,
)
def test_a_saved_step_that_makes_no_sense_is_refused(tmp_path, changes, message):
    document = records.to_document(made_up_run("serving"))
    document["records"][0]["workload"] |= changes
    results.save(tmp_path / "run.json", document)
    with pytest.raises(UserError, match=message):
        records.load(tmp_path / "run.json")
