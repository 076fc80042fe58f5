"""The scripts that capture a real model's activations and check attention on them."""

import os
import runpy
from pathlib import Path

import pytest
import torch

import tilewise

SCRIPTS = Path(__file__).parents[2] / "scripts"
# Format version 1, filled with standard normal numbers: one layer, eight tokens, two query heads of 16.
SAMPLE = Path(__file__).with_name("activations_v1.pt")


def check(path):
    return runpy.run_path(str(SCRIPTS / "check_activations.py"))["main"]([str(path), "--device", "cpu"])


def test_version_1_opens_and_passes(capsys):
    assert check(SAMPLE) == 0
    lines = capsys.readouterr().out.splitlines()
    assert sum(" torch " in line and line.endswith("ok") for line in lines) == 2
    output_rms, bfloat16, *fp8 = map(float, lines[-1].split()[1:])
    assert len(fp8) == 4
    assert all(0 < bfloat16 < error < output_rms for error in fp8)


def test_a_wrong_result_fails(monkeypatch, capsys):
    attention = tilewise.attention
    monkeypatch.setattr(tilewise, "attention", lambda *qkv, **options: attention(*qkv, **options) * 1.1)
    assert check(SAMPLE) == 1
    assert "OVER" in capsys.readouterr().out


def test_another_version_is_refused(tmp_path):
    torch.save({"format_version": 2}, tmp_path / "newer.pt")
    with pytest.raises(SystemExit, match="format version 2"):
        check(tmp_path / "newer.pt")


def changed(**fields):
    saved = torch.load(SAMPLE)
    return saved | {"layers": {number: layer | fields for number, layer in saved["layers"].items()}}


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda path: None, "cannot be read"),
        (Path.mkdir, "cannot be read"),
        (Path.touch, "is empty, cut short"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:-100]), "is empty, cut short"),
        (lambda path: (path.touch(), os.truncate(path, (8 << 30) + 1)), "limit of 8 GiB"),
        (lambda path: torch.save({"format_version": 1, "model": "m", "layers": {}}, path), "has no layers"),
        (lambda path: torch.save(changed(k=None), path), "not contiguous tensors"),
        (lambda path: torch.save(changed(q=torch.ones(1).expand(1, 2, 10**9, 16)), path), "not contiguous tensors"),
        (lambda path: torch.save(changed(**dict.fromkeys("qkv", torch.ones(1, 1, 70_000, 1))), path), "the limit"),
        (lambda path: torch.save(changed(v=torch.ones(1, 1, 3, 16).half()), path), "attention refuses"),
    ],
)
def test_a_damaged_file_gets_one_line(tmp_path, make, words):
    make(tmp_path / "saved.pt")
    with pytest.raises(SystemExit, match=words):
        check(tmp_path / "saved.pt")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [("old.pt --text absent.txt", "cannot read absent.txt"), ("old.pt --text old.pt", "not UTF-8"), (".", "a folder")],
)
def test_a_capture_refuses_a_bad_path_before_it_loads_a_model(tmp_path, monkeypatch, arguments, words):
    pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    Path("old.pt").write_bytes(b"\xff")
    with pytest.raises(SystemExit, match=words):
        runpy.run_path(str(SCRIPTS / "capture_activations.py"))["main"](arguments.split())
    assert Path("old.pt").read_bytes() == b"\xff"


@pytest.mark.pretrained
def test_a_fresh_capture_passes(tmp_path):
    pytest.importorskip("transformers")
    capture = runpy.run_path(str(SCRIPTS / "capture_activations.py"))["main"]
    capture([str(tmp_path / "fresh.pt"), "--tokens", "32", "--layers", "3"])
    assert torch.load(tmp_path / "fresh.pt")["layers"][3]["k"].shape == (1, 3, 32, 64)
    assert check(tmp_path / "fresh.pt") == 0
