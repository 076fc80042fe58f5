import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cli.commands import BENCH_SAMPLE, TINY
from tilewise.__main__ import main
from tilewise._tools.cli.app import app


@pytest.fixture
def tilewise(capsys, monkeypatch, tmp_path):
    """Runs a command line on the CPU, in an empty folder that holds sample.json."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    Path("sample.json").write_text(BENCH_SAMPLE.read_text())
    return lambda line: (main(shlex.split(line)), *capsys.readouterr())


def test_the_default_is_a_small_headline_suite_and_says_so(tilewise):
    status, out, err = tilewise("bench --check-only")
    assert status == 0
    assert "no CUDA GPU" in err
    assert "[6/6" in err
    assert out.count("checked") == 12


def test_flags_sweep_and_json_is_all_of_stdout(tilewise):
    status, out, _ = tilewise(f"bench {TINY} --seq 16,32 --full --contenders -sdpa,+textbook --json --out run.json")
    result = json.loads(out)
    assert status == 0
    assert result == json.loads(Path("run.json").read_text())
    assert [record["name"] for record in result["records"]] == ["1×2×16×16 bf16", "1×2×32×16 bf16"]
    assert all(list(record["outcomes"]) == ["tilewise", "textbook"] for record in result["records"])


def test_a_sustained_run_prints_both_modes_and_shows_them_again(tilewise):
    status, out, _ = tilewise(f"bench {TINY} --sustain 0.001 --markdown --out run.json")
    assert status == 0
    for printed in (out, tilewise("bench --show run.json --markdown")[1]):
        assert printed.index("custom, TFLOP/s") < printed.index("custom, sustained, TFLOP/s")


def test_a_latent_shape_is_timed_and_a_peer_without_latent_attention_says_so(tilewise):
    status, out, _ = tilewise("bench --cached --heads 2 --kv-heads 1 --seq 32 --dim 576 --v-dim 512 --runs 1 --json")
    (record,) = json.loads(out)["records"]
    assert (status, record["name"], record["unit"]) == (0, "2×2/1×1→32×576/512 bf16 cached", "GB/s")
    assert record["outcomes"]["tilewise"]["rate"] > 0
    assert record["outcomes"]["sdpa"]["status"] == "cannot run"


def test_jobs_compile_before_anything_is_measured(tilewise):
    status, out, err = tilewise(f"bench {TINY} --seq 16,32 --step training --jobs 2 --json")
    assert status == 0
    assert err.index("tilewise on 1×2×16×16 bf16 causal training and 1 more") < err.index("[1/2")
    assert all(record["outcomes"]["tilewise"]["ms"] for record in json.loads(out)["records"])


def test_a_users_function_is_timed_if_right_and_fails_the_run_if_wrong(tilewise):
    Path("my_kernels.py").write_text("from tilewise import attention as right\nwrong = lambda q, k, v, causal: v\n")
    status, out, _ = tilewise(f"bench {TINY} --contenders my_kernels:right")
    assert status == 0
    assert re.search(r"my_kernels:right .*\d×", out)
    status, _, err = tilewise(f"bench {TINY} --contenders my_kernels.py:wrong")
    assert status == 1
    assert err.splitlines()[-1].startswith("error: my_kernels.py:wrong on 1×2×32×16")


def test_a_wrong_result_of_ours_fails_the_run(tilewise, monkeypatch):
    monkeypatch.setattr("tilewise.attention", lambda q, k, v, **options: v)
    status, out, _ = tilewise(f"bench {TINY}")
    assert status == 1
    assert "tilewise, wrong: a row of out is off" in out


def test_an_interrupted_run_keeps_what_it_measured(tilewise):
    Path("stop.py").write_text(
        "import tilewise\ndef at_32(q, k, v, causal):\n    if q.shape[2] == 32:\n        raise KeyboardInterrupt\n"
        "    return tilewise.attention(q, k, v, causal=causal)\n"
    )
    assert tilewise(f"bench {TINY} --seq 16,32 --contenders stop.py:at_32 --out run.json")[0] == 130
    _, out, _ = tilewise("bench --show run.json")
    assert "cut short" in out
    assert "1×2×16×16" in out


def test_values_may_have_spaces_and_capitals(tilewise):
    status, out, _ = tilewise(
        f"bench {TINY} --dtype 'bf16, FP16' --step ' Forward,' --seq '16, 32,' --check-only --json"
    )
    assert status == 0
    assert [record["name"] for record in json.loads(out)["records"]] == [
        f"1×2×{length}×16 {dtype} causal" for length in (16, 32) for dtype in ("bf16", "fp16")
    ]


def test_a_ratio_is_printed_once(tilewise):
    assert tilewise("bench headline --show sample.json")[1].count("0.207×") == 1


def test_conclusions_are_drawn_from_a_gpus_times_only(tilewise):
    Path("gpu.json").write_text(BENCH_SAMPLE.read_text().replace('"CPU"', '"a GPU"'))
    on_cpu, on_gpu = (tilewise(f"bench --show {name}.json")[1] for name in ("sample", "gpu"))
    for finding in ("geometric mean", "the time of tilewise", "the time of 2×2×128×64"):
        assert (finding in on_cpu, finding in on_gpu) == (False, True)
    assert ("times are noisy" in on_cpu, "times are noisy" in on_gpu) == (True, False)


def test_help_has_every_summary_whole(tilewise):
    shown = " ".join(tilewise("--help")[1].split())
    assert len(app.registered_commands) == 7
    for command in app.registered_commands:
        assert command.callback.__doc__.splitlines()[0] in shown


def test_show_prints_the_named_suite_as_markdown(tilewise):
    status, out, _ = tilewise("bench fp8 --show sample.json --markdown")
    assert status == 0
    assert "| workload | tilewise | tilewise, with quantising | tilewise, bf16 | SDPA |" in out
    assert "headline" not in out


def test_plot_keeps_different_cards_apart(tilewise):
    Path("other.json").write_text(BENCH_SAMPLE.read_text().replace('"CPU"', '"another card"'))
    status, out, _ = tilewise("plot sample.json other.json sample.json --suite 'headline, ' --json")
    assert status == 0
    assert json.loads(out) == {"plots": ["plots/headline.png", "plots/headline-2.png"]}
    assert Path("plots/headline-2.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("bench --fast", "--fast"),
        ("bench --runs 0", "--runs"),
        ("bench --jobs 0", "--jobs"),
        ("bench nothing", "no suite named 'nothing'"),
        ("bench --seq long", "--seq is 'long'"),
        ("bench --seq 0", "--seq is 0"),
        ("bench --seq 1,024", "--seq is '1,024'"),
        ("bench --dtype ,", "--dtype is ','"),
        ("bench --rest-ms nan", "--rest-ms"),
        ("bench --sustain nan", "--sustain"),
        ("bench --sustain 601", "--sustain"),
        ("bench --show sample.json --sustain 0", "runs nothing"),
        ("bench --batch 1000000000", "batch is 1000000000; it must be from 1 to 16777216"),
        (
            "bench " + " ".join(f"--{flag} 1,2,3,4,5,6" for flag in ("batch", "heads", "seq", "dim", "v-dim")),
            "limit is 5000",
        ),
        ("bench --out .", "it is a folder"),
        ("bench --heads 6 --kv-heads 4", "must divide"),
        ("bench --dim 600", "at most 512"),
        ("bench --dtype int8", "dtype is 'int8'"),
        ("bench --cached --step backward", "forward only"),
        ("bench --contenders nobody", "no contender named 'nobody'"),
        ("bench --contenders -tilewise", "cannot be left out"),
        ("bench --contenders no_such_module:f", "cannot import no_such_module"),
        ("bench --contenders json:nothing", "no function named 'nothing'"),
        ("bench --out sample.json/run.json", "cannot write"),
        ("bench --show missing.json", "cannot read missing.json"),
        ("bench --show sample.json --seq 8", "runs nothing"),
        ("bench sweep --show sample.json", "no suite named 'sweep'"),
        ("plot", "Missing argument"),
        ("plot .", "cannot read"),
        ("plot sample.json --suite sweep", "no times for 'sweep'"),
        ("plot sample.json --out sample.json", "cannot write"),
    ],
)
def test_a_mistake_gets_one_line(tilewise, line, message):
    status, out, err = tilewise(line)
    (error,) = [text for text in err.splitlines() if not text.startswith(("[", "There is no CUDA GPU"))]
    assert (status != 0, out) == (True, "")
    assert error.startswith("error: ")
    assert message in error


def test_a_missing_extra_is_named(tilewise, monkeypatch):
    monkeypatch.setitem(sys.modules, "typer", None)
    assert tilewise("bench") == (1, "", "error: the command line needs typer; pip install 'tilewise[cli]'\n")


def test_help_needs_neither_triton_nor_matplotlib():
    script = "import sys, runpy; sys.modules.update(triton=None, matplotlib=None)\n"
    script += "runpy.run_module('tilewise', run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script, "bench", "--help"]
    assert "--check-only" in subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
