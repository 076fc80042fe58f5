"""DTensors and torch's context parallelism, in real processes: four on the CPU, or one on a GPU."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.pytorch.ranks import CHECKS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    @functools.cache
    def launch(device):
        folder = tmp_path_factory.mktemp("ranks")
        path = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
        # CUDA does not survive a fork.
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
        command = [sys.executable, "-m", "tests.pytorch.ranks", str(folder), device]
        environment = os.environ | hidden | {"PYTHONPATH": path}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        return done, [json.loads(file.read_text()) for file in folder.glob("*.json")]

    return launch


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
@pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_on_every_rank(outcomes, kind, name):
    done, by_rank = outcomes(kind)
    assert done.returncode == 0 and by_rank, done.stderr[-4000:]
    for outcome in by_rank:
        assert outcome[name] == "passed", outcome[name]
