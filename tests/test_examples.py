"""Runs each example small on the CPU, and again with a fault that it must notice."""

import functools
import runpy
from pathlib import Path

import pytest

import tilewise

EXAMPLES = Path(__file__).parents[1] / "examples"
TRAINING = "--steps 30 --context 32 --layers 1 --heads 1 --learning-rate 1e-2"
GENERATION = "--prompt-lengths 1 16 30 --new-tokens 20"
DOCUMENTS = "--steps 50 --batch 4 --tokens 128 --heads 1"
TIMING = "--tokens 32 --heads 4 --layers 1 --new-tokens 3 --rounds 1"


def run(name, arguments):
    return runpy.run_path(str(EXAMPLES / name))["main"]([*arguments.split(), "--device", "cpu"])


def test_training_follows_sdpa_and_learns(capsys):
    assert run("train_gpt.py", TRAINING) == 0
    lines = capsys.readouterr().out.splitlines()
    losses = [float(line.split()[1]) for line in lines[2:12]]
    assert losses[-1] < 0.75 * losses[0]
    assert lines[12].startswith("median step: tilewise")


def test_training_fails_when_attention_sees_the_future(monkeypatch, capsys):
    attention = tilewise.attention
    monkeypatch.setattr(tilewise, "attention", lambda q, k, v, causal: attention(q, k, v, window=(0, 1)))
    assert run("train_gpt.py", TRAINING) == 1
    assert "DIFFER" in capsys.readouterr().out


def test_only_the_bias_learns_packed_documents_and_they_stay_apart(capsys):
    assert run("packed_documents.py", DOCUMENTS) == 0
    lines = capsys.readouterr().out.splitlines()
    (first, _), (with_bias, without) = ([float(x) for x in line.split()[1:]] for line in (lines[2], lines[-3]))
    assert with_bias < 0.1 * first
    assert without > 0.8 * first
    assert lines[-2].endswith("[5]")
    assert lines[-1].startswith("documents stay apart")


def test_packed_documents_fails_when_the_mask_forgets_the_documents(monkeypatch, capsys):
    create = tilewise.create_block_mask
    monkeypatch.setattr(tilewise, "create_block_mask", lambda _, *sizes: create(lambda b, h, q, k: q >= k, *sizes))
    assert run("packed_documents.py", f"{DOCUMENTS} --steps 1") == 1
    assert "LEAK" in capsys.readouterr().out


def test_paged_generation_equals_recomputation(capsys):
    assert run("paged_generation.py", GENERATION) == 0
    assert "tokens equal" in capsys.readouterr().out


def test_paged_generation_fails_when_old_keys_are_lost(monkeypatch):
    monkeypatch.setattr(tilewise, "cached_attention", functools.partial(tilewise.cached_attention, window=(40, 0)))
    assert run("paged_generation.py", GENERATION) == 1


def test_llama_timing_reports_three_workloads(capsys):
    pytest.importorskip("transformers")
    assert run("time_llama.py", TIMING) == 0
    rows = capsys.readouterr().out.splitlines()[-3:]
    assert [row.split()[0] for row in rows] == ["prefill", "training", "generate"]


def test_llama_timing_fails_when_the_logits_differ(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr("tilewise.compat._transformers.layer.attention", lambda q, k, v, **options: q)
    assert run("time_llama.py", TIMING) == 1
