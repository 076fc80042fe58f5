"""Result files: JSON with a kind, a format version, and a record of the machine that measured them."""

import datetime
import importlib
import json
import math
import platform
import reprlib
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import tilewise
from tilewise._tools import files, forms
from tilewise._tools.bench.errors import UserError

Document = dict[str, Any]

_SIGNIFICANT_DIGITS = 5
_HEADER = {"kind": str, "version": forms.Number(1, 1e6, whole=True)}
_ENVIRONMENT = {f"{key}?": str for key in ("device", "date", "tilewise", "commit", "python", "torch", "triton")}


def document(kind: str, version: int, **contents: Any) -> Document:
    """A result, ready to save. Each kind numbers its own versions."""
    return {"kind": kind, "version": version, "environment": environment(), **contents}


def dumps(result: Mapping[str, Any]) -> str:
    """Strict JSON with a line for each key and each item of its list: compact, and still fit for a diff."""

    def line(value: Any) -> str:
        return json.dumps(_rounded(value), separators=(",", ":"))

    def block(value: Any) -> str:
        if isinstance(value, list) and value and isinstance(value[0], Mapping):
            return "[\n" + ",\n".join(map(line, value)) + "\n]"
        return line(value)

    return "{\n" + ",\n".join(f"{line(key)}:{block(value)}" for key, value in result.items()) + "\n}\n"


def save(path: Path, result: Mapping[str, Any]) -> None:
    files.write(path, dumps(result).encode())


def load(path: Path, kind: str, version: int, form: Mapping[str, Any]) -> Document:
    """A result of this kind, in this version or an older one, whose keys beyond the header have this form."""
    try:
        saved = files.read_json(path)
        # A newer format may have other limits, so it is recognised first.
        header = {key: saved[key] for key in _HEADER if key in saved} if isinstance(saved, dict) else saved
        found_kind, found_version = forms.conform(header, _HEADER).values()
        if found_kind != kind:
            raise UserError(f"{path} holds a {reprlib.repr(found_kind)} result, not a {kind!r} one")
        if found_version > version:
            raise UserError(f"{path} has format {found_version}, and this tilewise reads up to {version}; upgrade it")
        return forms.conform(saved, {**_HEADER, "environment": _ENVIRONMENT, **form})
    except ValueError as error:
        raise damaged(path, str(error)) from error


def damaged(path: Path, why: str) -> UserError:
    return UserError(f"{path} is damaged or is not a tilewise result: {why}; mend that, or measure it again")


def environment() -> dict[str, Any]:
    """The card, the versions and the commit. What this machine lacks is left out."""
    record = {
        "device": "CPU",
        "date": datetime.date.today().isoformat(),
        "tilewise": tilewise.__version__,
        "commit": _commit(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": _triton_version(),
    }
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(torch.cuda.current_device())
        record |= {
            "device": card.name,
            "capability": f"{card.major}.{card.minor}",
            "driver": _first_line("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"),
            "cuda": torch.version.cuda,
            "cudnn": torch.backends.cudnn.version(),
        }
    return {key: value for key, value in record.items() if value is not None}


def describe_environment(record: Mapping[str, Any]) -> str:
    """One line for a table's or a plot's caption."""
    labels = {"torch": "torch", "triton": "Triton", "cudnn": "cuDNN", "driver": "driver", "commit": "commit"}
    versions = [f"{label} {record[key]}" for key, label in labels.items() if key in record]
    return ", ".join([record.get("device") or "an unknown device", *versions])


def _triton_version() -> str | None:
    # The module, not the package's metadata: a Triton earlier on the path is the one that runs.
    try:
        return importlib.import_module("triton").__version__
    except (ImportError, AttributeError):
        return None


def _commit() -> str | None:
    checkout = Path(tilewise.__file__).parents[2]
    if not (checkout / ".git").exists():
        return None
    return _first_line("git", "-C", str(checkout), "describe", "--always", "--dirty", "--exclude=*")


def _first_line(*command: str) -> str | None:
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    return lines[0].strip() if lines else None


def _rounded(value: Any) -> Any:
    """JSON has no infinity or NaN, so those become null. A whole number may be a count, and keeps its digits."""
    if isinstance(value, float) and not value.is_integer():
        return float(f"{value:.{_SIGNIFICANT_DIGITS}g}") if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_rounded(item) for item in value]
    return value
