import json
import os
import subprocess
import sys

import pytest

from tests.cli.commands import assert_one_line

# Imported first, or the command would turn the interpreter off for every later test.
pytest.importorskip("triton")

# One is starved of registers, so its loop spills. The other calls printf, which makes ptxas serialise its wgmma.
OWN_KERNEL = """
import triton
import triton.language as tl

@triton.jit
def starved(x, steps):
    places = tl.arange(0, 8192)
    total = tl.load(x + places).to(tl.float32)
    for step in range(steps):
        total = total * total + tl.load(x + step).to(tl.float32)
    tl.store(x + places, total)

@triton.jit
def talkative(x, steps):
    places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
    total = tl.zeros([64, 64], tl.float32)
    for step in range(steps):
        tile = tl.load(x + places + step)
        total = tl.dot(tile, tile, total)
        tl.device_print("step", step)
    tl.store(x + places, total)

def attend(q, k, v, causal):
    talkative[(1,)](q, 100)
    starved[(1,)](q, 100, maxnreg=32)
"""


def inspect(line):
    """In another process, because this one may have imported Triton as an interpreter."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "1"}
    command = [sys.executable, "-m", "tilewise", "inspect", *line.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_kernel_behind_a_call_on_another_gpu():
    (kernel,) = json.loads(inspect("--arch 80 --shape 1,2,512,16 --show ptx --show sass --json"))["kernels"]
    assert (kernel["name"], kernel["wgmma_serialised"]) == ("forward_kernel", None)
    assert 16 < kernel["registers"] <= 255
    assert kernel["shared_bytes"] > 0
    assert all(loop["tensor_core_instructions"] == loop["mix"]["HMMA"] for loop in kernel["hot_loops"])
    assert kernel["hot_loops"]
    assert ".target sm_80" in kernel["listings"]["ptx"]
    assert "HMMA" in kernel["listings"]["sass"]


def test_spills_and_serialised_products_in_a_users_kernels_are_found(tmp_path):
    (tmp_path / "own.py").write_text(OWN_KERNEL)
    lines = inspect(f"{tmp_path}/own.py:attend --shape 1,1,512,16").splitlines()
    _, _, registers, _, spilled, reloaded = next(line for line in lines if line.startswith("starved ")).split()
    assert (int(registers), int(spilled) > 0, int(reloaded) > 0) == (32, True, True)
    assert any(int(line.split()[-2]) > 0 for line in lines if line.endswith(" spills"))
    assert [line.split(":")[0] for line in lines if "serialized" in line] == ["talkative"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("textbook", "plain PyTorch"),
        ("flash", "nothing is named"),
        ("--arch 75", "--arch is 75"),
        ("exp2 --backward", "no backward pass"),
        ("exp2 --window 0", "exp2 takes no window"),
        ("exp2 --dtype fp32", "does not take fp32"),
        ("tma_depth_2 --arch 80", "does not run on sm_80"),
        ("--show cubin", "--show"),
    ],
)
def test_a_bad_line(tilewise, line, words):
    assert_one_line(tilewise(f"inspect {line}"), words)
