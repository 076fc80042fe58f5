"""Runs one case: checks every contender, then times the right ones side by side."""

import contextlib
import copy
import functools
import itertools
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewise._tools.bench import records, timing
from tilewise._tools.bench.checking import SEED, Truth
from tilewise._tools.bench.contenders import OURS, Contender
from tilewise._tools.bench.contenders.call import Call, Unsupported
from tilewise._tools.bench.errors import UserError, one_line
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.records import Outcome, Record
from tilewise._tools.bench.suites import Case
from tilewise._tools.bench.workloads import Workload

_SDPA_NAMES = ("sdpa", "flash", "cudnn")
_FP16_SDPA_LIMIT = 1e-2
# Below this a kernel can end before the next is launched, and its time would be the host's.
_GRAPH_BELOW_FLOPS = 2e11
_GRAPH_CALLS = 4
_L2_MULTIPLE = 4
_MAX_CACHE_COPIES = 128


@dataclass(frozen=True)
class Settings:
    """With no runs, results are only checked."""

    device: torch.device
    runs: int = 3
    rest_s: float = timing.REST_S


def measure(case: Case, contenders: Sequence[Contender], settings: Settings) -> Record:
    outcomes = {contender.name: Outcome(peer=contender.peer) for contender in contenders}
    versus = None if case.versus is None else str(case.versus)
    record = Record(case.suite, case.workload, outcomes, versus, case.paper_tflops)
    shared = Outcome()
    with _recording_failure(shared, str(case.workload), settings.device):
        inputs = Inputs(case.workload, settings.device)
        if case.workload.pattern:
            record.visible_scores = inputs.visible_scores()
        calls = _check(record, inputs, contenders)
        if settings.runs:
            _time(record, inputs, calls, settings, case.sustained_s)
    if shared.status != records.OK:
        for outcome in outcomes.values():
            outcome.status, outcome.reason, outcome.ms, outcome.sustained_ms = shared.status, shared.reason, [], []
    return record


def run_once(workload: Workload, contender: Contender, device: torch.device) -> None:
    """Has a contender compile its kernels. A failure is left for `measure` to meet again and record."""
    with _recording_failure(Outcome(peer=contender.peer), f"{contender.name} on {workload}", device):
        inputs = Inputs(workload, device)
        _results(contender.call_on(inputs), None if workload.step == "forward" else inputs.d_out)


def read_bandwidth(device: torch.device) -> float:
    """GB/s of the fastest of a few reductions over a buffer far larger than L2."""
    free, _ = torch.cuda.mem_get_info(device)
    buffer = torch.rand(min(1 << 15, free >> 18), 1 << 14, device=device)
    reductions = {str(row): functools.partial(buffer.view(-1, row).sum, 1) for row in (2048, 1 << 14, buffer.numel())}
    return buffer.nbytes / min(timing.race(reductions, device).values()) / 1e6


def _check(record: Record, inputs: Inputs, contenders: Sequence[Contender]) -> dict[str, Call]:
    """The calls that gave right results."""
    truth, calls, our_output = Truth(inputs), {}, None
    # So that a fault in making these is not laid to the first contender.
    _synchronize(inputs.device)
    # A peer draws a dropout mask of its own, so it is checked with dropout off.
    for_peers, peers_truth = inputs, truth
    if inputs.dropout_p:
        for_peers = copy.copy(inputs)
        for_peers.dropout_p = 0.0
        peers_truth = Truth(for_peers)

    for contender in contenders:
        outcome = record.outcomes[contender.name]
        with _recording_failure(outcome, f"{contender.name} on {record.workload}", inputs.device):
            checked, judge = (for_peers, peers_truth) if contender.peer else (inputs, truth)
            call = contender.call_on(checked)
            outcome.backend, outcome.fp8 = call.backend, call.fp8
            torch.manual_seed(SEED)
            results = _results(call, judge.d_out)
            outcome.error, outcome.reason = judge.judge(results, call.fp8)
            if outcome.reason is not None:
                outcome.status = records.WRONG
                continue
            calls[contender.name] = call if checked is inputs else contender.call_on(inputs)
            if contender.name == OURS:
                our_output = results[0]
            elif contender.name in _SDPA_NAMES and our_output is not None and not inputs.dropout_p:
                record.sdpa_difference = (our_output - results[0]).abs().max().item()

    if record.workload.dtype == "fp16" and (record.sdpa_difference or 0) > _FP16_SDPA_LIMIT:
        ours = record.outcomes[OURS]
        ours.status, ours.reason = records.WRONG, f"the output is {record.sdpa_difference:.2g} from SDPA's"
        del calls[OURS]
    return calls


def _results(call: Call, d_out: Tensor | None) -> list[Tensor]:
    """The output, then any gradients, in (batch, heads, seq, dim)."""
    if d_out is None:
        return [call.layout.from_own(call.function(*call.tensors))]
    leaves = [x.detach().requires_grad_() for x in call.tensors]
    out = call.function(*leaves)
    gradients = torch.autograd.grad(out, leaves, call.layout.to_own(d_out))
    return [call.layout.from_own(x) for x in (out.detach(), *gradients)]


