"""Writes the tables and plots of docs/ladder.md from docs/results/ladder.json. It needs no GPU.

It fills what lies between `<!-- figures: WHAT -->` and `<!-- end -->`. WHAT is one of:

    machine                   the card and the versions
    plot climb                or `plot roofline`
    tables Times              the tables of `tilewise ladder` whose titles start so
    rungs a b | counter; ...  these rungs' times and gains, beside some of their counters
"""

import argparse
import re
import sys
from pathlib import Path

from tilewise._tools import files
from tilewise._tools.bench import results
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.report import Table
from tilewise._tools.cli import output
from tilewise._tools.profile import climb, plots, tables, verdict
from tilewise._tools.text import for_markdown
from tilewise.ladder._catalog import look_up

DOCS = Path(__file__).parents[1] / "docs"
PLOT_FOLDER = "plots"
REGION = re.compile(r"(<!-- figures: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(text: str, result: results.Document) -> str:
    return REGION.sub(lambda found: f"{found[1]}{_figures(found[2], result)}\n{found[3]}", text)


def _figures(request: str, result: results.Document) -> str:
    kind, _, rest = request.partition(" ")
    if kind == "machine":
        return f"Measured on {for_markdown(results.describe_environment(result['environment']))}."
    if kind == "plot":
        return f"![The {rest}]({PLOT_FOLDER}/ladder-{rest}.png)"
    if kind == "rungs":
        names, _, counters = rest.partition(" | ")
        return _markdown(_comparison(result, names.split(), counters.split("; ")))
    chosen = [table for table in tables.ladder_tables(result) if kind == "tables" and table.title.startswith(rest)]
    if not chosen:
        raise UserError(f"the result has nothing for 'figures: {request}'")
    return "\n\n".join(f"{table.title}\n\n{_markdown(table.escaped(for_markdown))}" for table in chosen)


def _comparison(result: results.Document, names: list[str], counters: list[str]) -> Table:
    lines = []
    for workload, rows in tables.by_shape(result["rows"]).items():
        timed = {row["rung"]: row for row in rows if "ms" in row}
        for entry in map(look_up, names):
            row, parent = timed.get(entry.name), timed.get(entry.parent or "")
            if row is None:
                raise UserError(f"the result has no time for {entry.name} at {workload}")
            cells = dict.fromkeys(counters, "-")
            if "counters" in row:
                cells = tables.describe_counters(row["counters"]) | {"bound": verdict.judge(row["counters"]).bound}
            gain = f"{parent['ms'] / row['ms']:.2f}×" if parent else "-"
            shape = f"{workload.keys} × {workload.dim}"
            shown = [for_markdown(cells[name]) for name in counters]
            lines.append([shape, f"`{entry.name}`", f"{row['ms']:.3g}", gain, *shown])
    return Table("", ["shape", "rung", "ms", "gain", *counters], lines, 2)


def _markdown(table: Table) -> str:
    return "\n".join(output.markdown_lines(table))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--result", type=Path, default=DOCS / "results" / "ladder.json")
    parser.add_argument("--doc", type=Path, default=DOCS / "ladder.md", help=f"plots go in {PLOT_FOLDER}/ beside it")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the tables are out of date")
    options = parser.parse_args(arguments)
    try:
        result = climb.load(options.result)
        before = options.doc.read_text(encoding="utf-8")
        after = filled(before, result)
        if options.check and after != before:
            raise UserError(f"{options.doc} does not match {options.result}; run this script without --check")
        if not options.check:
            plots.draw(result, options.doc.parent / PLOT_FOLDER)
            files.write(options.doc, after.encode())
    except (UserError, OSError, UnicodeError) as error:
        output.error(str(error))
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
