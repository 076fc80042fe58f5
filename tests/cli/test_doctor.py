import json
from pathlib import Path

import pytest

import tilewise as library
from tests.cli.commands import without_gpu
from tilewise._tools.cli import doctor


@without_gpu
def test_each_backend_is_checked_or_has_its_reason(tilewise):
    status, out, _ = tilewise("doctor --json")
    result = json.loads(out)
    hopper, *others = result["backends"]
    assert (status, result["environment"]["tilewise"]) == (0, library.__version__)
    assert hopper["status"] == "unavailable"
    assert hopper["detail"] == "the tensors are on cpu, and it needs a Hopper GPU (sm_90)"
    assert [(row["status"], len(row["errors"])) for row in others] == [("works", 2)] * 2


@pytest.mark.hopper
def test_every_backend_works_on_hopper(tilewise):
    status, out, _ = tilewise("doctor --json")
    assert (status, [row["status"] for row in json.loads(out)["backends"]]) == (0, ["works"] * 3)


@pytest.fixture
def only_torch(monkeypatch):
    monkeypatch.setattr(doctor, "BACKENDS", ["torch"])


def test_a_wrong_gradient_fails_it(tilewise, only_torch, monkeypatch):
    right = library.attention
    monkeypatch.setattr(library, "attention", lambda q, k, v, **options: right(q, 2 * k - k.detach(), v, **options))
    status, out, err = tilewise("doctor")
    assert status == 1
    assert "FAILED" in out
    assert "dk is off by" in err


def test_a_damaged_file_of_tiles_fails_it(tilewise, only_torch):
    Path("tiles.json").write_text("{")
    status, _, err = tilewise("doctor")
    assert status == 1
    assert "tiles.json is ignored: it is not JSON" in err
