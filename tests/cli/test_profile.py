"""`tilewise profile`, with a stand-in for ncu, and with the real one where there is a GPU."""

import json
import re
import shutil

import pytest
import torch

from tests.cli.commands import SAMPLES, assert_one_line
from tests.profile.made_up import TENSOR, install_ncu, raw_page
from tilewise._tools.bench import results
from tilewise._tools.cli import profile
from tilewise._tools.profile import counters, nsight, tables, worker
from tilewise._tools.profile.targets import Job
from tilewise._tools.profile.workload import DenseWorkload


@pytest.fixture(autouse=True)
def _any_machine(monkeypatch):
    monkeypatch.setattr(profile, "_l2_bytes", lambda: 50 << 20)


def test_two_targets_side_by_side_with_the_clocks_left_alone(tilewise, tmp_path, monkeypatch):
    log = install_ncu(tmp_path, monkeypatch, raw_page((0, {}), (1, {TENSOR: 20})), [None, None])
    status, out, _ = tilewise("profile exp2 triton --markdown")
    assert status == 0
    assert "| bound | tensor cores | latency |" in out
    assert "| HBM read | 12 MB | 12 MB |" in out
    assert "| HBM, model | 134 MB | 134 MB |" in out
    assert "Nsight (TheoreticalOccupancy): Few warps" in out
    assert "Here: Leave it for now" in out
    assert "--clock-control none" in log.read_text().splitlines()[0]


def test_a_target_that_fails_leaves_the_other_its_result(tilewise, tmp_path, monkeypatch):
    install_ncu(tmp_path, monkeypatch, raw_page((1, {})), ["ValueError: no", None])
    status, out, _ = tilewise("profile exp2 hopper --json")
    result = json.loads(out)
    assert (status, result["failed"]) == (1, {"exp2": "ValueError: no"})
    assert [(row["target"], row["verdict"]["bound"]) for row in result["rows"]] == [("hopper", "tensor cores")]


@pytest.mark.parametrize(
    ("ncu", "flags", "words"),
    [
        ({"instead": "sys.exit('==ERROR== ERR_NVGPUCTRPERM')"}, "", "NVreg_RestrictProfilingToAdminUsers=0"),
        ({"instead": "sys.exit('==ERROR== Something new')"}, "", "Something new"),
        ({"instead": "time.sleep(60)"}, "--timeout 1", "raise --timeout"),
        ({"raw": raw_page((0, {}), (0, {})), "outcomes": [None]}, "--max-kernels 1", "raise --max-kernels"),
        ({}, "", "ncu stopped"),
        ({}, "flash", "nothing is named 'flash'"),
        ({}, "absent:attend", "cannot import absent"),
    ],
)
def test_a_failure_is_one_line_with_the_fix(tilewise, tmp_path, monkeypatch, ncu, flags, words):
    install_ncu(tmp_path, monkeypatch, **ncu)
    assert_one_line(tilewise(f"profile exp2 {flags}"), words)


def test_version_1_opens_whole_and_is_what_its_counters_still_give(tilewise, tmp_path, monkeypatch):
    path = SAMPLES / "profile-v1.json"
    saved = results.load(path, "profile", 1, {"rows": [{"counters": counters.FORM}]})
    assert saved == json.loads(path.read_text())
    table = tables.profile_table(DenseWorkload(**saved["workload"]), saved["rows"])
    assert ["ms, under the profiler", "80.94", "1"] in table.rows
    install_ncu(tmp_path, monkeypatch, (SAMPLES / "ncu-v1" / "raw.csv").read_text(), [None, None, "ValueError: no"])
    again = json.loads(tilewise("profile keys_outer textbook hopper --shape 1,16,8192,16 --json")[1])
    assert again | {"environment": saved["environment"]} == saved


