"""Which of Nsight Compute's metrics we read, and what they come to over the kernels of one call."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tilewise._tools.profile.worker import RANGE_PREFIX

Counters = dict[str, Any]

_SECTOR_BYTES = 32
_OF_PEAK = "pct_of_peak_sustained_elapsed"
_DURATION = "gpu__time_duration.sum"
# Summed over a call's kernels: the metric, and what one of it is worth.
_TOTALS = {
    "ms": (_DURATION, 1e-6),
    "hbm_read": ("dram__bytes_read.sum", 1),
    "hbm_written": ("dram__bytes_write.sum", 1),
    "l2_bytes": ("lts__t_sectors_srcunit_tex.sum", _SECTOR_BYTES),
    "instructions": ("smsp__inst_executed.sum", 1),
    "bank_conflicts": ("l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum", 1),
    "shared_wavefronts": ("l1tex__data_pipe_lsu_wavefronts_mem_shared.sum", 1),
    "spill_read": ("l1tex__t_sectors_pipe_lsu_mem_local_op_ld.sum", _SECTOR_BYTES),
    "spill_written": ("l1tex__t_sectors_pipe_lsu_mem_local_op_st.sum", _SECTOR_BYTES),
}
# Per cent of the whole chip's peak, averaged over a call's kernels by their time.
_UNITS = {
    "tensor": f"sm__pipe_tensor_cycles_active.avg.{_OF_PEAK}",
    "fma": f"sm__pipe_fma_cycles_active.avg.{_OF_PEAK}",
    "special": f"sm__inst_executed_pipe_xu.avg.{_OF_PEAK}",
    "issue": f"sm__issue_active.avg.{_OF_PEAK}",
    "shared": f"l1tex__data_pipe_lsu_wavefronts_mem_shared.sum.{_OF_PEAK}",
    "l2": f"lts__throughput.avg.{_OF_PEAK}",
    "hbm": f"gpu__dram_throughput.avg.{_OF_PEAK}",
}
# Of the longest kernel. These and the next two come with SECTIONS, which know what each GPU has.
_LAUNCH = {
    "programs": "launch__grid_size",
    "sms": "device__attribute_multiprocessor_count",
    "registers": "launch__registers_per_thread",
    "shared_bytes": "launch__shared_mem_per_block",
    "occupancy": "sm__warps_active.avg.pct_of_peak_sustained_active",
    "occupancy_allowed": "sm__maximum_warps_per_active_cycle_pct",
}
_OCCUPANCY_LIMITS = {
    "registers": "launch__occupancy_limit_registers",
    "shared memory": "launch__occupancy_limit_shared_mem",
    "warp slots": "launch__occupancy_limit_warps",
    "program slots": "launch__occupancy_limit_blocks",
    "barriers": "launch__occupancy_limit_barriers",
}
_STALL = re.compile(r"smsp__average_warps_issue_stalled_(\w+)_per_issue_active\.ratio")
_STALLS_KEPT = 3

METRICS = (*(metric for metric, _ in _TOTALS.values()), *_UNITS.values())
SECTIONS = ("LaunchStats", "Occupancy", "WarpStateStats")
# Nsight's rules need these too, at the price of about three times the passes.
ADVICE_SECTIONS = ("SpeedOfLight", "ComputeWorkloadAnalysis", "SchedulerStats")


class Kernel(NamedTuple):
    id: str
    name: str
    job: int
    metrics: dict[str, float]


def parse_kernels(raw_page: str) -> list[Kernel]:
    """From `ncu --csv --page raw --print-units base`, which has a row of units and then a row for each kernel."""
    kernels = []
    for row in _rows(raw_page):
        if found := re.search(rf"{RANGE_PREFIX}(\d+)", " ".join(row.values())):
            numbers = {name: value for name, cell in row.items() if (value := _number(cell)) is not None}
            kernels.append(Kernel(row["ID"], row["Kernel Name"], int(found[1]), numbers))
    return kernels


def parse_advice(details_page: str) -> dict[str, list[dict[str, str]]]:
    """From `ncu --csv --page details`: what Nsight's rules say, by kernel ID."""
    advice: dict[str, list[dict[str, str]]] = {}
    for row in _rows(details_page):
        rule = row.get("Rule Name")
        # Apart from the overall bottleneck, its notes of type INF only point to other pages.
        if rule and (row["Rule Type"] != "INF" or rule == "SOLBottleneck"):
            text = " ".join(row["Rule Description"].split())
            # This one is about Nsight's own settings, not the kernel.
            if not text.startswith("The optional metric"):
                advice.setdefault(row["ID"], []).append({"rule": rule, "text": text})
    return advice


