"""`tilewise plot`."""

import enum
import importlib.util
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from tilewise._tools.bench import records, results
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.records import Run
from tilewise._tools.cli import flags, output


class ImageFormat(str, enum.Enum):
    png = "png"
    svg = "svg"
    pdf = "pdf"


def plot(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Results of `tilewise bench --out`.")],
    out: Annotated[Path, typer.Option(help="The folder to write to.")] = Path("plots"),
    suite: Annotated[list[str] | None, typer.Option(help="Draw only this suite. May be repeated.")] = None,
    image_format: Annotated[ImageFormat, typer.Option("--format", help="The images' format.")] = ImageFormat.png,
    as_json: output.JsonFlag = False,
) -> None:
    """Draw a figure for each suite in saved benchmark results.

    Where files hold the same workload, the last one counts. Files from different cards or versions are drawn apart.
    """
    if importlib.util.find_spec("matplotlib") is None:
        raise UserError("plots need matplotlib; pip install 'tilewise[cli]'")
    runs = _merged([records.load(path) for path in files])
    suite = flags.words(suite)
    timed = [
        (name, run, number)
        for number, run in enumerate(runs, 1)
        for name, found in run.by_suite().items()
        if (not suite or name in suite) and any(o.ms for record in found for o in record.outcomes.values())
    ]
    drawn = {name for name, _, _ in timed}
    if missing := [name for name in suite if name not in drawn]:
        raise UserError(f"these files hold no times for {missing[0]!r}; measure it with `tilewise bench {missing[0]}`")
    if not timed:
        raise UserError("these files hold no times; measure without --check-only")

    from tilewise._tools import figures
    from tilewise._tools.bench import plots

    by_stem: dict[str, tuple[str, Run]] = {}
    for name, run, number in timed:
        by_stem[next(stem for stem in _stems(name, number) if stem not in by_stem)] = name, run
    paths = []
    for stem in output.progress(list(by_stem)):
        paths.append(out / f"{stem}.{image_format.value}")
        figures.save(plots.draw(*by_stem[stem]), paths[-1])
    if as_json:
        output.print_json({"plots": list(map(str, paths))})
    else:
        for path in paths:
            output.say(str(path))


def _stems(suite: str, first: int) -> Iterator[str]:
    """Names for a suite's image that stay inside the folder, whatever a file calls the suite."""
    stem = re.sub(r"[^\w-]+", "_", suite)[:50] or "_"
    return (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(first))


def _merged(runs: list[Run]) -> list[Run]:
    """One run for each setting, so that a figure's caption is true of every point in it."""
    merged: dict[str, Run] = {}
    for run in runs:
        first = merged.setdefault(results.describe_environment(run.environment), run)
        first.records = list({(r.suite, r.workload): r for r in (*first.records, *run.records)}.values())
        first.read_gbps = run.read_gbps or first.read_gbps
    return list(merged.values())
