"""DTensors and torch's context parallelism, in real processes: four on the CPU, or one on a GPU."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# A new process takes seconds, so this one also shows which slow modules importing tilewise brings in.
PROGRAM = """
import runpy, sys, torch
known = {*sys.modules}
import tilewise
slow = {"torch.distributed.tensor", "torch.utils.flop_counter", "torch._dynamo", "triton"}
print("imported:", slow & {*sys.modules} - known)
runpy.run_module("tests.pytorch.ranks", run_name="__main__", alter_sys=True)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.cache
    def launch(device):
        folder = tmp_path_factory.mktemp("ranks")
        path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        # CUDA does not survive a fork.
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        command = [sys.executable, "-c", PROGRAM, str(folder), device]
        environment = os.environ | hidden | {"PYTHONPATH": path}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return done, [json.loads(file.read_text()) for file in folder.glob("*.json")]

    return launch


@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_check_on_every_rank(outcomes, kind):
    done, by_rank = outcomes(kind)
    assert done.returncode == 0 and by_rank and all(by_rank), done.stderr[-4000:]
    failures = {name: told for outcome in by_rank for name, told in outcome.items() if told != "passed"}
    assert not failures, "\n".join(failures.values())


def test_importing_tilewise_imports_no_slow_module(outcomes):
    assert "imported: set()" in outcomes("cpu")[0].stdout
