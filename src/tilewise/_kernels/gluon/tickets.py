"""The counter from which persistent programs draw their tiles."""

import functools
import threading

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.shared.tape import recording


def ticket_counter(device: torch.device) -> Tensor:
    """A zero that no other running kernel uses. Each launch leaves it at zero again."""
    if recording.tape is None:
        return _unused_counter(device)
    find = functools.partial(_unused_counter, device)
    return recording.tape.obtain(find, find)


def _unused_counter(device: torch.device) -> Tensor:
    # Graphs captured on one stream may be replayed on several at once.
    if device.type != "cuda" or torch._C._cuda_isCurrentStreamCapturing():
        return torch.zeros(1, dtype=torch.int32, device=device)
    return _counter_of_stream(device.index, torch._C._cuda_getCurrentRawStream(device.index))


@functools.cache
def _counter_of_stream(index: int, handle: int) -> Tensor:
    stream, made = torch.cuda.current_stream(index), []

    def allocate() -> None:
        with torch.cuda.stream(stream):
            made.append(torch.zeros(1, dtype=torch.int32, device=stream.device))

    # While torch.compile warms up a CUDA graph, this thread's allocations go to a pool that nothing may outlive.
    elsewhere = threading.Thread(target=allocate)
    # Once the main thread has ended, Python 3.12 starts no more threads.
    if threading.main_thread().is_alive():
        elsewhere.start()
        elsewhere.join()
    if not made:
        allocate()
    return made[0]


@gluon.jit
def next_ticket(counter: gl.tensor, ticket: gl.tensor, total: gl.tensor) -> gl.tensor:
    """The second round is dealt in reverse, since all programs ask for it at once.

    Each later tile draws exactly one ticket, so the last draw of a launch wraps the counter back to zero.
    """
    programs = gl.num_programs(0)
    if ticket < programs:
        following = 2 * programs - 1 - ticket
    else:
        following = 2 * programs + ptx.draw(counter, total - programs - 1)
    return following
