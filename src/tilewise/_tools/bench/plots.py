"""Draws a figure for each suite of a run."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewise._tools import figures
from tilewise._tools.bench import contenders, records, results
from tilewise._tools.bench.contenders import OURS
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.records import Record, Run
from tilewise._tools.bench.report import number, parts

Value = Callable[[Record, str], float | None]

# Ours are blue in every figure. The peers' colours are Okabe and Ito's, which colour-blind readers can tell apart.
_COLOURS = {
    OURS: "#0b4f9e",
    "tilewise-paged-256": "#b5d9f5",
    "tilewise-fp8-cache": "#6a51a3",
    "tilewise-fp8-fast": "#6a51a3",
    "tilewise-scheduled": "#b5d9f5",
    "tilewise-dense": "#3d8fd1",
    "tilewise-bf16": "#b5d9f5",
    "tilewise-causal": "#3d8fd1",
    "tilewise-mask": "#b5d9f5",
    "fa3": "#d55e00",
    "vllm-fa3": "#cc79a7",
    "vllm-fa3-scheduled": "#e69f00",
    "flashmla": "#009e73",
    "fa4": "#e69f00",
    "cudnn": "#009e73",
    "cudnn-cute": "#005a42",
    "cudnn-flex": "#005a42",
    "flex": "#cc79a7",
    "flex-fa4": "#e69f00",
    "flash": "#777777",
    "efficient": "#a6761d",
    "sdpa": "#999933",
    "textbook": "#c4c4c4",
}
_VARIANT_COLOUR, _USER_COLOUR = "#7dbbea", "#111111"
_MAX_BAR_GROUPS = 6
# Their names are longer.
_MAX_SERVING_BAR_GROUPS = 4
_MAX_POINTS = 5000
# Keeps the line of the read bandwidth from running through a number.
_LABEL_GROUND = {"facecolor": "white", "edgecolor": "none", "pad": 0.5}


def draw(suite: str, run: Run) -> Figure:
    found = run.by_suite()[suite]
    if (points := sum(len(record.outcomes) for record in found)) > _MAX_POINTS:
        raise UserError(f"{suite} has {points} results, and a figure's limit is {_MAX_POINTS}; plot fewer shapes")
    figure = Figure(layout="constrained", dpi=150)
    _DRAWERS.get(suite, _against_length if _only_length_varies(found) else _bar_rows)(figure, found, run)
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.25)
        axes.set_axisbelow(True)
        entries |= dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    if entries:
        columns = len(entries) if len(entries) <= 5 else 4
        figure.legend(entries.values(), entries.keys(), loc="outside upper center", ncols=columns, frameon=False)
    caption = figures.literal(f"{suite}: {results.describe_environment(run.environment)}")
    figure.supxlabel(caption, fontsize=8, color="#555555")
    return figure


def _headline(figure: Figure, found: Sequence[Record], run: Run) -> None:
    """bf16 alone, where it was run: every peer has it."""
    shown = [record for record in found if record.workload.dtype == "bf16"] or found
    sustained = records.sustained_of(shown)
    rows = {"in bursts": shown, "sustained": sustained} if sustained else {"": shown}
    figure.set_size_inches(9, 1 + 3.2 * len(rows))
    for axes, (title, row) in zip(figures.panels(figure, len(rows), sharey=True).flat, rows.items(), strict=True):
        _bars(axes, row, Record.rate, f"TFLOP/s, causal forward, {row[0].workload.dtype}")
        workloads = [record.workload for record in row]
        ticks = [f"head dim {w.dim}\nbatch {w.batch}, {w.heads} heads, {w.keys} tokens" for w in workloads]
        axes.set_xticks(range(len(row)), ticks)
        axes.set_title(title, fontsize=10)


def _memory(figure: Figure, found: Sequence[Record], run: Run) -> None:
    if not _has_memory(found):
        _bar_rows(figure, found, run)
        return
    figure.set_size_inches(9, 4.2)
    _bars(figure.subplots(), found, _peak_mib, "peak memory, MiB")


def _bar_rows(figure: Figure, found: Sequence[Record], run: Run) -> None:
    rows, most = [], _MAX_SERVING_BAR_GROUPS if any(record.workload.serves for record in found) else _MAX_BAR_GROUPS
    for unit in dict.fromkeys(record.unit for record in found):
        alike = [record for record in found if record.unit == unit]
        each = math.ceil(len(alike) / math.ceil(len(alike) / most))
        rows += [alike[start : start + each] for start in range(0, len(alike), each)]
    figure.set_size_inches(11, 1 + 3 * len(rows))
    for axes, row in zip(figures.panels(figure, len(rows)).flat, rows, strict=True):
        _bars(axes, row, Record.rate, row[0].unit)
        _mark_bandwidth(axes, row, run)


def _against_length(figure: Figure, found: Sequence[Record], run: Run) -> None:
    with_memory = _has_memory(found) and not found[0].workload.decodes
    figure.set_size_inches(11 if with_memory else 8, 4.5)
    panels = figure.subplots(1, 1 + with_memory, squeeze=False)[0]
    _lines(panels[0], found, Record.rate, found[0].unit)
    _mark_bandwidth(panels[0], found, run)
    if with_memory:
        panels[1].set_yscale("log")
        _lines(panels[1], found, _peak_mib, "peak memory, MiB")
    workload = found[0].workload
    for axes in panels:
        axes.set_title(str(workload).replace(f"{workload.keys}×{workload.dim}", f"length×{workload.dim}"), fontsize=10)


def _sweep(figure: Figure, found: Sequence[Record], run: Run) -> None:
    dims = sorted({record.workload.dim for record in found})
    figure.set_size_inches(max(4 * len(dims), 8), 7)
    for causal, row in zip((True, False), figures.panels(figure, 2, len(dims), sharey=True), strict=True):
        for dim, axes in zip(dims, row, strict=True):
            cell = [record for record in found if (record.workload.causal, record.workload.dim) == (causal, dim)]
            _lines(axes, cell, Record.rate, f"TFLOP/s, forward, {found[0].workload.dtype}" if dim == dims[0] else "")
            axes.set_title(f"head dim {dim}, {'causal' if causal else 'full'}", fontsize=10)
    figure.axes[0].set_ylim(0, 1.08 * max(record.rate(name) or 0 for record in found for name in record.outcomes))


def _causal_against_full(figure: Figure, found: Sequence[Record], run: Run) -> None:
    full = {record.workload.keys: record for record in found if not record.workload.causal}
    causal = [record for record in found if record.workload.causal]

    def share(record: Record, name: str) -> float | None:
        ms, other = _ms(record, name), full.get(record.workload.keys)
        return ms / full_ms if ms and other and (full_ms := _ms(other, name)) else None

    figure.set_size_inches(11, 4.5)
    times, shares = figure.subplots(1, 2)
    times.set_yscale("log")
    _lines(times, list(full.values()), _ms, "ms", suffix=", full", style="--")
    _lines(times, causal, _ms, "ms", suffix=", causal")
    _lines(shares, causal, share, "causal time / full time", suffix=", causal")
    shares.axhline(0.5, color="black", linestyle=":", linewidth=1, label="half the scores")


def _flex(figure: Figure, found: Sequence[Record], run: Run) -> None:
    rows = parts(found)
    figure.set_size_inches(13, 1 + 3 * len(rows))
    for axes, (title, row) in zip(figures.panels(figure, len(rows)).flat, rows.items(), strict=True):
        _bars(axes, row, Record.rate, row[0].unit)
        if title and len(shapes := {replace(r.workload, pattern=None, step="forward") for r in row}) == 1:
            axes.set_title(f"{shapes.pop()}, {title}", fontsize=10)
            axes.set_xticks(range(len(row)), [str(record.workload.pattern) for record in row])


_DRAWERS = {
    "headline": _headline,
    "sweep": _sweep,
    "causal-against-full": _causal_against_full,
    "memory": _memory,
    "flex": _flex,
}


def _bars(axes: Axes, found: Sequence[Record], value: Value, label: str) -> None:
    def shown(record: Record) -> list[str]:
        return [name for name in _names([record]) if record.outcomes[name].status != records.UNSUPPORTED]

    width = 0.86 / max(2, *(len(shown(record)) for record in found))
    for name in _names(found):
        for place, record in enumerate(found):
            if name not in (names := shown(record)):
                continue
            height = value(record, name)
            x = place + (names.index(name) - (len(names) - 1) / 2) * width
            bar = axes.bar(x, height or 0, width * 0.92, color=_colour(name), label=_label(name))
            text = record.outcomes[name].status if height is None else number(height)
            weight = "bold" if name == OURS else "normal"
            turn = 90 * (height is None)
            axes.bar_label(bar, [text], fontsize=8, padding=2, rotation=turn, fontweight=weight, bbox=_LABEL_GROUND)
    axes.set_xticks(range(len(found)), [str(record.workload).replace(" ", "\n", 1) for record in found], fontsize=9)
    axes.set(ylabel=label, xlim=(-0.55, len(found) - 0.45))
    axes.margins(y=0.1)


def _lines(axes: Axes, found: Sequence[Record], value: Value, label: str, suffix: str = "", style: str = "-") -> None:
    found = sorted(found, key=lambda record: record.workload.keys)
    lengths = [record.workload.keys for record in found]
    axes.set_xscale("log", base=2)
    for name in _names(found):
        values, colour = [value(record, name) or math.nan for record in found], _colour(name)
        if not all(map(math.isnan, values)):
            legend = _label(name) + suffix
            axes.plot(lengths, values, style, marker="o", ms=4, color=colour, label=legend, zorder=2 + (name == OURS))
        for record in found:
            if name in record.outcomes and record.outcomes[name].status == records.OUT_OF_MEMORY:
                # At the end of the axis that it ran off: above all memory, and below all speed.
                edge, where = (0.97 if value is _peak_mib else 0.04), axes.get_xaxis_transform()
                marker: dict[str, Any] = {"markersize": 10, "color": colour, "markeredgecolor": "black"}
                axes.plot(record.workload.keys, edge, "X", transform=where, label=records.OUT_OF_MEMORY, **marker)
    axes.set_xticks(lengths, [f"{n // 1024}K" if n % 1024 == 0 else str(n) for n in lengths])
    axes.minorticks_off()
    axes.set(xlabel="cached keys" if found and found[0].workload.decodes else "sequence length", ylabel=label)
    if axes.get_yscale() == "linear":
        axes.update_datalim([(max(lengths, default=1), 0)])
        axes.autoscale_view()


def _mark_bandwidth(axes: Axes, found: Sequence[Record], run: Run) -> None:
    if run.read_gbps and found[0].unit == "GB/s":
        axes.axhline(run.read_gbps, color="black", linestyle=":", linewidth=1, label="measured read bandwidth")
        axes.set_ylim(0, max(axes.get_ylim()[1], 1.08 * run.read_gbps))


def _only_length_varies(found: Sequence[Record]) -> bool:
    if any(record.workload.serves for record in found):
        return False
    rest = {replace(record.workload, queries=1, keys=1, lengths=()) for record in found}
    return len(rest) == 1 and len({record.workload.keys for record in found}) == len(found) > 2


def _names(found: Sequence[Record]) -> list[str]:
    return contenders.in_order([name for record in found for name in record.outcomes])


def _label(name: str) -> str:
    return figures.literal(contenders.label(name))


def _colour(name: str) -> str:
    return _COLOURS.get(name, _VARIANT_COLOUR if name in contenders.CONTENDERS else _USER_COLOUR)


def _has_memory(found: Sequence[Record]) -> bool:
    return any(outcome.peak_bytes for record in found for outcome in record.outcomes.values())


def _ms(record: Record, name: str) -> float | None:
    return record.outcomes[name].median_ms if name in record.outcomes else None


def _peak_mib(record: Record, name: str) -> float | None:
    peak = record.outcomes[name].peak_bytes if name in record.outcomes else None
    return None if peak is None else peak / (1 << 20)
