"""Times functions side by side, in interleaved rounds, so that clocks and heat treat them alike."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Function = Callable[[], object]

ROUNDS = 3
BUDGET_MS = 12.0
REST_S = 0.01
SUSTAINED_S = 2.0
# A card that has been at its power limit may stay slow for a moment, into the next workload's rounds.
_RECOVERY_S = 1.0
CALLS_PER_GRAPH = 8
# The driver queues about a thousand launches. Past that the host waits for the GPU, and host time is not its own.
_MAX_CALLS = 200
_SHORTEST_MS = 1e-4


@dataclass(frozen=True)
class Timer:
    """Runs one round when called, and returns the milliseconds that a call took. A step may replay several calls."""

    step: Function
    clock: Callable[[Function, int], float]
    calls_per_step: int
    steps_per_round: int

    def __call__(self) -> float:
        # An untimed step keeps the GPU busy while the first timed one is launched. A long step does not need it.
        if self.steps_per_round > 1:
            self.step()
        return self.clock(self.step, self.steps_per_round) / self.calls_per_step

    def sustained(self, seconds: float) -> float:
        """Runs for about this long. The first half is not timed, since the clocks are still settling."""
        half = math.ceil(seconds * 1e3 / 2 / max(self() * self.calls_per_step, _SHORTEST_MS))
        for _ in range(half):
            self.step()
        return self.clock(self.step, half) / self.calls_per_step


def race(functions: Mapping[str, Function], device: torch.device | str, *, rest_s: float = REST_S) -> dict[str, float]:
    """Median milliseconds a call, by name."""
    return interleave({name: timer(function, device) for name, function in functions.items()}, rest_s=rest_s)


def interleave(
    timers: Mapping[str, Callable[[], float]], *, rounds: int = ROUNDS, rest_s: float = REST_S, first: int = 0
) -> dict[str, float]:
    """Each timer's median. Every round starts one name later, from `first`, so that none always runs coolest."""
    names = list(timers)
    seen: dict[str, list[float]] = {name: [] for name in names}
    for start in range(first, first + rounds):
        for place in range(len(names)):
            name = names[(start + place) % len(names)]
            time.sleep(rest_s)
            seen[name].append(timers[name]())
    return {name: statistics.median(times) for name, times in seen.items()}


def sustain(timers: Mapping[str, Timer], seconds: float) -> dict[str, list[float]]:
    """Each timer's two turns, with no rest between any. The order is mirrored, so a warming card costs all alike."""
    seen: dict[str, list[float]] = {name: [] for name in timers}
    for name in (*seen, *reversed(seen)):
        seen[name].append(timers[name].sustained(seconds))
    time.sleep(min(seconds, _RECOVERY_S))
    return seen


def timer(
    function: Function,
    device: torch.device | str,
    *,
    budget_ms: float = BUDGET_MS,
    graph_calls: int = 0,
    host: bool = False,
) -> Timer:
    """Warms a function up, and fits a round to the budget.

    On a GPU, `graph_calls` captures that many calls in a CUDA graph and times its replay, and `host` times how long
    the calls take to return, not to finish.
    """
    on_gpu = torch.device(device).type == "cuda"
    clock = _wall_ms if not on_gpu else _host_ms if host else _gpu_ms
    function()
    calls_per_step = 1
    if on_gpu and graph_calls:
        function, calls_per_step = _capture(function, graph_calls).replay, graph_calls
        function()
    step_ms = max(clock(function, 1), _SHORTEST_MS)
    return Timer(function, clock, calls_per_step, min(math.ceil(budget_ms / step_ms), _MAX_CALLS))


@functools.cache
def _capture_stream(device_index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device_index)


def _capture(function: Function, calls: int) -> torch.cuda.CUDAGraph:
    """Unlike `torch.cuda.graph`, this restores the stream when a function cannot be captured."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream(torch.cuda.current_device())):
        function()
        torch.cuda.synchronize()
        graph.capture_begin()
        try:
            for _ in range(calls):
                function()
        finally:
            graph.capture_end()
    return graph


def _gpu_ms(function: Function, calls: int) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(calls):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def _wall_ms(function: Function, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return (time.perf_counter() - start) * 1e3 / calls


def _host_ms(function: Function, calls: int) -> float:
    torch.cuda.synchronize()
    elapsed = _wall_ms(function, calls)
    torch.cuda.synchronize()
    return elapsed
