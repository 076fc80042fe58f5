import json
from pathlib import Path

import pytest

from tests.cli.commands import assert_one_line, without_gpu
from tests.profile.made_up import install_ncu, ladder_result, raw_page
from tilewise._tools.bench import results
from tilewise._tools.cli import ladder as command
from tilewise.ladder import _03_tiled


@pytest.mark.parametrize("name", ["ladder", "profile", "inspect", "tune", "doctor"])
def test_every_tool_has_help_and_json(tilewise, name):
    status, out, _ = tilewise(f"{name} --help")
    assert status == 0
    assert "--json" in out
    assert_one_line(tilewise(f"{name} --no-such-flag"), "--no-such-flag")


@without_gpu
def test_without_a_gpu_it_checks_what_it_can_and_times_nothing(tilewise):
    status, out, err = tilewise("ladder exp2 fp8 split_keys --shape 1,1,70,16 --json --out run.json")
    exp2, fp8, decode = json.loads(out)["rows"]
    assert (status, out) == (0, Path("run.json").read_text())
    assert "[3/3" in err
    assert 0 < exp2["error"] < 0.01
    assert "ms" not in exp2
    assert (fp8["skipped"], decode["workload"]["queries"]) == ("needs a Hopper GPU", 1)


def test_a_wrong_rung_fails_the_command_and_the_others_go_on(tilewise, monkeypatch):
    right = _03_tiled.attention
    monkeypatch.setattr(_03_tiled, "attention", lambda q, k, v, causal: right(q, k, v, False))
    status, out, err = tilewise("ladder textbook,tiled --shape 1,1,70,16")
    assert status == 1
    assert (out.count("passed"), out.count("FAILED")) == (1, 1)
    assert "tiled at batch 1, 1 heads, 70 × 16, causal, fp16: wrong output" in err


def test_a_saved_result_gives_its_tables(tilewise):
    results.save(Path("run.json"), ladder_result())
    status, out, _ = tilewise("ladder --load run.json --markdown")
    assert status == 0
    assert "| queries_outer | keys_outer | passed | 1.0e-03 | 6.25 | 5.5 | 2.00× | 16.00× | 2.00× |" in out


def test_counters_join_their_rows_and_a_kept_folder_can_be_read_again(tilewise, tmp_path, monkeypatch):
    result = ladder_result()
    result["rows"] = [{key: row[key] for key in ("rung", "workload", "ms")} for row in result["rows"][:4]]
    results.save(Path("run.json"), result)
    install_ncu(tmp_path, monkeypatch, raw_page((0, {}), (0, {}), (1, {})), [None, None])
    command._profile(result, Path("kept"), 60)
    assert [row.get("counters", {}).get("kernels") for row in result["rows"]] == [2, None, None, 1]
    status, out, _ = tilewise("ladder --load run.json --read-ncu kept --json")
    assert (status, json.loads(out)["rows"]) == (0, result["rows"])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ladder flash", "no rung named 'flash'"),
        ("ladder --shape 1,2,3", "--shape is '1,2,3'"),
        ("ladder --shape 1000000000,1,8,16", "the limits are"),
        pytest.param(f"ladder --shape 1,1,{'9' * 5000},16", "--shape is", id="5000 digits"),
        ("ladder --timeout nan", "--timeout"),
        ("ladder exp2 --load run.json", "--load measures nothing"),
        ("ladder --keep-ncu kept", "--profile"),
        ("ladder --load absent.json", "cannot read absent.json"),
        pytest.param("ladder --profile", "needs a CUDA GPU", marks=without_gpu),
    ],
)
def test_a_bad_line(tilewise, line, words):
    assert_one_line(tilewise(line), words)


@pytest.mark.parametrize("rows", [None, [3], [{"rung": "flash"}], [ladder_result()["rows"][0] | {"ms": "fast"}]])
def test_a_damaged_result(tilewise, rows):
    Path("run.json").write_text(json.dumps(ladder_result() | {"rows": rows}))
    assert_one_line(tilewise("ladder --load run.json"), "run.json is damaged")
