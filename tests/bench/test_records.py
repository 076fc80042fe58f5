import json
from pathlib import Path

import pytest

from tilewise._tools.bench import records, report, results
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.records import Outcome, Record, Run
from tilewise._tools.bench.workloads import Workload

SAMPLE = Path(__file__).parent / "samples" / "bench-v1.json"
PUBLISHED = Path(__file__).parents[2] / "docs" / "results"


def record(length, ours, *peers):
    outcomes = {"tilewise": Outcome(ms=ours), "tilewise-triton": Outcome(ms=[0.5] * len(ours))}
    outcomes |= {name: Outcome(peer=True, ms=ms) for name, ms in zip(("cudnn", "fa3"), peers, strict=False)}
    return Record("sweep", Workload(1, 1, 1, length, length, 64, 64), outcomes)


def test_the_ratio_is_the_median_over_runs_against_each_runs_fastest_peer():
    assert record(64, [1, 2, 4], [3, 9, 5], [9, 4, 9]).ratio == 2
    assert record(64, [1]).ratio is None


def test_the_summary_has_the_geometric_mean_and_the_worst_cell():
    summary = next(report.notes("sweep", Run({}, [record(64, [1], [8]), record(128, [2], [3], [1])])))
    assert "geometric mean 2.000×" in summary
    assert "worst 0.500× (1×1×128×64 bf16 causal, fa3)" in summary


def sustained_record():
    found = record(64, [1.0], [2.0], [3.0])
    found.sustained_s = 2.0
    for name, ms in (("tilewise", [2.0, 2.0]), ("cudnn", [7.0, 9.0]), ("fa3", [5.0, 7.0])):
        found.outcomes[name].sustained_ms = ms
    return found


def test_sustained_turns_have_a_table_and_a_summary_of_their_own():
    run = Run({}, [sustained_record(), record(128, [1], [2])])
    bursts, sustained = report.tables("sweep", run, wide=True)
    assert (bursts.title, [row[-1] for row in bursts.rows]) == ("sweep, TFLOP/s", ["2.000×", "2.000×"])
    assert (sustained.title, [row[-1] for row in sustained.rows]) == ("sweep, sustained, TFLOP/s", ["3.000×"])
    summaries = [note for note in report.notes("sweep", run) if "geometric mean" in note]
    assert summaries[0].startswith("Against the fastest peer: geometric mean 2.000× over 2 of 2")
    assert summaries[1].startswith("Sustained. Against the fastest peer: geometric mean 3.000× over 1 of 1")


def test_sustained_turns_are_saved_beside_the_runs(tmp_path):
    run = Run({}, [sustained_record()])
    (saved,) = (document := records.to_document(run))["records"]
    assert (saved["ratio"], saved["sustained_ratio"]) == (2, 3)
    assert saved["outcomes"]["tilewise"]["sustained_rate"] == saved["outcomes"]["tilewise"]["rate"] / 2
    results.save(tmp_path / "run.json", document)
    assert records.load(tmp_path / "run.json") == run


def test_unequal_counts_of_sustained_turns_are_refused(tmp_path):
    saved = results.dumps(records.to_document(Run({}, [sustained_record()])))
    (tmp_path / "run.json").write_text(saved.replace("[5.0,7.0]", "[5.0]"))
    with pytest.raises(UserError, match="different numbers of times"):
        records.load(tmp_path / "run.json")


def test_a_run_survives_saving_with_an_infinite_error_as_null(tmp_path):
    run = Run({"device": "CPU"}, [record(64, [1.5], [2.5])], {"fa4": "missing"}, 3000.0, True)
    run.records[0].outcomes["cudnn"].error = float("inf")
    results.save(tmp_path / "new" / "run.json", records.to_document(run))
    run.records[0].outcomes["cudnn"].error = None
    assert records.load(tmp_path / "new" / "run.json") == run


@pytest.mark.parametrize("path", [SAMPLE, *sorted(PUBLISHED.glob("h100*.json"))], ids=lambda path: path.name)
def test_version_1_opens_whole(path):
    saved, again = json.loads(path.read_text()), json.loads(results.dumps(records.to_document(records.load(path))))
    for before, after in zip(saved["records"], again["records"], strict=True):
        # These are worked out afresh, from times that were rounded.
        for ratio, rate in (("ratio", "rate"), ("sustained_ratio", "sustained_rate")):
            assert (after.pop(ratio, None) or 0) == pytest.approx(before.pop(ratio, None) or 0, rel=1e-3)
            for name, outcome in before["outcomes"].items():
                assert after["outcomes"][name].pop(rate, 0) == pytest.approx(outcome.pop(rate, 0), rel=1e-3)
    assert again == saved


def test_another_spelling_does_not_split_a_suite(tmp_path):
    (tmp_path / "run.json").write_text(SAMPLE.read_text().replace('"headline"', '" Headline"', 1))
    assert records.load(tmp_path / "run.json") == records.load(SAMPLE)


def test_a_count_keeps_its_digits():
    assert json.loads(results.dumps({"programs": 131072.0, "ms": 1.2345678})) == {"programs": 131072, "ms": 1.2346}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"records":[', '"records":', "not JSON"),
        ('"version":1', '"version":2', "upgrade"),
        ('"kind":"bench"', '"kind":"ladder"', "holds a 'ladder' result"),
        ('"records"', '"other"', "has no records"),
        ('"outcomes"', '"other"', "damaged"),
        ('"ms":[', '"ms":["slow",', "damaged"),
        ('"ms":[', '"ms":[0,', r"ms\[0\] is 0, not a number from"),
        ('"ms":[', '"sustained_ms":[', "has sustained_ms, but no ms"),
        ('"ms":[1.2988', '"sustained_ms":[0],"ms":[1.2988', r"sustained_ms\[0\] is 0"),
        ('"batch":2', '"batch":"2"', "batch is '2', not a whole number"),
        ('"peer":true', '"peer":true,"peak_bytes":[]', r"peak_bytes is \[\], not a whole"),
        ('"peer":true', '"peer":true,"reason":"it is wrong"', "has a reason for failing, but no status"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, old, new, message):
    (tmp_path / "run.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(UserError, match=message):
        records.load(tmp_path / "run.json")
