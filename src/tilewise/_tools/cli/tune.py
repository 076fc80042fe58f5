"""`tilewise tune`: finds the portable kernels' tiles for this GPU, and saves them for later calls."""

import importlib.util
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewise._tools import files
from tilewise._tools.bench import results
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.report import Table
from tilewise._tools.cli import output
from tilewise._tools.profile import precompile
from tilewise._tools.profile.workload import DTYPES, DenseWorkload, parse_workload

_MOST_TRIALS_AT_ONCE = 13


def tune(
    shape: Annotated[
        list[str] | None, typer.Option(help="batch,heads,length,dim. May be repeated, with another dim.")
    ] = None,
    dtype: Annotated[str, typer.Option(help="fp16, bf16 or fp32. The first two share their tiles.")] = "fp16",
    full: Annotated[bool, typer.Option("--full", help="Leave out the causal mask.")] = False,
    backward: Annotated[bool, typer.Option("--backward", help="Tune the two backward kernels too.")] = False,
    rounds: Annotated[int, typer.Option(min=1, help="The most steps to take from the tile in use.")] = 3,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Search, and save nothing.")] = False,
    json: output.JsonFlag = False,
) -> None:
    """Search the tiles of the `triton` backend on this GPU, and save those that are faster for later calls.

    The file is $TILEWISE_TILES, or else tilewise/tiles.json in your cache folder. Delete it to undo this.
    """
    workloads = [parse_workload(one, not full, dtype) for one in shape or ("2,16,4096,64", "2,16,4096,128")]
    device = _device()
    from tilewise._kernels.portable import tuning
    from tilewise._tools.profile import tile_search

    trials = _first_trials(workloads, tuning.KERNELS if backward else ("forward",), device)
    path = tuning.tiles_path()
    saved = _saved_tiles(path)
    if not dry_run:
        files.check_writable(path)
    rows = []
    with precompile.workers(device, _MOST_TRIALS_AT_ONCE) as run_all:
        for name in output.progress(list(trials)):
            start = trials[name]
            best, times, rejected = tile_search.search(start, rounds, run_all, output.note)
            if best not in times:
                raise UserError(f"no tile runs the {name}: {rejected[best]}")
            if best != start.sizes and not dry_run:
                saved[start.slot] = best
                results.save(path, tuning.to_document(saved))
                tuning.forget_file()
            tried = [{"tile": tile, "ms": times.get(tile), "rejected": rejected.get(tile)} for tile in times | rejected]
            before = {"before": start.sizes, "before_ms": times.get(start.sizes)}
            rows.append(start.slot._asdict() | before | {"after": best, "after_ms": times[best], "tried": tried})

    changed = any(row["before"] != row["after"] for row in rows)
    if json:
        output.print_json(results.document("tune", 1, saved=str(path) if changed and not dry_run else None, rows=rows))
        return
    lines = [
        [row["kernel"], str(row["width"]), tile_search.describe(row["before"]), tile_search.describe(row["after"])]
        + ["failed" if row[key] is None else f"{row[key]:.4g}" for key in ("before_ms", "after_ms")]
        for row in rows
    ]
    header = ["kernel", "head dim up to", "tile before", "tile after", "ms before", "ms after"]
    output.print_table(Table(f"Tiles for {rows[0]['gpu']}, {rows[0]['precision']}", header, lines, text_columns=4))
    output.say("No tile is clearly faster." if not changed else "Nothing is saved." if dry_run else f"Saved in {path}.")


def _device() -> torch.device:
    if not torch.cuda.is_available():
        raise UserError("tuning times kernels, so it needs a CUDA GPU")
    if importlib.util.find_spec("triton") is None:
        raise UserError("the portable kernels need Triton; pip install 'triton>=3.6'")
    return torch.device("cuda", torch.cuda.current_device())


def _first_trials(workloads: list[DenseWorkload], kernels: tuple[Any, ...], device: torch.device) -> dict[str, Any]:
    """The tile in use for each kernel and workload, by a name to show."""
    from tilewise._kernels.portable import tiles, tuning
    from tilewise._kernels.shared.gpu import gpu_of
    from tilewise._tools.profile.tile_search import Trial

    gpu = gpu_of(device)
    if gpu is None or gpu.capability < 80:
        raise UserError("the portable kernels need an NVIDIA GPU of sm_80 or later")
    trials: dict[str, Trial] = {}
    for workload in workloads:
        width = next((width for width in tuning.WIDTHS if width >= workload.dim), None)
        if width is None or workload.keys <= 128:
            raise UserError(f"cannot tune {workload}; give a length over 128 and a head dim up to {tuning.WIDTHS[-1]}")
        for kernel in kernels:
            slot = tuning.Slot(gpu.name, kernel, tuning.PRECISIONS[DTYPES[workload.dtype]], width)
            if any(trial.slot == slot for trial in trials.values()):
                raise UserError(f"two shapes share the tile for head dims up to {width}; leave one out")
            # `_saved_tiles` reports a damaged file, in one line.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                sizes = tiles.tile_for(kernel, gpu, DTYPES[workload.dtype], width)[:4]
            # A tile must fit the widest head that it serves.
            widest = workload._replace(dim=width)
            trials[f"{kernel} kernel at {widest}"] = Trial(slot, sizes, widest, device)
    return trials


def _saved_tiles(path: Path) -> dict[Any, Any]:
    from tilewise._kernels.portable import tuning

    try:
        return tuning.read(path)
    except ValueError as error:
        # It may be someone's own file, or a newer release's.
        raise UserError(f"cannot add to {path}: {error}; delete it, or set TILEWISE_TILES to another file") from error