def longest(kernels: Sequence[Kernel]) -> Kernel:
    return max(kernels, key=lambda kernel: kernel.metrics.get(_DURATION, 0))


def summarise(kernels: Sequence[Kernel]) -> Counters:
    """A figure that the GPU did not report is None, never 0."""
    main = longest(kernels)
    limits = {name: main.metrics[metric] for name, metric in _OCCUPANCY_LIMITS.items() if metric in main.metrics}
    return {
        "kernels": len(kernels),
        "longest": re.sub(r"^void |[<(].*", "", main.name.replace("<unnamed>::", "")),
        **{name: _total(kernels, metric, worth) for name, (metric, worth) in _TOTALS.items()},
        "busy": {name: _mean_by_time(kernels, metric) for name, metric in _UNITS.items()},
        **{name: main.metrics.get(metric) for name, metric in _LAUNCH.items()},
        "occupancy_limit": [name for name, programs in limits.items() if programs == min(limits.values())],
        "stalls": _top_stalls(main.metrics),
    }


def conflict_share(counters: Counters) -> float | None:
    """The per cent of shared memory's cycles that only repeat an access because of a conflict."""
    conflicts, wavefronts = counters["bank_conflicts"], counters["shared_wavefronts"]
    if conflicts is None or wavefronts is None:
        return None
    return 100 * conflicts / wavefronts if wavefronts else 0.0


def added(counters: Counters, *names: str) -> float | None:
    values = [counters[name] for name in names]
    return None if None in values else sum(values)


def _rows(page: str) -> Iterator[dict[str, str]]:
    """Passes over the profiler's own messages and the row of units."""
    lines = [line for line in page.splitlines(keepends=True) if not line.startswith("==")]
    table = csv.reader(lines)
    header = next((row for row in table if row[:1] == ["ID"]), [])
    return (dict(zip(header, row, strict=False)) for row in table if row and row[0].isdecimal())


def _number(cell: str) -> float | None:
    digits = cell.replace(",", "")
    return float(digits) if re.fullmatch(r"-?\d+(\.\d+)?(e[-+]?\d+)?", digits) else None


def _total(kernels: Sequence[Kernel], metric: str, worth: float) -> float | None:
    if any(metric not in kernel.metrics for kernel in kernels):
        return None
    return worth * sum(kernel.metrics[metric] for kernel in kernels)


def _mean_by_time(kernels: Sequence[Kernel], metric: str) -> float | None:
    duration = _total(kernels, _DURATION, 1)
    if not duration or any(metric not in kernel.metrics for kernel in kernels):
        return None
    return sum(kernel.metrics[metric] * kernel.metrics[_DURATION] for kernel in kernels) / duration


def _top_stalls(metrics: Mapping[str, float]) -> dict[str, float]:
    """Per cent of a warp's life, by reason. "selected" is the cycle in which it runs, so it is no stall."""
    cycles = {found[1]: value for name, value in metrics.items() if (found := _STALL.fullmatch(name))}
    reasons = sorted((reason for reason in cycles if reason != "selected"), key=lambda reason: -cycles[reason])
    return {reason: 100 * cycles[reason] / sum(cycles.values()) for reason in reasons[:_STALLS_KEPT] if cycles[reason]}
