"""`--out`: saves a result as it grows, and replaces an older one only when the new one is whole."""

import itertools
import os
from pathlib import Path

from tilewise._tools import files
from tilewise._tools.bench import results
from tilewise._tools.cli import output


class OutFile:
    """A context for one run. Without a path it saves nothing."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._so_far: Path | None = None
        self._finished = False
        if path is not None:
            files.check_writable(path)

    def __enter__(self) -> "OutFile":
        return self

    def __exit__(self, *error: object) -> None:
        if not self._finished and self._so_far not in (None, self._path):
            output.note(f"{self._path} is as it was. What this run measured is in {self._so_far}.")

    def save_so_far(self, result: results.Document) -> None:
        # A reader of a pipe expects one document.
        if self._path is not None and not files.is_stream(self._path):
            path = self._so_far or _unused(self._path)
            results.save(path, result)
            self._so_far = path

    def finish(self, result: results.Document) -> None:
        if self._path is not None:
            results.save(self._path, result)
        if self._so_far is not None and self._so_far != self._path:
            self._so_far.unlink(missing_ok=True)
        self._finished = True


def _unused(path: Path) -> Path:
    """The path itself if it holds nothing, or else a new name beside its file."""
    if not path.exists() or not path.stat().st_size:
        return path
    stem = os.path.realpath(path) if path.is_symlink() else path
    names = (Path(f"{stem}.partial-{number}") for number in itertools.count(1))
    return next(name for name in names if not os.path.lexists(name))
