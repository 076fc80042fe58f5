"""Checks and times the rungs. A fault in one is recorded in its row, and the rest go on."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tilewise import ladder
from tilewise._reference import largest_error
from tilewise._tools.bench import results, timing
from tilewise._tools.bench.errors import one_line
from tilewise._tools.forms import COUNT, ERROR, POSITIVE, Nullable, OneOf
from tilewise._tools.judge import Judge
from tilewise._tools.profile import fp8_errors, io_model, precompile
from tilewise._tools.profile.counters import FORM as COUNTERS_FORM
from tilewise._tools.profile.counters import Counters
from tilewise._tools.profile.targets import Job
from tilewise._tools.profile.workload import FORM as WORKLOAD_FORM
from tilewise._tools.profile.workload import DenseWorkload
from tilewise._tools.rounding import Arithmetic
from tilewise.ladder._catalog import CATALOG
from tilewise.ladder._checks import device_refusal, dim_refusal

Row = dict[str, Any]

KIND = "ladder"
VERSION = 1
GPU_SHAPES = ("1,16,8192,16", "2,16,4096,128")
CPU_SHAPES = ("1,2,150,16",)
# Each launches hundreds of kernels, and Nsight Compute would replay every one.
NOT_PROFILED = ("online_softmax", "tiled")

_ROWS_CHECKED = 96
# e4m3 rounds by up to 6%, and q, k, v and the weights all pass through it. On normal input they leave about 5%.
_FP8_RELATIVE_ERROR = 0.1

_ROW = {
    "rung": OneOf(CATALOG),
    "workload": WORKLOAD_FORM,
    "skipped?": str,
    "error?": ERROR,
    "failed?": str,
    "predicted?": {"requested": Nullable(COUNT), "hbm": COUNT},
    "ms?": POSITIVE,
    "counters?": COUNTERS_FORM,
    "profile_failed?": str,
}
_RESULT = {
    "rows": [_ROW],
    "fp8": [{"input": str, "path": str, "exact": POSITIVE, "failed?": str, "output?": ERROR, "error?": ERROR}],
    "ceilings?": {"hbm_gbs": POSITIVE, "fp16_tflops": POSITIVE, "fp32_tflops": POSITIVE},
    "stopped?": str,
}


def load(path: Path) -> results.Document:
    result = results.load(path, KIND, VERSION, _RESULT)
    seen = set()
    for number, job in enumerate(map(job_of, result["rows"])):
        if job in seen or job.workload.queries > job.workload.keys:
            fault = f"repeats {job}" if job in seen else "has more queries than keys"
            raise results.damaged(path, f".rows[{number}] {fault}")
        seen.add(job)
    return result


def plan(names: Sequence[str], workloads: Sequence[DenseWorkload]) -> list[Job]:
    """The decoding rungs run only the last query of each workload."""
    jobs = (
        Job(name, workload.last_query() if CATALOG[name].branch == "decode" else workload)
        for workload in workloads
        for name in ladder.RUNGS
        if name in names
    )
    return list(dict.fromkeys(jobs))


def job_of(row: Row) -> Job:
    return Job(row["rung"], DenseWorkload(**row["workload"]))


def refusal(job: Job, device: torch.device) -> str | None:
    entry = CATALOG[job.target]
    return device_refusal(entry, device) or dim_refusal(entry, job.workload.dim)


def compile_together(jobs: Sequence[Job], device: torch.device) -> None:
    jobs = [job for job in jobs if CATALOG[job.target].needs != "pytorch" and not refusal(job, device)]
    # The production kernels take the longest, so they start first.
    jobs.sort(key=lambda job: CATALOG[job.target].needs != "hopper")
    calls: list[Callable[[], object]] = [partial(_call_once, job, device) for job in jobs]
    if any(job.target == "fp8" for job in jobs):
        calls[:0] = [partial(fp8_errors.spring, fp8_errors.TRAPS[0], path, device) for path in fp8_errors.PATHS]
    with precompile.workers(device, len(calls)) as run_all:
        run_all(calls)


def _call_once(job: Job, device: torch.device) -> None:
    job.bind(device)()


def check(job: Job, device: torch.device) -> Row:
    """Compares a spread of rows, in every head, with float64."""
    row: Row = {"rung": job.target, "workload": job.workload._asdict()}
    if reason := refusal(job, device):
        return row | {"skipped": reason}
    try:
        q, k, v = job.workload.inputs(device)
        rows = torch.linspace(0, q.shape[2] - 1, _ROWS_CHECKED, dtype=torch.float64).long().unique().to(device)
        judge = Judge(q, k, v, causal=job.workload.causal, rows=rows)
        found = ladder.rung(job.target)(q, k, v, job.workload.causal)[:, :, rows]
        row["error"] = largest_error(found, judge.exact["out"])
        if fault := _fault(job, found, judge):
            row["failed"] = f"wrong output: {fault}"
    except Exception as error:
        row["failed"] = one_line(error)
    return row


def _fault(job: Job, found: Tensor, judge: Judge) -> str | None:
    entry, exact = CATALOG[job.target], judge.exact["out"]
    if entry.branch == "fp8":
        error, allowed = ((found - exact).norm() / exact.norm()).item(), _FP8_RELATIVE_ERROR
        return None if error <= allowed else f"an error of {error:.2g}, where {allowed:.2g} is allowed"
    arithmetic = Arithmetic.of(found.dtype, found.device, stores_scores=entry.needs == "pytorch")
    return next(iter(judge.faults({"out": found}, arithmetic)), None)


def passed(row: Row) -> bool:
    return "skipped" not in row and "failed" not in row


def add_times(rows: Sequence[Row], device: torch.device) -> None:
    timers = {}
    for number, row in enumerate(rows):
        # A decoding step is shorter than its launch, so it is timed in a CUDA graph.
        graph_calls = timing.CALLS_PER_GRAPH if CATALOG[row["rung"]].branch == "decode" else 0
        try:
            timers[str(number)] = timing.timer(job_of(row).bind(device), device, graph_calls=graph_calls)
        except Exception as error:
            row["failed"] = one_line(error)
    for name, ms in timing.interleave(timers).items():
        rows[int(name)]["ms"] = ms


def add_predictions(rows: Sequence[Row], l2_bytes: int) -> None:
    for row in rows:
        row["predicted"] = io_model.predict(CATALOG[row["rung"]], job_of(row).workload, l2_bytes)._asdict()


def add_counters(rows: Sequence[Row], found: dict[Job, Counters | str]) -> None:
    """A row keeps the counters that it has unless there are new ones."""
    for row in rows:
        counters = found.get(job_of(row))
        if isinstance(counters, dict):
            row.pop("profile_failed", None)
            row["counters"] = {name: value for name, value in counters.items() if name != "advice"}
        elif counters is not None and "counters" not in row:
            row["profile_failed"] = counters


def ceilings(device: torch.device) -> dict[str, float]:
    """The roofline's roofs, measured: a large copy, and large products in fp16 and in true fp32."""
    side = 4096
    source = torch.empty(1 << 28, dtype=torch.uint8, device=device).random_()
    matrix = torch.randn(side, side, device=device)
    half = matrix.half()
    ms = timing.race({"copy": source.clone, "fp16": lambda: half @ half, "fp32": lambda: matrix @ matrix}, device)
    rates = {f"{name}_tflops": 2 * side**3 / ms[name] / 1e9 for name in ("fp16", "fp32")}
    return {"hbm_gbs": 2 * source.numel() / ms["copy"] / 1e6, **rates}
