"""The tiles that `tilewise tune` has found for this user's GPUs, and the file that keeps them."""

import contextlib
import functools
import json
import os
import reprlib
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

KIND, VERSION = "tiles", 1
KERNELS = ("forward", "key_sweep", "query_sweep")
WIDTHS = (64, 128, 256, 512)
# The values that each field of a tile may have, in order.
CHOICES = {"rows": (16, 32, 64, 128), "keys": (16, 32, 64, 128), "warps": (4, 8), "stages": (1, 2, 3, 4)}
# FP8 input is not tuned.
PRECISIONS = {torch.float16: "16-bit", torch.bfloat16: "16-bit", torch.float32: "32-bit"}
# Every process that plans a portable kernel reads the file. This is room for over a hundred GPU models.
_MAX_MIB = 1

# In the order of CHOICES.
Sizes = tuple[int, ...]


class Slot(NamedTuple):
    """What one tile is for. `width` is the padded head dim."""

    gpu: str
    kernel: str
    precision: str
    width: int


_on_trial: dict[Slot, Sizes] = {}


def tiles_path() -> Path:
    if chosen := os.environ.get("TILEWISE_TILES"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewise", "tiles.json")


def tuned_tile(gpu: str, kernel: str, dtype: torch.dtype, width: int) -> Sizes | None:
    slot = Slot(gpu, kernel, PRECISIONS.get(dtype, ""), width)
    return _on_trial.get(slot) or _read_once(tiles_path()).get(slot)


@contextlib.contextmanager
def trying(slot: Slot, sizes: Sizes) -> Iterator[None]:
    """Plans made inside take this tile, whatever the file says."""
    _on_trial[slot] = sizes
    try:
        yield
    finally:
        del _on_trial[slot]


def is_trying() -> bool:
    return bool(_on_trial)


def read(path: Path) -> dict[Slot, Sizes]:
    """No file means no tiles. One that cannot be used whole raises ValueError, with the reason."""
    try:
        with path.open("rb") as file:
            contents = file.read((_MAX_MIB << 20) + 1)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise ValueError(f"it cannot be read ({error.strerror})") from error
    if len(contents) > _MAX_MIB << 20:
        raise ValueError(f"it is over the limit of {_MAX_MIB} MiB")
    try:
        saved = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if not isinstance(saved, dict) or not isinstance(saved.get("tiles"), list):
        raise ValueError("it is not a list of tiles")
    if saved.get("kind") != KIND:
        raise ValueError(f"its kind is {reprlib.repr(saved.get('kind'))}, not {KIND!r}")
    if saved.get("version") != VERSION:
        raise ValueError(f"it has format {reprlib.repr(saved.get('version'))}, and this tilewise reads {VERSION}")
    return dict(map(_read_entry, saved["tiles"]))


def to_document(tiles: Mapping[Slot, Sizes]) -> dict[str, Any]:
    entries = [slot._asdict() | dict(zip(CHOICES, sizes, strict=True)) for slot, sizes in sorted(tiles.items())]
    return {"kind": KIND, "version": VERSION, "tiles": entries}


def forget_file() -> None:
    """A process reads the file once. This is for the one that writes it."""
    _read_once.cache_clear()


def _read_entry(entry: Any) -> tuple[Slot, Sizes]:
    named = entry.get("gpu") if isinstance(entry, dict) else None
    # A name that was pasted may hold spaces that do not show, and would then match no GPU.
    gpu = " ".join(named.split()) if isinstance(named, str) else ""
    if not gpu or not gpu.isprintable():
        raise ValueError(f"a tile names no GPU: it has gpu = {reprlib.repr(named)}")
    allowed: dict[str, Any] = {
        "kernel": KERNELS,
        "precision": tuple(sorted({*PRECISIONS.values()})),
        "width": WIDTHS,
        **CHOICES,
    }
    for name, values in allowed.items():
        if type(entry.get(name)) is not type(values[0]) or entry[name] not in values:
            raise ValueError(f"a tile has {name} = {reprlib.repr(entry.get(name))}, not one of {values}")
    return Slot(gpu, entry["kernel"], entry["precision"], entry["width"]), tuple(entry[name] for name in CHOICES)


@functools.cache
def _read_once(path: Path) -> dict[Slot, Sizes]:
    try:
        return read(path)
    except ValueError as error:
        message = f"tilewise uses its default tiles, not {path}: {error}; delete it and run `tilewise tune` again"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return {}
