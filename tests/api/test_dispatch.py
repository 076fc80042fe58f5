"""Which backend takes a call, and what `explain` says about it."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import tilewise
from tests.support.backends import CPU, CUDA, Backend
from tests.support.memory import GuardBands, assert_same_bits
from tests.support.oracle import compare
from tilewise import _dispatch
from tilewise._kernels import BuildError, table


def test_explain_names_the_backend_insisted_on(backend):
    explanation = tilewise.explain(*backend.qkv(200), backend=backend.name)
    assert (explanation.backend, explanation.passed_over) == (backend.name, {})
    assert str(explanation) == f"{backend.name}: {explanation.kernel}"


def test_explain_gives_a_reason_for_each_backend_passed_over():
    explanation = tilewise.explain(*Backend(None, CPU).qkv(20))
    assert (explanation.backend, list(explanation.passed_over)) == ("torch", ["hopper", "triton"])
    for name, reason in explanation.passed_over.items():
        assert reason
        assert f"not {name}: {reason}" in str(explanation).splitlines()


def test_explain_draws_no_random_numbers():
    qkv, state = Backend(None, CPU).qkv(20), torch.get_rng_state()
    tilewise.explain(*qkv, dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.hopper
def test_choices_on_hopper():
    gpu = Backend(None, CUDA)
    q, k, v = gpu.qkv(200)
    slopes = torch.ones(2, device=CUDA)
    calls = {
        "plain": ("hopper", (q, k, v), {}),
        "score options": (
            "hopper",
            (q, k, v),
            {"window": (9, 0), "softcap": 5, "alibi_slopes": slopes, "sinks": slopes},
        ),
        "two head dims": ("hopper", gpu.qkv(200, heads=4, kv_heads=1, dim=192, v_dim=128), {}),
        "one query": ("triton", (q[:, :, :1], k, v), {}),
        "mask": ("hopper", (q, k, v), {"mask": torch.ones(200, dtype=torch.bool, device=CUDA)}),
        "bias": ("hopper", (q, k, v), {"bias": gpu.normal(200)}),
        "dropout": ("hopper", (q, k, v), {"dropout_p": 0.1}),
        "float32": ("triton", (q.float(), k.float(), v.float()), {}),
        "head dim 512": ("triton", gpu.qkv(200, dim=512), {}),
        "unaligned": ("triton", (GuardBands().place(q, misalign=1), k, v), {}),
        "float64": ("torch", (q.double(), k.double(), v.double()), {}),
    }
    chosen = {name: tilewise.explain(*qkv, **options).backend for name, (_, qkv, options) in calls.items()}
    assert chosen == {name: call[0] for name, call in calls.items()}
    assert_same_bits(tilewise.attention(q, k, v), tilewise.attention(q, k, v, backend="hopper"))


@pytest.fixture
def no_plans_or_warnings_yet():
    _dispatch.forget_plans()
    _dispatch.warn_once.cache_clear()
    yield
    _dispatch.forget_plans()


@pytest.mark.parametrize("name", table.BACKENDS)
def test_an_option_that_no_kernel_claims_is_refused(name, monkeypatch, device):
    backend = table.load_backend(name)
    unclaiming = table.Backend(
        [kernel._replace(takes=kernel.takes - {"softcap"}, suits=lambda *call: True) for kernel in backend.kernels]
    )
    monkeypatch.setattr(table, "load_backend", lambda _: unclaiming)
    with pytest.raises(ValueError, match="it does not take softcap"):
        tilewise.explain(*Backend(None, device).qkv(40), softcap=3.0, backend=name)


def _warnings_of_two_calls(q, k, v):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for queries in (q, q[:, :, 1:]):
            compare({"out": tilewise.attention(queries, k, v)}, queries, k, v)
    return [str(warning.message) for warning in caught if "tilewise" in str(warning.message)]


@pytest.mark.gpu
@pytest.mark.usefixtures("no_plans_or_warnings_yet")
def test_the_slow_backend_on_a_gpu_warns_once():
    (message,) = _warnings_of_two_calls(*Backend(None, CUDA).qkv(20, dtype=torch.float64))
    assert "slow `torch` backend" in message


def _give_up(tensors):
    raise BuildError("the compiler gave up")


@pytest.mark.usefixtures("no_plans_or_warnings_yet")
def test_a_hopper_kernel_that_does_not_build_warns_once_and_is_replaced(monkeypatch, device):
    load = table.load_backend
    unbuildable = table.Backend([table.Kernel("forward", -1, frozenset({"backend"}), lambda *call: _give_up)])
    monkeypatch.setattr(table, "load_backend", lambda name: unbuildable if name == "hopper" else load(name))
    qkv = Backend(None, device).qkv(40)
    (message,) = _warnings_of_two_calls(*qkv)
    assert "the compiler gave up" in message
    with pytest.raises(BuildError):
        tilewise.attention(*qkv, backend="hopper")


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, tilewise

q = torch.randn(1, 2, 8, 16, requires_grad=True)
out = tilewise.attention(q, q, q, causal=True)
torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True))
out.sum().backward()
tilewise.quantize_fp8(q.detach())
print(tilewise.explain(q, q, q))
"""


def test_works_without_triton():
    environment = os.environ | {"PYTHONPATH": str(Path(tilewise.__file__).parents[1])}
    done = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "not triton: it needs Triton 3.6 or later" in done.stdout
