import shlex

import pytest

from tilewise import _dispatch
from tilewise.__main__ import main


@pytest.fixture
def tilewise(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder, and returns its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TILEWISE_TILES", str(tmp_path / "tiles.json"))
    monkeypatch.syspath_prepend(tmp_path)
    yield lambda line: (main(shlex.split(line)), *capsys.readouterr())
    _dispatch.forget_plans()
