"""What every command prints: results on stdout, and progress, notes and errors on stderr."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NoReturn, TypeVar

import rich.box
import rich.console
import rich.table
import rich.text
import typer

from tilewise._tools import text
from tilewise._tools.bench import results
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.report import Table

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else, on stdout.")]

_Item = TypeVar("_Item")
_UNLIMITED_WIDTH = 1000


def say(line: str, *, markdown: bool = False, start: str = "", end: str = "\n") -> None:
    """Prints a line of a result, which may hold names from a file or a flag."""
    print(start + (text.for_markdown(line) if markdown else text.printable(line)), end=end)


def note(message: str) -> None:
    print(text.printable(message), file=sys.stderr, flush=True)


def error(message: str) -> None:
    note(f"error: {' '.join(message.split())}")


def fail(message: str) -> NoReturn:
    """Ends the command with one line and exit status 1. Code below the command line raises UserError for that."""
    error(message)
    raise typer.Exit(1)


def progress(items: Sequence[_Item]) -> Iterator[_Item]:
    """Names each item as its turn comes. Plain lines also serve in a log, where they show what hung."""
    start = time.monotonic()
    for number, item in enumerate(items, 1):
        note(f"[{number}/{len(items)}, {time.monotonic() - start:.0f} s] {item}")
        yield item


def check_one_format(json: bool, markdown: bool) -> None:
    if json and markdown:
        raise UserError("--json and --markdown both fill stdout; choose one")


def print_json(result: Mapping[str, Any]) -> None:
    sys.stdout.write(results.dumps(result))


def markdown_lines(content: Table) -> list[str]:
    """The table without its title. Its cells are Markdown already."""
    rule = ["---" if index < content.text_columns else "---:" for index in range(len(content.header))]
    return ["| " + " | ".join(row) + " |" for row in (content.header, rule, *content.rows)]


def print_table(content: Table, *, markdown: bool = False) -> None:
    title, header, rows, text_columns = escaped = content.escaped(text.for_markdown if markdown else text.printable)
    if markdown:
        print("\n".join([f"### {title}", "", *markdown_lines(escaped), ""]))
        return
    table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, name in enumerate(header):
        table.add_column(rich.text.Text(name), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(rich.text.Text, row))
    console = rich.console.Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH, highlight=False)
    console.print(rich.text.Text(title, style="bold"))
    console.print(table)
    console.print()
