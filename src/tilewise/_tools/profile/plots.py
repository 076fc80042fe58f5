"""Draws a ladder result: the climb, and the roofline."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tilewise import ladder
from tilewise._tools import figures
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.results import describe_environment
from tilewise._tools.profile.climb import Row, job_of
from tilewise._tools.profile.counters import added
from tilewise._tools.profile.tables import by_shape, tflops
from tilewise.ladder._catalog import CATALOG, HALF

_MARKERS = "osD^v<>PX*"


def draw(result: Mapping[str, Any], folder: Path) -> list[Path]:
    """Writes the climb, and the roofline if the result has counters."""
    timed = [row for row in result["rows"] if "ms" in row]
    climbing = [row for row in timed if CATALOG[row["rung"]].branch != "decode"]
    counted = [row for row in timed if "counters" in row and _hbm_bytes(row) >= 1]
    drawn = {}
    if climbing:
        drawn["ladder-climb.png"] = _climb(climbing)
    if counted and "ceilings" in result:
        drawn["ladder-roofline.png"] = _roofline(counted, result["ceilings"])
    if not drawn:
        raise UserError("the result has no times to plot; measure it on a GPU")
    for name, figure in drawn.items():
        figure.suptitle(figures.literal(describe_environment(result["environment"])), fontsize=9, color="dimgray")
        figures.save(figure, folder / name, dpi=110)
    return [folder / name for name in drawn]


def _panels(rows: Sequence[Row], height: float) -> tuple[Figure, list[tuple[Axes, list[Row]]]]:
    groups = by_shape(rows)
    figure = Figure(figsize=(1.5 + 5.5 * len(groups), height), layout="constrained")
    panels = []
    for axes, (workload, group) in zip(figures.panels(figure, 1, len(groups))[0], groups.items(), strict=True):
        axes.set_title(str(workload), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
        panels.append((axes, group))
    return figure, panels


def _legend(figure: Figure, columns: int) -> None:
    entries: dict[str, Any] = {}
    for axes in figure.axes:
        handles, labels = axes.get_legend_handles_labels()
        entries |= dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False, fontsize=9)


def _family(name: str) -> tuple[str, str]:
    entry = CATALOG[name]
    if entry.needs == "pytorch":
        return "PyTorch", "#999999"
    if entry.branch == "fp8":
        return "FP8, a side rung", "#cc79a7"
    return ("tensor cores", "#0072b2") if entry.dtypes == HALF else ("fp32 kernels", "#e69f00")


def _climb(rows: Sequence[Row]) -> Figure:
    figure, panels = _panels(rows, height=6)
    for axes, group in panels:
        for row in group:
            label, colour = _family(row["rung"])
            bars = axes.barh(row["rung"], tflops(row), color=colour, label=label)
            axes.bar_label(bars, [f"{tflops(row):.3g}  ({row['ms']:.3g} ms)"], padding=3, fontsize=8)
        rates = [tflops(row) for row in group]
        axes.set(xscale="log", xlim=(min(rates) / 2, max(rates) * 6), xlabel="TFLOP/s on visible scores (log scale)")
    _legend(figure, columns=4)
    return figure


def _hbm_bytes(row: Row) -> float:
    return added(row["counters"], "hbm_read", "hbm_written") or 0.0


def _roofline(rows: Sequence[Row], ceilings: Mapping[str, float]) -> Figure:
    figure, panels = _panels(rows, height=7)
    terabytes = ceilings["hbm_gbs"] / 1e3
    for axes, group in panels:
        intensities = [job_of(row).workload.flops / _hbm_bytes(row) for row in group]
        left, right = min(*intensities, 10) / 2, max(*intensities, 1000) * 2
        for name, style in (("fp16", "-"), ("fp32", "--")):
            roof = ceilings[f"{name}_tflops"]
            axes.plot([left, roof / terabytes, right], [left * terabytes, roof, roof], style, color="black", lw=1)
            label = f"{name} product, {roof:.0f} TFLOP/s"
            axes.annotate(label, (roof / terabytes, roof), (-5, 3), textcoords="offset points", ha="right", size=8)
        axes.text(0.03, 0.97, f"slope: HBM copy, {terabytes:.2f} TB/s", transform=axes.transAxes, va="top", size=8)
        for row, intensity in zip(group, intensities, strict=True):
            place = ladder.RUNGS.index(row["rung"])
            colour, marker = colormaps["tab10"](place * 3 % 10 if place < 10 else place % 10), _MARKERS[place % 9]
            axes.scatter(intensity, tflops(row), color=colour, marker=marker, label=row["rung"], alpha=0.85, zorder=3)
        axes.set(xscale="log", yscale="log", xlim=(left, right), ylabel="TFLOP/s on visible scores")
        axes.set(xlabel="FLOP for each measured byte of HBM traffic", ylim=(None, ceilings["fp16_tflops"] * 4))
    _legend(figure, columns=3 * len(panels))
    return figure
