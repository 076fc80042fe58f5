"""`tilewise ladder`: checks, times and profiles every rung, or shows a saved result."""

import importlib.util
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer

from tilewise._tools.bench import results
from tilewise._tools.bench.errors import UserError, one_line
from tilewise._tools.cli import flags, output
from tilewise._tools.cli.saving import OutFile
from tilewise._tools.profile import climb, fp8_errors, nsight, tables
from tilewise._tools.profile.targets import Job
from tilewise._tools.profile.workload import parse_workload
from tilewise.ladder import RUNGS

_MAX_KERNELS_PER_JOB = 20


def ladder(
    rungs: Annotated[list[str] | None, typer.Argument(help="The rungs to run. All, by default.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="batch,heads,length,dim. May be repeated.")] = None,
    full: Annotated[bool, typer.Option("--full", help="Leave out the causal mask.")] = False,
    profile: Annotated[bool, typer.Option("--profile", help="Also read the counters, with Nsight Compute.")] = False,
    timeout: Annotated[
        float, typer.Option(min=1, callback=flags.finite, help="Seconds that Nsight Compute may take.")
    ] = 180,
    keep_ncu: Annotated[Path | None, typer.Option(help="Keep Nsight Compute's output in this folder.")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the result in this file, as it is measured.")] = None,
    load: Annotated[Path | None, typer.Option(help="Show a saved result, and measure nothing.")] = None,
    read_ncu: Annotated[Path | None, typer.Option(help="With --load, take counters from a kept folder.")] = None,
    plots: Annotated[Path | None, typer.Option(help="Draw the climb and the roofline in this folder.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the tables as Markdown.")] = False,
    json: output.JsonFlag = False,
) -> None:
    """Check and time each step from textbook attention to the production kernel.

    Without a GPU, this checks the portable rungs in Triton's interpreter.
    """
    if load and (rungs or shape or full or profile):
        raise UserError("--load measures nothing, so it takes no rungs, --shape, --full or --profile")
    if read_ncu and not load:
        raise UserError("--read-ncu adds counters to a saved result; name that with --load")
    if keep_ncu and not profile:
        raise UserError("--keep-ncu keeps the output of --profile; add that")
    output.check_one_format(json, markdown)
    if plots and importlib.util.find_spec("matplotlib") is None:
        raise UserError("--plots needs matplotlib; pip install 'tilewise[cli]'")

    with OutFile(out) as out_file:
        if load:
            result = climb.load(load)
            if read_ncu:
                _add_kept_counters(result, read_ncu)
            out_file.finish(result)
        else:
            device = _choose_device(needs_gpu="--profile" if profile else "--plots" if plots else None)
            jobs = _plan(flags.words(rungs) or RUNGS, shape, full, device)
            result = results.document(climb.KIND, climb.VERSION, rows=[], fp8=[], stopped="this run was cut short")
            try:
                _measure(result, jobs, device, out_file)
                if profile:
                    _profile(result, keep_ncu, timeout)
            except (UserError, RuntimeError) as error:
                # What was measured before ncu or the GPU failed is still saved and shown.
                result["stopped"] = str(error) if isinstance(error, UserError) else one_line(error)
                out_file.save_so_far(result)
            else:
                del result["stopped"]
                out_file.finish(result)

    _show(result, plots, markdown, json)
    failures = list(tables.failures(result))
    for failure in failures:
        output.error(failure)
    if failures:
        raise typer.Exit(1)


def _choose_device(needs_gpu: str | None) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if needs_gpu:
        raise UserError(f"{needs_gpu} needs a CUDA GPU; without one, check the rungs or --load a saved result")
    # Triton reads this as it is imported.
    os.environ["TRITON_INTERPRET"] = "1"
    return torch.device("cpu")


def _plan(names: Sequence[str], shapes: Sequence[str] | None, full: bool, device: torch.device) -> list[Job]:
    for name in names:
        if name not in RUNGS:
            raise UserError(f"there is no rung named {name!r}; use any of {', '.join(RUNGS)}")
    shapes = shapes or (climb.GPU_SHAPES if device.type == "cuda" else climb.CPU_SHAPES)
    return climb.plan(names, [parse_workload(shape, causal=not full) for shape in shapes])


def _measure(result: results.Document, jobs: list[Job], device: torch.device, out: OutFile) -> None:
    on_gpu = device.type == "cuda"
    output.note("compiling the rungs" if on_gpu else "no GPU: checking the portable rungs in Triton's interpreter")
    if on_gpu:
        climb.compile_together(jobs, device)
    for job in output.progress(jobs):
        result["rows"].append(climb.check(job, device))
        out.save_so_far(result)
    if not on_gpu:
        return
    working = [row for row in result["rows"] if climb.passed(row)]
    climb.add_predictions(working, torch.cuda.get_device_properties(device).L2_cache_size)
    for workload, rows in tables.by_shape(working).items():
        output.note(f"timing {workload}")
        climb.add_times(rows, device)
        out.save_so_far(result)
    result["ceilings"] = climb.ceilings(device)
    if any(row["rung"] == "fp8" and "skipped" not in row for row in result["rows"]):
        result["fp8"] = [
            fp8_errors.spring(trap, path, device) for trap in fp8_errors.TRAPS for path in fp8_errors.PATHS
        ]
    out.save_so_far(result)
    torch.cuda.empty_cache()


def _profile(result: results.Document, keep_ncu: Path | None, timeout_s: float) -> None:
    rows = [row for row in result["rows"] if climb.passed(row) and row["rung"] not in climb.NOT_PROFILED]
    if not rows:
        raise UserError(f"nothing to profile: {' and '.join(climb.NOT_PROFILED)} launch too many kernels")
    output.note(f"profiling {len(rows)} calls with Nsight Compute")
    with nsight.output_folder(keep_ncu) as folder:
        jobs = [climb.job_of(row) for row in rows]
        nsight.collect(jobs, folder, advice=False, max_kernels=_MAX_KERNELS_PER_JOB * len(jobs), timeout_s=timeout_s)
        climb.add_counters(rows, nsight.read(folder))


def _add_kept_counters(result: results.Document, folder: Path) -> None:
    found = nsight.read(folder)
    ours = {job: found[job] for job in map(climb.job_of, result["rows"]) if job in found}
    failures = [f"{job}: {reason}" for job, reason in ours.items() if isinstance(reason, str)]
    if len(failures) == len(ours):
        why = failures[0] if failures else "it is of other rungs or shapes"
        raise UserError(f"{folder} has no counters for this result ({why}); name the folder of the same run")
    for failure in failures:
        output.note(f"no new counters for {failure}")
    climb.add_counters(result["rows"], ours)
    result.pop("stopped", None)


def _show(result: results.Document, plots: Path | None, markdown: bool, json: bool) -> None:
    if json:
        output.print_json(result)
    else:
        output.say(results.describe_environment(result["environment"]), markdown=markdown, end="\n\n")
        for table in tables.ladder_tables(result):
            output.print_table(table, markdown=markdown)
    if plots:
        from tilewise._tools.profile.plots import draw

        for path in draw(result, plots):
            output.note(f"wrote {path}")
