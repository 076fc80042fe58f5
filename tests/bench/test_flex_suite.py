import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import tilewise
from tests.bench.test_measure import CPU, contender, run
from tilewise._tools.bench import checking, plots, precompile, records, report, results, suites
from tilewise._tools.bench.contenders import CONTENDERS, Selection, flex
from tilewise._tools.bench.contenders.call import Unsupported
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.patterns import MASKS, PATTERNS, Pattern, Setting
from tilewise._tools.bench.records import Outcome, Record, Run
from tilewise._tools.bench.workloads import Workload

CASES = suites.suite("flex", on_gpu=True)


def small(pattern, step="forward"):
    return Workload(2, 4, 2, 160, 160, 16, 16, causal=False, step=step, pattern=pattern)


def full_size(name):
    return PATTERNS[name](Setting(16, 8192, CPU))


@pytest.mark.parametrize(
    ("name", "query", "spans"),
    [
        ("causal", 5000, [(0, 5001)]),
        ("documents", 299, [(0, 300)]),
        ("documents", 4700, [(4700, 4701)]),
        ("documents", 8191, [(7400, 8192)]),
        ("prefix", 7, [(0, 2000)]),
        ("prefix", 5000, [(0, 5001)]),
        ("window and global", 5000, [(0, 64), (3977, 5001)]),
        ("neighbourhood", 10 * 128 + 110, [(row * 128 + 86, row * 128 + 128) for row in range(4, 17)]),
    ],
)
def test_a_query_sees_the_keys_that_it_should(name, query, spans):
    seen = full_size(name).mask_mod(0, 0, torch.tensor(query), torch.arange(8192))
    assert seen.nonzero().flatten().tolist() == [key for span in spans for key in range(*span)]


