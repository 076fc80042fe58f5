"""The `card` fixture: the sm_80 kernels, on whatever GPU there is or else emulated. Its parameter picks the tiles."""

import contextlib
import functools
from unittest import mock

import pytest
import torch

from tests.emulator import emulated_older_card
from tests.support.backends import CPU, CUDA, HAS_GPU, Backend, entered
from tilewise import _dispatch
from tilewise._kernels.shared import gpu
from tilewise._kernels.sm80 import fit


@contextlib.contextmanager
def _on_this_gpu(capability):
    real = gpu.required_gpu(torch.device("cuda", torch.cuda.current_device()))
    if real.shared_memory < gpu._SHARED_MEMORY[capability]:
        pytest.skip("this GPU has too little shared memory")
    older = real._replace(shared_memory=gpu._SHARED_MEMORY[capability])
    with (
        mock.patch.object(gpu, "_pretended", [older]),
        mock.patch.object(fit, "CAPABILITIES", [real.capability]),
        mock.patch.object(_dispatch, "_plans", {}),
    ):
        yield


@pytest.fixture
def card(request):
    context = functools.partial(_on_this_gpu if HAS_GPU else emulated_older_card, getattr(request, "param", 80))
    yield from entered(Backend("triton", CUDA if HAS_GPU else CPU, context))
