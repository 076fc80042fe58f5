"""Skips the tests that this machine has no GPU for, and runs the portable kernels in Triton's interpreter instead."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and torch.cuda.get_device_capability() == (9, 0)

# A developer's own tuned tiles stay out of the tests.
os.environ["TILEWISE_TILES"] = os.path.join(os.devnull, "tiles.json")

if not HAS_GPU:
    # Triton reads this when a kernel is defined, so it is set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    from tests.support.interpreter import skip_repeated_set_up

    skip_repeated_set_up()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("hopper") and not HAS_HOPPER:
            item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
