"""Writing a file loses nothing that was there."""

import json
import os
import stat
from pathlib import Path

import pytest
import torch

from tests.cli.commands import BENCH_SAMPLE, LADDER_SAMPLE, TINY, assert_one_line
from tilewise._tools.cli import bench, ladder
from tilewise._tools.profile import climb

COPY = f"ladder --load {LADDER_SAMPLE} --out"
# Each command with two steps, the function that takes a step, and the key of the steps in the result.
RUNS = {
    "bench": (f"bench {TINY} --seq 16,32 --check-only --out run.json", bench, "measure", "records"),
    "ladder": ("ladder textbook tiled --shape 1,1,20,16 --out run.json", climb, "check", "rows"),
}


@pytest.fixture(autouse=True)
def _old_result(tilewise, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(ladder, "_choose_device", lambda needs_gpu: torch.device("cpu"))
    Path("run.json").write_text("old")


def stop_after(monkeypatch, owner, name, steps, error):
    real, left = getattr(owner, name), iter(range(steps))

    def step(*arguments):
        if next(left, None) is None:
            raise error
        return real(*arguments)

    monkeypatch.setattr(owner, name, step)


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("command", RUNS)
def test_an_interrupted_run_leaves_the_old_result_and_saves_beside_it(tilewise, monkeypatch, command, steps):
    line, owner, name, key = RUNS[command]
    Path("run.json.partial-1").write_text("older")
    stop_after(monkeypatch, owner, name, steps, KeyboardInterrupt)
    status, _, err = tilewise(line)
    assert (status, Path("run.json").read_text(), Path("run.json.partial-1").read_text()) == (130, "old", "older")
    assert len(os.listdir()) == 2 + steps
    if steps:
        assert "is in run.json.partial-2" in err
        assert len(json.loads(Path("run.json.partial-2").read_text())[key]) == 1
        _, out, err = tilewise(f"{command} {'--show' if command == 'bench' else '--load'} run.json.partial-2")
        assert "cut short" in out + err


def test_a_ladder_that_the_gpu_stops_leaves_the_old_result(tilewise, monkeypatch):
    stop_after(monkeypatch, climb, "check", 1, RuntimeError("the GPU fell off the bus"))
    assert tilewise(RUNS["ladder"][0])[0] == 1
    assert Path("run.json").read_text() == "old"
    assert "fell off" in json.loads(Path("run.json.partial-1").read_text())["stopped"]


@pytest.mark.parametrize("command", RUNS)
def test_a_whole_run_replaces_the_file_behind_a_link_and_keeps_its_mode(tilewise, command):
    line, _, _, key = RUNS[command]
    private = Path("run.json").rename("private.json")
    private.chmod(0o600)
    Path("run.json").symlink_to(private)
    assert tilewise(line)[0] == 0
    saved = json.loads(private.read_text())
    assert (len(saved[key]), "stopped" in saved) == (2, False)
    assert (Path("run.json").is_symlink(), stat.S_IMODE(private.stat().st_mode)) == (True, 0o600)
    assert sorted(os.listdir()) == ["private.json", "run.json"]


@pytest.mark.parametrize(
    ("line", "name"), [(f"{COPY} run.json", "run.json"), (f"plot {BENCH_SAMPLE} --suite fp8 --out .", "fp8.png")]
)
def test_a_failed_write_leaves_the_old_file_and_no_other(tilewise, monkeypatch, line, name):
    def fail(*_):
        raise OSError(28, "No space left on device")

    Path("run.json").rename(name)
    monkeypatch.setattr(Path, "replace", fail)
    assert_one_line(tilewise(line), "No space left")
    assert (os.listdir(), Path(name).read_text()) == ([name], "old")


def test_a_protected_file_is_not_replaced(tilewise, monkeypatch):
    # Root may write any file, so a mode would not show this.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    assert_one_line(tilewise(f"{COPY} run.json"), "not a file that you may write")
    assert Path("run.json").read_text() == "old"


def test_a_pipe_gets_one_document(tilewise):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert tilewise(RUNS["bench"][0].replace("run.json", "pipe"))[0] == 0
        assert json.load(pipe)["complete"]
