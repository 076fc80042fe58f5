"""DTensors and torch's context parallelism, in real processes: four on the CPU, or one on a GPU."""

import functools
import json

import pytest

from tests.support.workers import run_worker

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
        done = run_worker(["-c", PROGRAM, str(folder), device], device)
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
