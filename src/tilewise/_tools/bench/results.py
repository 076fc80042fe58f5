"""Result files: JSON with a kind, a format version, and a record of the machine that measured them."""

import datetime
import importlib
import json
import math
import os
import platform
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import tilewise
from tilewise._tools.bench.errors import UserError

Document = dict[str, Any]

_SIGNIFICANT_DIGITS = 5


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
    """Replaces the file in one step, so that a run that is cut short leaves its last whole result."""
    try:
        if path.exists() and not path.is_file():
            path.write_text(dumps(result))
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        partial.write_text(dumps(result))
        partial.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def load(path: Path, kind: str, version: int, required: Sequence[str] = ()) -> Document:
    """A result of this kind, in this version or an older one, that has the `required` keys."""
    try:
        result = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from error
    if not isinstance(result, dict) or "kind" not in result or not isinstance(result.get("version"), int):
        raise damaged(path, "it has no kind and version")
    if result["kind"] != kind:
        raise UserError(f"{path} holds a {result['kind']!r} result, not a {kind!r} one")
    if result["version"] > version:
        raise UserError(f"{path} has format {result['version']}, and this tilewise reads up to {version}; upgrade it")
    if not isinstance(result.get("environment"), dict):
        raise damaged(path, "it has no environment")
    for key in required:
        if key not in result:
            raise damaged(path, f"it has no {key}")
    return result


def damaged(path: Path, why: str) -> UserError:
    return UserError(f"{path} is damaged or is not a tilewise result: {why}; measure it again")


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
    return ", ".join([str(record.get("device", "an unknown device")), *versions])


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
    """JSON has no infinity or NaN, so those become null."""
    if isinstance(value, float):
        return float(f"{value:.{_SIGNIFICANT_DIGITS}g}") if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_rounded(item) for item in value]
    return value
