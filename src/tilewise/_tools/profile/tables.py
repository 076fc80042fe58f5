"""The tables of a ladder result and of a profile, as text. Nothing here needs a GPU."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tilewise._tools.bench.report import Table
from tilewise._tools.profile import verdict
from tilewise._tools.profile.climb import NOT_PROFILED, Row, job_of
from tilewise._tools.profile.counters import Counters, added, conflict_share, longest_first
from tilewise._tools.profile.workload import DenseWorkload
from tilewise.ladder._catalog import CATALOG

_MISSING = "-"


def by_shape(rows: Sequence[Row]) -> dict[DenseWorkload, list[Row]]:
    """A decoding rung goes with the workload whose last query it runs."""
    groups: dict[DenseWorkload, list[Row]] = {}
    for row in rows:
        workload = job_of(row).workload
        groups.setdefault(workload._replace(queries=workload.keys), []).append(row)
    return groups


def tflops(row: Row) -> float:
    return job_of(row).workload.flops / row["ms"] / 1e9


def ladder_tables(result: Mapping[str, Any]) -> list[Table]:
    tables: list[Table] = []
    for workload, rows in by_shape(result["rows"]).items():
        if any("ms" in row for row in rows):
            tables.append(_times(workload, rows))
        else:
            checks = [[row["rung"], _status(row), _figure(row.get("error"), ".1e")] for row in rows]
            tables.append(Table(f"Checks: {workload}", ["rung", "check", "error"], checks, 2))
        if any("counters" in row for row in rows):
            tables += [_counters(workload, rows), _resources(workload, rows)]
        if any("predicted" in row for row in rows):
            tables.append(_traffic(workload, rows))
    if result.get("fp8"):
        tables.append(_fp8(result["fp8"]))
    return tables


def failures(result: Mapping[str, Any]) -> Iterator[str]:
    for row in result["rows"]:
        yield from (f"{job_of(row)}: {row[key]}" for key in ("failed", "profile_failed") if key in row)
    yield from (f"FP8 {row['path']}, {row['input']}: {row['failed']}" for row in result["fp8"] if "failed" in row)
    if "stopped" in result:
        yield result["stopped"]


def _status(row: Row) -> str:
    return "FAILED" if "failed" in row else f"skipped: {row['skipped']}" if "skipped" in row else "passed"


def _times(workload: DenseWorkload, rows: Sequence[Row]) -> Table:
    times = {row["rung"]: row["ms"] for row in rows if "ms" in row}

    def gain(row: Row, over: str | None) -> str:
        return f"{times[over] / row['ms']:.2f}×" if "ms" in row and over in times else _MISSING

    lines = []
    for row in rows:
        entry = CATALOG[row["rung"]]
        decodes = entry.branch == "decode"
        lines.append(
            [
                row["rung"] + (" (1 query)" if decodes else ""),
                entry.parent or _MISSING,
                _status(row),
                _figure(row.get("error"), ".1e"),
                _figure(row.get("ms"), ".4g"),
                f"{tflops(row):.1f}" if "ms" in row else _MISSING,
                gain(row, entry.parent),
                *(gain(row, None if decodes else base) for base in ("textbook", "keys_outer")),
            ]
        )
    header = ["rung", "builds on", "check", "error", "ms", "TFLOP/s", "gain", "over textbook", "over keys_outer"]
    return Table(f"Times: {workload}", header, lines, 3)


def _counters(workload: DenseWorkload, rows: Sequence[Row]) -> Table:
    header = ["rung", "bound", *(unit.name for unit in verdict.UNITS.values())]
    lines = []
    for row in rows:
        if counters := row.get("counters"):
            shares = [_percent(counters["busy"][unit]) for unit in verdict.UNITS]
            lines.append([row["rung"], verdict.judge(counters).bound, *shares])
        else:
            why = "not profiled" + (": hundreds of kernels" if row["rung"] in NOT_PROFILED else "")
            lines.append([row["rung"], why, *[_MISSING] * len(verdict.UNITS)])
    return Table(f"Share of each unit's peak: {workload}", header, lines, 2)


def _resources(workload: DenseWorkload, rows: Sequence[Row]) -> Table:
    header = ["top stall", "occupancy limit", "occupancy", "programs", "registers", "shared memory"]
    header += ["instructions", "bank conflicts", "spills"]
    described = {row["rung"]: describe_counters(row["counters"]) for row in rows if "counters" in row}
    lines = [[name, *(cells[column] for column in header)] for name, cells in described.items()]
    return Table(f"Resources: {workload}", ["rung", *header], lines, 3)


def _traffic(workload: DenseWorkload, rows: Sequence[Row]) -> Table:
    lines = []
    for row in rows:
        if predicted := row.get("predicted"):
            counters = row.get("counters")
            asked, hbm = (
                (counters["l2_bytes"], added(counters, "hbm_read", "hbm_written")) if counters else (None, None)
            )
            lines.append([row["rung"], *map(_size, (predicted["requested"], asked, predicted["hbm"], hbm))])
    header = ["rung", "requested, model", "requested, measured", "HBM, model", "HBM, measured"]
    return Table(f"Traffic: {workload}", header, lines)


def _fp8(rows: Sequence[Row]) -> Table:
    lines = [
        [row["input"], row["path"], f"{row['exact']:g}"]
        + (["FAILED"] * 2 if "failed" in row else [_figure(row.get("output"), ".4g"), _figure(row.get("error"), ".2g")])
        for row in rows
    ]
    return Table("FP8 on hard inputs", ["input", "path", "exact", "worst output", "error"], lines, 2)


def profile_table(workload: DenseWorkload, rows: Sequence[Row]) -> Table:
    """A column for each target."""
    columns = [
        describe_counters(row["counters"])
        | {
            "HBM, model": _size(row["predicted"]["hbm"]),
            "requested of L2, model": _size(row["predicted"]["requested"]),
            "bound": verdict.judge(row["counters"]).bound,
        }
        for row in rows
    ]
    lines = [[name, *(column[name] for column in columns)] for name in columns[0]]
    return Table(f"Profile: {workload}", ["", *(row["target"] for row in rows)], lines)


def describe_counters(counters: Counters) -> dict[str, str]:
    stalls = [f"{reason} {share:.0f}%" for reason, share in longest_first(counters["stalls"])] + [_MISSING] * 3
    instructions = counters["instructions"]
    return {
        "kernels": str(counters["kernels"]),
        "longest kernel": counters["longest"][:40],
        "ms, under the profiler": _figure(counters["ms"], ".4g"),
        **{f"{unit.name}, of peak": _percent(counters["busy"][key]) for key, unit in verdict.UNITS.items()},
        "programs": _figure(counters["programs"], ".0f"),
        "registers": _figure(counters["registers"], ".0f"),
        "shared memory": _size(counters["shared_bytes"]),
        "occupancy": f"{_percent(counters['occupancy'])} of {_percent(counters['occupancy_allowed'])}",
        "occupancy limit": ", ".join(counters["occupancy_limit"]) or _MISSING,
        "instructions": _MISSING if instructions is None else f"{instructions / 1e6:.4g} M",
        "bank conflicts": _percent(conflict_share(counters)),
        "spills": _size(added(counters, "spill_read", "spill_written")),
        **dict(zip(("top stall", "second stall", "third stall"), stalls, strict=False)),
        "HBM read": _size(counters["hbm_read"]),
        "HBM written": _size(counters["hbm_written"]),
        "requested of L2": _size(counters["l2_bytes"]),
    }


def _figure(value: float | None, style: str) -> str:
    return _MISSING if value is None else format(value, style)


def _percent(value: float | None) -> str:
    return _MISSING if value is None else f"{value:.0f}%"


def _size(count: float | None) -> str:
    if count is None:
        return _MISSING
    rounded = float(f"{count:.3g}")
    for unit, worth in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if rounded >= worth:
            return f"{rounded / worth:g} {unit}"
    return f"{rounded:g} B"