def test_a_failed_run_adds_its_log_to_a_kept_folder_and_takes_nothing(tilewise, tmp_path, monkeypatch):
    kept = shutil.copytree(SAMPLES / "ncu-v1", tmp_path / "kept")
    before = {path.name: path.read_text() for path in kept.iterdir()}
    install_ncu(tmp_path, monkeypatch, instead="sys.exit('==ERROR== No')")
    assert_one_line(tilewise("profile exp2 --keep-ncu kept"), "==ERROR== No")
    assert {path.name: path.read_text() for path in kept.iterdir()} == before | {"ncu.log": "==ERROR== No\n"}


@pytest.mark.parametrize(("capability", "prefix"), [((9, 0), "dram__bytes_"), ((12, 0), "dram__bytes_op_")])
def test_hbm_traffic_is_asked_for_by_the_gpus_own_name(tilewise, tmp_path, monkeypatch, capability, prefix):
    monkeypatch.setattr(nsight, "_capability", lambda: capability)
    log = install_ncu(tmp_path, monkeypatch, raw_page((0, {})).replace("dram__bytes_", prefix), [None])
    (row,) = json.loads(tilewise("profile exp2 --json")[1])["rows"]
    assert (row["counters"]["hbm_read"], row["counters"]["hbm_written"]) == (12e6, 4e6)
    assert re.findall(r"dram__bytes\w+", log.read_text()) == [f"{prefix}read", f"{prefix}write"]


def test_a_targets_name_stays_text(tilewise, tmp_path, monkeypatch):
    (tmp_path / "<b>\x1b.py").write_text("attend = print")
    install_ncu(tmp_path, monkeypatch, raw_page((0, {})), [None])
    status, out, err = tilewise("profile '<b>\x1b.py:attend' --markdown")
    assert (status, out.count("&lt;b&gt;"), "\x1b" in out + err) == (0, 2, False)


def test_a_missing_ncu(tilewise, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(nsight, "_INSTALL_PATTERNS", ())
    assert_one_line(tilewise("profile exp2"), "install Nsight Compute")


def test_the_worker_warms_up_unwatched_and_survives_a_failing_job(tmp_path, monkeypatch, capsys):
    for owner, name in [
        (torch.cuda.profiler, "start"),
        (torch.cuda.profiler, "stop"),
        (torch.cuda.nvtx, "range_start"),
    ]:
        monkeypatch.setattr(owner, name, lambda *label, name=name: print(name, *label))
    for owner, name in [(torch.cuda, "synchronize"), (torch.cuda.nvtx, "range_end")]:
        monkeypatch.setattr(owner, name, lambda *watched: None)
    (tmp_path / "own.py").write_text("def attend(q, k, v, causal): print('call')")
    small = DenseWorkload(1, 1, 8, 8, 16)
    worker.write_jobs(tmp_path, [Job("hopper", small), Job(f"{tmp_path}/own.py:attend", small)])
    worker.run_jobs(tmp_path, "cpu")
    failure, success = json.loads((tmp_path / worker.OUTCOMES_FILE).read_text())
    assert ("cannot run this call" in failure, success) == (True, None)
    assert capsys.readouterr().out.splitlines() == ["call", "start", "range_start tilewise_job_1", "call", "stop"]


_ONLY_A_BACKWARD = """
import torch
kept = []

def attend(q, k, v, causal):
    if not kept:
        kept.extend([q.requires_grad_(), q.exp()])
    torch.autograd.grad(kept[1], kept[0], k, retain_graph=True)
"""


@pytest.mark.gpu
@pytest.mark.skipif(shutil.which("ncu") is None, reason="needs Nsight Compute")
def test_real_counters_go_to_their_own_target_from_any_thread(tilewise, tmp_path):
    (tmp_path / "own.py").write_text(_ONLY_A_BACKWARD)
    status, out, err = tilewise("profile exp2 own.py:attend --shape 1,8,1024,64 --json")
    assert status == 0, err
    rung, backward = (row["counters"] for row in json.loads(out)["rows"])
    assert (rung["kernels"], backward["kernels"]) == (1, 1)
    assert rung["busy"]["tensor"] > 1 > backward["busy"]["tensor"]
    assert rung["hbm_read"] >= 3 * 8 * 1024 * 64 * 2
