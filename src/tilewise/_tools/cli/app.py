"""Gathers the commands, and turns what a user can get wrong into one line."""

import io
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

import tilewise
from tilewise._tools.bench.errors import UserError
from tilewise._tools.cli import bench, doctor, inspect, ladder, output, plot, profile, tune

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for _command in (bench.bench, plot.plot, ladder.ladder, profile.profile, inspect.inspect, tune.tune, doctor.doctor):
    # A summary that is given is wrapped, and one that typer takes from the docstring is cut off.
    app.command(short_help=(_command.__doc__ or "").partition("\n")[0])(_command)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(tilewise.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Exact attention for PyTorch: measure it, and see why it is fast."""


def run(arguments: Sequence[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The tables hold signs that some locales lack.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = app(list(arguments) or ["--help"], prog_name="tilewise", standalone_mode=False)
    except UserError as error:
        output.error(str(error))
        return 1
    except typer.Abort:
        output.error("interrupted")
        return 130
    except Exception as error:
        # A bad flag. Its class is click's or typer's private copy of it, depending on typer's version.
        if not hasattr(error, "format_message"):
            raise
        output.error(error.format_message())
        return 2
    return status if isinstance(status, int) else 0
