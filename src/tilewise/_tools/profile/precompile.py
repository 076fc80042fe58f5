"""Fills Triton's cache on disk from several processes, so that this one has only to load the kernels."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from concurrent.futures.process import BrokenProcessPool

import torch

from tilewise._tools.bench.pool import compiling_pool

Call = Callable[[], object]

# A CUDA context, and one call's tensors.
_BYTES_PER_WORKER = 2 << 30


@contextlib.contextmanager
def workers(device: torch.device, most: int) -> Iterator[Callable[[Sequence[Call]], None]]:
    """A function that makes each picklable call once, elsewhere. Faults are dropped: the caller meets them again."""
    count = min(most, len(os.sched_getaffinity(0)))
    if device.type == "cuda":
        count = min(count, torch.cuda.mem_get_info(device)[0] // _BYTES_PER_WORKER)
    if count < 2:
        yield lambda calls: None
        return
    with compiling_pool(count) as pool:

        def run_all(calls: Sequence[Call]) -> None:
            with contextlib.suppress(BrokenProcessPool):
                wait([pool.submit(_run, call) for call in calls])

        yield run_all


def _run(call: Call) -> None:
    call()