def _time(record: Record, inputs: Inputs, calls: dict[str, Call], settings: Settings, sustained_s: float) -> None:
    workload, device = record.workload, inputs.device
    short = workload.step == "forward" and record.flops < _GRAPH_BELOW_FLOPS and not inputs.dropout_p
    graphed = (short or workload.memory_bound or workload.serves) and not workload.host
    # A graph holds only addresses, so the steps, which own the tensors, are kept to the end.
    steps, timers = {}, {}
    for name, call in calls.items():
        outcome = record.outcomes[name]
        with _recording_failure(outcome, f"{name} on {workload}", device):
            copies = _cache_copies(inputs, call)
            step = steps[name] = _step(call, inputs, copies)
            if device.type == "cuda":
                outcome.peak_bytes, outcome.extra_bytes = _peak_memory(step)
            graph_calls = copies * math.ceil(_GRAPH_CALLS / copies) if graphed else 0
            timers[name] = timing.timer(step, device, graph_calls=graph_calls, host=workload.host)
    for run in range(settings.runs):
        for name, ms in timing.interleave(timers, rest_s=settings.rest_s, first=run * timing.ROUNDS).items():
            record.outcomes[name].ms.append(ms)
    if sustained_s and timers and not workload.host:
        record.sustained_s = sustained_s
        for name, times in timing.sustain(timers, sustained_s).items():
            record.outcomes[name].sustained_ms = times


def _step(call: Call, inputs: Inputs, cache_copies: int) -> timing.Function:
    """What is timed."""
    function, step = call.function, inputs.workload.step
    if step == "forward":
        q, *caches = call.tensors
        turns = itertools.cycle([call.tensors, *((q, *map(torch.clone, caches)) for _ in range(cache_copies - 1))])
        return lambda: function(*next(turns))
    leaves = [x.detach().requires_grad_() for x in call.tensors]
    d_out = call.layout.to_own(inputs.d_out)
    if step == "backward":
        out = function(*leaves)
        return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)

    def forward_and_backward() -> tuple[Tensor, ...]:
        out = function(*leaves)
        return out, *torch.autograd.grad(out, leaves, d_out)

    return forward_and_backward


def _cache_copies(inputs: Inputs, call: Call) -> int:
    """Enough that a cache has left L2 before its turn comes again, as it has after a model's other layers."""
    workload = inputs.workload
    in_a_model = workload.memory_bound or (workload.serves and workload.call == "cached")
    if not in_a_model or workload.host or inputs.device.type != "cuda":
        return 1
    l2_bytes = torch.cuda.get_device_properties(inputs.device).L2_cache_size
    return min(math.ceil(_L2_MULTIPLE * l2_bytes / workload.cache_bytes(call.fp8)), _MAX_CACHE_COPIES)


def _peak_memory(step: timing.Function) -> tuple[int, int]:
    """The most that a warm step asks for, and that less its results. The allocator's rounding is left out."""
    step()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    returned: Any = step()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    results = returned if isinstance(returned, tuple) else (returned,)
    return peak, max(peak - sum(x.nbytes for x in results), 0)


@contextlib.contextmanager
def _recording_failure(outcome: Outcome, who: str, device: torch.device) -> Iterator[None]:
    """Turns an exception into the outcome's status, so that the other contenders and cases still run."""
    # A peer's warnings hold its reason for refusing. Ours are for the user to see.
    with warnings.catch_warnings(record=outcome.peer) as caught:
        if outcome.peer:
            warnings.simplefilter("always")
        try:
            yield
            _synchronize(device)
        except UserError:
            raise
        except Exception as error:
            # Thrown into a generator, it forms a cycle with the frames, and would keep their tensors allocated.
            error.__traceback__ = None
            if isinstance(error, Unsupported):
                outcome.status, outcome.reason = records.UNSUPPORTED, str(error)
            elif isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
                outcome.status = records.OUT_OF_MEMORY
            else:
                outcome.status = records.UNSUPPORTED if outcome.peer else records.FAILED
                outcome.reason = _sdpa_refusal(error, caught or []) or one_line(error, 200 if outcome.peer else 600)
            try:
                _synchronize(device)
            except RuntimeError:
                raise UserError(f"{who} left the GPU unusable, so the run ends here: {one_line(error)}") from error


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _sdpa_refusal(error: Exception, caught: Sequence[warnings.WarningMessage]) -> str | None:
    """SDPA raises only "No available kernel". The cause is among its warnings about every backend."""
    if "No available kernel" not in str(error):
        return None
    texts = [str(warning.message).split(" (Triggered")[0] for warning in caught]
    return next((text for text in texts if "not used because" not in text and "disabled" not in text), None)
