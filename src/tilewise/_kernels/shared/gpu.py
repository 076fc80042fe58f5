"""The facts about a GPU that plans depend on, and a way to plan for a GPU that is not there."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton

INTERPRETED = bool(triton.knobs.runtime.interpret)

# Bytes that one block may use, by compute capability.
_SHARED_MEMORY = {80: 166912, 86: 101376, 87: 166912, 89: 101376, 90: 232448, 100: 232448, 103: 232448, 120: 101376}
KNOWN_CAPABILITIES = tuple(_SHARED_MEMORY)


class Gpu(NamedTuple):
    name: str
    capability: int
    processors: int
    shared_memory: int
    l2_bytes: int
    present: bool = True


_pretended: list[Gpu] = []


def gpu_of(device: torch.device) -> Gpu | None:
    """The NVIDIA GPU that would run a kernel on this device's tensors."""
    if _pretended:
        return _pretended[-1]
    if device.type == "cuda" and torch.version.hip is None:
        return _real_gpu(device.index)
    if device.type == "cpu" and INTERPRETED:
        return Gpu("interpreter", 89, 4, _SHARED_MEMORY[89], 1 << 20)
    return None


@contextlib.contextmanager
def pretend(capability: int, processors: int = 132) -> Iterator[None]:
    """Plans made inside are for this GPU, whatever their tensors' device. They compile their kernels and run none."""
    _pretended.append(Gpu(f"sm_{capability}", capability, processors, _SHARED_MEMORY[capability], 50 << 20, False))
    try:
        yield
    finally:
        _pretended.pop()


def required_gpu(device: torch.device) -> Gpu:
    gpu = gpu_of(device)
    assert gpu is not None, "a kernel backend accepted a device that it cannot run on"
    return gpu


@functools.cache
def _real_gpu(index: int) -> Gpu:
    found = torch.cuda.get_device_properties(index)
    capability = 10 * found.major + found.minor
    shared_memory = found.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return Gpu(found.name, capability, found.multi_processor_count, shared_memory, found.L2_cache_size)
