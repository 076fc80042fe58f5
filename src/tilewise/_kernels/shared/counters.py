"""Counters that a kernel finds at zero and leaves at zero, so that no launch is needed to clear them."""

import functools
import threading

import torch
from torch import Tensor

from tilewise._kernels.shared.tape import recording

MOST_COUNTERS = 256
_FOR_GRAPHS = 1 << 18

# By device, the zeros that no captured launch has taken yet.
_spare: dict[int, Tensor] = {}
_taking = threading.Lock()


def zeroed_counters(device: torch.device, count: int) -> Tensor:
    """At least `count` zeros that no other running kernel uses, up to MOST_COUNTERS."""
    if recording.tape is None:
        return _unused_counters(device, count)
    find = functools.partial(_unused_counters, device, count)
    return recording.tape.obtain(find, find)


def _unused_counters(device: torch.device, count: int) -> Tensor:
    if device.type != "cuda":
        return torch.zeros(count, dtype=torch.int32, device=device)
    if torch._C._cuda_isCurrentStreamCapturing():
        return _counters_of_captured_launch(device, count)
    return _counters_of_stream(device.index, torch._C._cuda_getCurrentRawStream(device.index))


def _counters_of_captured_launch(device: torch.device, count: int) -> Tensor:
    """Graphs captured on one stream may be replayed on several at once, so each launch keeps its own for good."""
    with _taking:
        spare = _spare.get(device.index)
        if spare is not None and len(spare) >= count:
            _spare[device.index] = spare[count:]
            return spare[:count]
    return torch.zeros(count, dtype=torch.int32, device=device)


@functools.cache
def _counters_of_stream(index: int, handle: int) -> Tensor:
    stream = torch.cuda.current_stream(index)
    with _taking:
        if index not in _spare:
            _spare[index] = _lasting_zeros(stream, _FOR_GRAPHS)
    return _lasting_zeros(stream, MOST_COUNTERS)


def _lasting_zeros(stream: torch.cuda.Stream, count: int) -> Tensor:
    made = []

    def allocate() -> None:
        with torch.cuda.stream(stream):
            made.append(torch.zeros(count, dtype=torch.int32, device=stream.device))

    # While torch.compile warms up a CUDA graph, this thread's allocations go to a pool that nothing may outlive.
    elsewhere = threading.Thread(target=allocate)
    # Once the main thread has ended, Python 3.12 starts no more threads.
    if threading.main_thread().is_alive():
        elsewhere.start()
        elsewhere.join()
    if not made:
        allocate()
    return made[0]
