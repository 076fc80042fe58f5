"""The key sweep's spare warps, which prepare the rows of later heads and cast the sums of earlier ones."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

from tests.support.backends import CPU_BACKENDS, CUDA, HAS_GPU, Backend, entered
from tests.support.oracle import check_dense
from tilewise import _dispatch
from tilewise._kernels.sm90.backward import chores

_ON_GPU = pytest.param(Backend("hopper", CUDA), id="hopper", marks=pytest.mark.hopper)
_EMULATED = pytest.param(CPU_BACKENDS.get("emulated"), id="emulated", marks=pytest.mark.simulated)


@pytest.fixture(params=[_ON_GPU if HAS_GPU else _EMULATED])
def hopper(request):
    yield from entered(request.param)


@contextlib.contextmanager
def recorded_progress():
    """Also lets sequences of any length have chores."""
    made, progress = [], chores.Progress

    def record(*fields):
        made.append(progress(*fields))
        return made[-1]

    with (
        mock.patch.multiple(chores, _LEAST_KEYS_SEEN=0, Progress=record),
        mock.patch.object(_dispatch, "_plans", {}),
    ):
        yield made


@pytest.mark.parametrize(
    ("lengths", "sizes", "options"),
    [
        pytest.param((150, 260), {"dim": 64}, {"causal": True}, id="grouped heads"),
        pytest.param(
            (300, 500), {"dim": 72, "v_dim": 128}, {"window": (200, 0)}, id="idle tiles", marks=pytest.mark.hopper
        ),
    ],
)
def test_gradients(hopper, lengths, sizes, options):
    lengths, kv_heads = [length * hopper.size(1, 5) for length in lengths], hopper.size(3, 64)
    q, k, v = hopper.qkv(*lengths, batch=2, heads=kv_heads * (1 + ("causal" in options)), kv_heads=kv_heads, **sizes)
    with recorded_progress() as made:
        check_dense(hopper, q.transpose(1, 2).contiguous().transpose(1, 2), k, v, **options)
    assert made[-1].done.sum() > 0, "no program cast a piece"


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 128])
def test_sweeps_that_share_the_processors_do_not_wait_for_each_other(dim):
    backend = Backend("hopper", CUDA)
    qkv = [x.requires_grad_() for x in backend.qkv(4096, batch=2, heads=16, dim=dim)]
    d_out = torch.randn_like(qkv[0])
    attend = functools.partial(backend.attention, *qkv, causal=True)
    expected, found = torch.autograd.grad(attend(deterministic=True), qkv, d_out), []
    streams = [torch.cuda.Stream(priority=-(index % 2)) for index in range(4)]
    torch.cuda.synchronize()
    for stream in streams * 8:
        with torch.cuda.stream(stream):
            found.append(torch.autograd.grad(attend(), qkv, d_out))
    torch.cuda.synchronize()
    for gradients in found:
        for gradient, exact in zip(gradients, expected, strict=True):
            assert ((gradient - exact).norm(dim=3) <= 0.01 * exact.norm(dim=3) + 1e-3).all()