def test_random_blocks_are_the_diagonal_and_a_seeded_eighth_for_each_head():
    heads, starts = torch.arange(16)[:, None, None], torch.arange(0, 8192, 128)
    kept = full_size("random blocks").mask_mod(0, heads, starts[:, None], starts)
    assert kept.equal(full_size("random blocks").mask_mod(0, heads, starts[:, None] + 127, starts + 127))
    assert kept.diagonal(0, 1, 2).all()
    assert kept.sum((1, 2)).tolist() == [64 + 64 * 63 // 8] * 16
    assert len(kept.unique(dim=0)) == 16


@pytest.mark.parametrize("name", PATTERNS)
def test_every_pattern_is_checked_and_its_visible_scores_are_counted(name):
    record = run(small(name, "training"), *["tilewise-mask", "sdpa"] * (name in MASKS))
    assert {(outcome.status, outcome.reason) for outcome in record.outcomes.values()} == {(records.OK, None)}
    inputs = Inputs(small(name), CPU)
    single = create_block_mask(inputs.pattern.mask_mod, 2, 4, 160, 160, "cpu", BLOCK_SIZE=1)
    assert record.visible_scores == single.full_kv_num_blocks.sum()


@pytest.mark.parametrize("name", ["relative table", "log length"])
def test_a_score_function_is_judged_on_a_sample_of_rows(monkeypatch, name):
    monkeypatch.setattr(checking, "_MAX_SCORES", 1 << 14)
    inputs = Inputs(small(name, "training"), CPU)

    def unmasked(q, k, v):
        return tilewise.flex_attention(q, k, v, inputs.pattern.score_mod, enable_gqa=True)

    outcomes = run(inputs.workload, contender(unmasked)).outcomes
    assert (outcomes["tilewise"].status, outcomes["other"].status) == (records.OK, records.WRONG)


@pytest.mark.parametrize(
    ("name", "spoil", "result"),
    [
        ("relative table", lambda score_mod: None, "out"),
        ("relative table", lambda score_mod: lambda s, b, h, q, k: score_mod(s, b, 0, q, k), "out"),
        ("log length", lambda score_mod: lambda s, *place: s + (score_mod(s, *place) - s).detach(), "dq"),
    ],
    ids=["left out", "another head's", "no slope"],
)
def test_a_wrong_score_function_is_found(name, spoil, result):
    inputs = Inputs(small(name, "training"), CPU)

    def spoiled(q, k, v):
        k, v = (x.repeat_interleave(2, 1).float() for x in (k, v))
        scores, score_mod = q.float() @ k.mT / 4, spoil(inputs.pattern.score_mod)
        scores = scores if score_mod is None else score_mod(scores, *inputs.positions(0, [0, 1, 2, 3]))
        return (scores.masked_fill(~inputs.seen_by(0), -torch.inf).softmax(3) @ v).to(q.dtype)

    assert f"a row of {result} is off" in run(inputs.workload, contender(spoiled)).outcomes["other"].reason


def test_a_score_function_that_the_judge_cannot_follow_is_refused(monkeypatch):
    capped = Pattern(full_size("causal").mask_mod, lambda score, b, h, q, k: score.tanh())
    monkeypatch.setitem(PATTERNS, "log length", lambda setting: capped)
    assert "slope varies" in run(small("log length")).outcomes["tilewise"].reason


def test_no_contender_ignores_a_pattern(monkeypatch):
    for module in ("flash_attn_interface", "flash_attn.cute"):
        monkeypatch.setitem(sys.modules, module, tilewise)
    selection = Selection(["tilewise:attention"], on_gpu=True)
    others = [name for name in CONTENDERS if name not in ("tilewise", "tilewise-triton", "flex", "flex-fa4")]
    for other in selection.of(others)[1:]:
        with pytest.raises(Unsupported):
            other.prepare(Inputs(small("log length"), CPU))


def test_built_in_causal_stands_beside_the_function():
    assert run(small("causal", "training"), "tilewise-causal").outcomes["tilewise-causal"].status == records.OK


def test_flex_on_fa4_is_absent_without_the_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    selection = Selection([], on_gpu=True)
    assert [chosen.name for chosen in selection.of(CASES[-3].rivals)] == ["tilewise", "flex"]
    assert "cannot be imported" in selection.absent["flex-fa4"]


def test_a_peer_is_compiled_however_many_came_before():
    def adding(number):
        return lambda x: x + number

    graphs = []
    with torch._dynamo.config.patch(recompile_limit=1):
        for number in range(3):
            compiled = flex.compiled_alone(adding(number), backend=lambda graph, _: graphs.append(graph) or graph)
            assert compiled(torch.zeros(1)) == number
    assert len(graphs) == 3


def test_a_peer_that_would_run_eagerly_is_not_timed():
    with torch.compiler.set_stance("force_eager"):
        outcome = run(small("causal"), "flex", runs=1).outcomes["flex"]
    assert (outcome.status, outcome.ms) == (records.UNSUPPORTED, [])
    assert "switched off" in outcome.reason


def test_each_function_compiles_in_a_task_of_its_own_and_dense_masks_share_one():
    tasks = precompile.plan((case.workload, [CONTENDERS[name] for name in case.rivals]) for case in CASES)
    assert [(task.contender, len(task.workloads)) for task in tasks if task.workloads[1:]] == [("tilewise-mask", 6)]


@pytest.fixture
def timed():
    def record(workload):
        peer_ms = 8.0 if workload.host else 2.0 if workload.step == "forward" else 4.0
        outcomes = {"tilewise": Outcome(ms=[1.0]), "flex": Outcome(peer=True, ms=[peer_ms])}
        return Record("flex", workload, outcomes, visible_scores=10**9)

    return Run({"device": "a made-up card"}, [record(case.workload) for case in CASES])


def test_each_step_has_its_own_summary_and_panel(timed):
    assert [note.split(", worst")[0] for note in report.notes("flex", timed)] == [
        "Forward. Against the fastest peer: geometric mean 2.000× over 8 of 8 workloads",
        "Training. Against the fastest peer: geometric mean 4.000× over 8 of 8 workloads",
        "Host time. Against the fastest peer: geometric mean 8.000× over 2 of 2 workloads",
    ]
    forward, training, _ = plots.draw("flex", timed).axes
    assert [label.get_text() for label in training.get_xticklabels()] == list(PATTERNS)
    assert [axes.patches[0].get_height() for axes in (forward, training)] == [512, 512 * 3.5]


def test_the_count_of_visible_scores_is_saved_and_cannot_be_missing(timed, tmp_path):
    results.save(tmp_path / "run.json", records.to_document(timed))
    assert records.load(tmp_path / "run.json") == timed
    timed.records[3] = replace(timed.records[3], visible_scores=None)
    results.save(tmp_path / "run.json", records.to_document(timed))
    with pytest.raises(UserError, match=r"records\[3\].*visible_scores"):
        records.load(tmp_path / "run.json")
