"""Turns a run into tables of text."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from tilewise._tools.bench import contenders, records
from tilewise._tools.bench.contenders import OURS
from tilewise._tools.bench.records import Record, Run

Row = dict[str, str]


class Table(NamedTuple):
    """The first `text_columns` are aligned left, and the rest, which hold numbers, right."""

    title: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int = 1

    def escaped(self, escape: Callable[[str], str]) -> "Table":
        header, *rows = (list(map(escape, row)) for row in (self.header, *self.rows))
        return Table(escape(self.title), header, rows, self.text_columns)


def tables(suite: str, run: Run, wide: bool) -> Iterator[Table]:
    """One table for each mode and unit in the suite. A wide one has a row for each workload, not each contender."""
    found = run.by_suite()[suite]
    for title, in_mode in ((suite, found), (f"{suite}, sustained", records.sustained_of(found))):
        for unit in dict.fromkeys(record.unit for record in in_mode):
            yield _table(title, [record for record in in_mode if record.unit == unit], run, wide)


def notes(suite: str, run: Run) -> Iterator[str]:
    """The suite's summary, its comparisons between workloads, and why a contender has no figure."""
    found = run.by_suite()[suite]
    if run.environment.get("device") != "CPU":
        sustained = parts(records.sustained_of(found))
        titled = parts(found) | {f"{title}, sustained".lstrip(", "): part for title, part in sustained.items()}
        for title, part in titled.items():
            yield from (f"{title[0].upper()}{title[1:]}. {note}" if title else note for note in _speed_notes(part))
    elif any(outcome.ms for record in found for outcome in record.outcomes.values()):
        yield "On a CPU no kernel runs and the times are noisy, so nothing is concluded from them."
    differences = [r.sdpa_difference for r in found if r.workload.dtype == "fp16" and r.sdpa_difference is not None]
    if differences:
        yield f"In fp16 the whole output is at most {max(differences):.1e} from SDPA's."
    if run.read_gbps and any(record.unit == "GB/s" for record in found):
        yield f"The measured read bandwidth is {run.read_gbps:.0f} GB/s."
    yield from dict.fromkeys(
        f"{name}, {outcome.status}: {outcome.reason}"
        for record in found
        for name, outcome in record.outcomes.items()
        if outcome.reason
    )


def parts(found: Sequence[Record]) -> dict[str, list[Record]]:
    """A suite's records, by title. Patterns are summed up step by step, and serving by the kind of cache."""
    by_title: dict[str, list[Record]] = {}
    for record in found:
        by_title.setdefault(_title(record), []).append(record)
    return by_title


def number(value: float | None) -> str:
    """Three significant digits or more, and never an exponent from 1000 up."""
    return "" if value is None else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _table(title: str, alike: Sequence[Record], run: Run, wide: bool) -> Table:
    if wide:
        names = contenders.in_order([name for record in alike for name in record.outcomes])
        rows = [_wide_row(record, names, run) for record in alike]
        title = f"{title}, {'peak memory' if _shows_memory(alike[0]) else alike[0].unit}"
    else:
        rows = [row for record in alike for row in _long_rows(record, run)]
    header = [column for column in rows[0] if any(row[column] for row in rows)]
    return Table(title, header, [[row[column] for column in header] for row in rows], 1 if wide else 2)


def _title(record: Record) -> str:
    workload = record.workload
    if workload.pattern:
        return "host time" if workload.host else workload.step
    if workload.top_k:
        return "top-k"
    if workload.page_size:
        return "FP8 cache" if workload.fp8_cache else f"pages of {workload.page_size}"
    return "contiguous cache" if record.suite == "serving" else ""


def _speed_notes(found: Sequence[Record]) -> Iterator[str]:
    ratios = [(ratio, record) for record in found if (ratio := record.ratio) is not None]
    if ratios:
        worst, where = min(ratios, key=lambda pair: pair[0])
        yield (
            f"Against the fastest peer: geometric mean {statistics.geometric_mean(r for r, _ in ratios):.3f}× over "
            f"{len(ratios)} of {len(found)} workloads, worst {worst:.3f}× ({where.workload}, {where.fastest_peer})."
        )
    yield from _variant_notes(found)
    our_ms = {str(record.workload): record.outcomes[OURS].median_ms for record in found}
    for record in found:
        versus = " ".join((record.versus or "").split())
        if (ms := record.outcomes[OURS].median_ms) and (other := our_ms.get(versus)):
            yield f"{record.workload} takes {ms / other:.3f}× the time of {versus}."


def _variant_notes(found: Sequence[Record]) -> Iterator[str]:
    shares: dict[str, list[float]] = {}
    for record in found:
        for name, outcome in record.outcomes.items():
            if name != OURS and not outcome.peer and (share := record.relative_time(name)):
                shares.setdefault(name, []).append(share)
    for name, seen in shares.items():
        span = _times(seen[0]) if len(seen) == 1 else f"{_times(min(seen))} to {_times(max(seen))}"
        yield f"{name} takes {span} the time of {OURS}."


def _size(count: int | None) -> str:
    if count is None:
        return ""
    scale, unit = (1 << 30, "GiB") if count >> 30 else (1 << 20, "MiB") if count >> 20 else (1 << 10, "KiB")
    return f"{number(count / scale)} {unit}" if count else "0"


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.3f}×"


def _rate(record: Record, name: str) -> str:
    outcome = record.outcomes.get(name)
    if outcome is None:
        return ""
    return number(record.rate(name)) if outcome.ms else "checked" if outcome.status == records.OK else outcome.status


def _share(record: Record, name: str, run: Run) -> str:
    rate = record.rate(name)
    return f"{rate / run.read_gbps:.0%}" if rate and run.read_gbps and record.unit == "GB/s" else ""


def _shows_memory(record: Record) -> bool:
    return record.suite == "memory" and any(outcome.peak_bytes for outcome in record.outcomes.values())


def _long_rows(record: Record, run: Run) -> Iterator[Row]:
    for name, outcome in record.outcomes.items():
        is_ours = name == OURS
        yield {
            "workload": str(record.workload) if is_ours else "",
            "contender": f"{name} ({outcome.backend})" if is_ours and outcome.backend else name,
            "ms": "" if record.workload.host else number(outcome.median_ms),
            record.unit: _rate(record, name),
            "paper": number(record.paper_tflops) if is_ours else "",
            "of bandwidth": _share(record, name, run),
            "time / ours": "" if is_ours else _times(record.relative_time(name)),
            "peak": _size(outcome.peak_bytes),
            "beyond results": _size(outcome.extra_bytes) if _shows_memory(record) else "",
            "error": "" if outcome.error is None else f"{outcome.error:.1e}",
        }


def _wide_row(record: Record, names: Sequence[str], run: Run) -> Row:
    def cell(name: str) -> str:
        peak = record.outcomes[name].peak_bytes if name in record.outcomes and _shows_memory(record) else None
        return _size(peak) or _rate(record, name)

    return {
        "workload": str(record.workload),
        **{contenders.label(name): cell(name) for name in names},
        "FlashAttention-3 paper": number(record.paper_tflops),
        "ours, of bandwidth": _share(record, OURS, run),
        "ours, beyond results": _size(record.outcomes[OURS].extra_bytes) if _shows_memory(record) else "",
        "speed ratio": _times(record.ratio),
    }
