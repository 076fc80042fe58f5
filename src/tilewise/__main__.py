"""The `tilewise` command, which is also `python -m tilewise`."""

import importlib.util
import sys
from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command, and returns its exit status."""
    missing = [package for package in ("typer", "rich") if importlib.util.find_spec(package) is None]
    if missing:
        print(f"error: the command line needs {' and '.join(missing)}; pip install 'tilewise[cli]'", file=sys.stderr)
        return 1
    from tilewise._tools.cli.app import run

    return run(sys.argv[1:] if arguments is None else arguments)


if __name__ == "__main__":
    sys.exit(main())
