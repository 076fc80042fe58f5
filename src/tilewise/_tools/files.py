"""Reads users' files within limits, and writes them so that a failure loses nothing."""

import contextlib
import errno
import json
import os
import stat
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewise._tools.bench.errors import UserError

MAX_JSON_MIB = 16


def read(path: Path, max_mib: int) -> bytes:
    """The limit is on what is read, since a pipe or a device has no size to ask for."""
    with _explaining("read", path), path.open("rb") as file:
        contents = file.read((max_mib << 20) + 1)
    if len(contents) > max_mib << 20:
        raise UserError(f"{path} is over the limit of {max_mib} MiB for such a file; check that it is the right one")
    return contents


def read_json(path: Path) -> Any:
    """Raises ValueError, with the reason, for what is not JSON."""
    contents = read(path, MAX_JSON_MIB)
    try:
        return json.loads(contents)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})" if contents.strip() else "it is empty") from error


def check_writable(path: Path) -> None:
    """For use before long work, so that a path that cannot be written costs none. It leaves the file alone."""
    with _explaining("write", path):
        if not is_stream(path):
            tempfile.TemporaryFile(dir=_prepared(path).parent).close()


def write(path: Path, contents: bytes) -> None:
    """Replaces the file in one step. A link to it stays a link, and the file keeps its mode and owner."""
    with _explaining("write", path):
        if is_stream(path):
            path.write_bytes(contents)
            return
        target = _prepared(path)
        fresh = target.with_name(f".tilewise-{uuid.uuid4().hex}")
        try:
            with fresh.open("xb") as file:
                if target.exists():
                    _copy_access(target.stat(), fresh)
                file.write(contents)
            fresh.replace(target)
        finally:
            fresh.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    """A pipe or a device, which is written to and never replaced."""
    return path.is_fifo() or path.is_char_device()


def _prepared(path: Path) -> Path:
    """The file behind any links, with its folder made."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise OSError(errno.EISDIR, "it is a folder; name a file")
    # Replacing a file asks only for the right to its folder.
    if os.path.lexists(target) and not (target.is_file() and os.access(target, os.W_OK)):
        raise OSError(errno.EACCES, "it is not a file that you may write")
    target.parent.mkdir(parents=True, exist_ok=True)
    return target


def _copy_access(old: os.stat_result, fresh: Path) -> None:
    # Profiling often runs as root, who must not take a user's file from them. Others may not give a file away.
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(fresh, old.st_uid, old.st_gid)
    fresh.chmod(stat.S_IMODE(old.st_mode))


@contextlib.contextmanager
def _explaining(verb: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot {verb} {path}: {error.strerror}") from error
