"""Which of Nsight Compute's metrics we read, and what they come to over the kernels of one call."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewise._tools.forms import COUNT, Named, Nullable, Number
from tilewise._tools.profile import ncu_csv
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
# What GPUs from sm_120 on call these.
_RENAMED_IN_SM120 = {
    "dram__bytes_read.sum": "dram__bytes_op_read.sum",
    "dram__bytes_write.sum": "dram__bytes_op_write.sum",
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

# One that Nsight Compute derives from several passes can fall below zero.
_FIGURE = Nullable(Number(-1e30, 1e30))
# What `summarise` gives, as a result stores it.
FORM = {
    "kernels": COUNT,
    "longest": str,
    **dict.fromkeys(_TOTALS, _FIGURE),
    "busy": dict.fromkeys(_UNITS, _FIGURE),
    **dict.fromkeys(_LAUNCH, _FIGURE),
    "occupancy_limit": [str],
    "stalls": Named(_FIGURE.form),
}


class Kernel(NamedTuple):
    """`job` is None for one that ran outside every job."""

    id: int
    name: str
    job: int | None
    metrics: dict[str, float]


def metrics_for(capability: tuple[int, int]) -> list[str]:
    return [_RENAMED_IN_SM120.get(metric, metric) if capability >= (12, 0) else metric for metric in METRICS]


def parse_kernels(raw_page: str) -> list[Kernel]:
    """From `ncu --csv --page raw --print-units base`, which has a row of units and then a row for each kernel."""
    wanted = {metric: metric for metric in (*METRICS, *_LAUNCH.values(), *_OCCUPANCY_LIMITS.values())}
    wanted |= {new: old for old, new in _RENAMED_IN_SM120.items()}
    kernels: dict[int, Kernel] = {}
    for row in ncu_csv.rows(raw_page, needed=(_DURATION,)):
        if row.id in kernels:
            raise ValueError(f"line {row.line} repeats the ID {row.id}")
        columns = wanted | {column: column for column in row.cells if _STALL.fullmatch(column)}
        numbers = {metric: value for column, metric in columns.items() if (value := row.number(column)) is not None}
        job = re.search(rf"{RANGE_PREFIX}(\d+)", " ".join(row.cells.values()))
        kernels[row.id] = Kernel(row.id, row.cells["kernel name"], int(job[1]) if job else None, numbers)
    return list(kernels.values())


def parse_advice(details_page: str) -> dict[int, list[dict[str, str]]]:
    """From `ncu --csv --page details`: what Nsight's rules say of each kernel, by its ID."""
    advice: dict[int, list[dict[str, str]]] = {}
    for row in ncu_csv.rows(details_page, ragged=True):
        said, rule = advice.setdefault(row.id, []), row.cells.get("rule name")
        # Apart from the overall bottleneck, its notes of type INF only point to other pages.
        if rule and (row.cells.get("rule type") != "INF" or rule == "SOLBottleneck"):
            text = " ".join(row.cells.get("rule description", "").split())
            # This one is about Nsight's own settings, not the kernel.
            if not text.startswith("The optional metric"):
                said.append({"rule": rule, "text": text})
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


def longest_first(stalls: Mapping[str, float]) -> list[tuple[str, float]]:
    return sorted(stalls.items(), key=lambda stall: (-stall[1], stall[0]))


def added(counters: Counters, *names: str) -> float | None:
    values = [counters[name] for name in names]
    return None if None in values else sum(values)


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
    cycles = {found[1]: max(value, 0) for name, value in metrics.items() if (found := _STALL.fullmatch(name))}
    stalls = [(reason, count) for reason, count in longest_first(cycles) if reason != "selected" and count]
    return {reason: 100 * count / sum(cycles.values()) for reason, count in stalls[:_STALLS_KEPT]}
