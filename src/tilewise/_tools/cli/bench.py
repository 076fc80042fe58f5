"""`tilewise bench`."""

import itertools
import math
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewise._tools import forms
from tilewise._tools.bench import precompile, records, report, results, suites, timing
from tilewise._tools.bench.contenders import CONTENDERS, Selection, in_order
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.measure import Settings, measure, read_bandwidth
from tilewise._tools.bench.records import Run
from tilewise._tools.bench.workloads import MAX_LENGTH, Workload
from tilewise._tools.cli import flags, output
from tilewise._tools.cli.saving import OutFile

# With every suite beside them, a result of so many can still be loaded.
_MAX_SWEEP = 5000
_CONTENDERS_HELP = (
    "With commas between: plain names replace each suite's peers, +name adds one, -name takes one away, and "
    f"module:function adds your own function(q, k, v, causal=...). Names: {', '.join(CONTENDERS)}."
)
_SUSTAIN_HELP = (
    "Also run each contender for this long without a pause, twice, to time it at the card's power limit. The default "
    f"is {timing.SUSTAINED_S:g} for headline on a GPU, and 0 otherwise."
)


def _shape_option(text: str) -> Any:
    return typer.Option(help=text, metavar="N[,N...]")


def bench(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SUITE]...", help=f"{', '.join(suites.SUITES)}, or all. The default is headline."),
    ] = None,
    contenders: Annotated[list[str] | None, typer.Option(metavar="NAMES", help=_CONTENDERS_HELP)] = None,
    runs: Annotated[
        int, typer.Option(min=1, max=forms.MAX_ITEMS, help="Times and ratios are the median of this many runs.")
    ] = 3,
    rest_ms: Annotated[
        float, typer.Option(min=0, max=1e4, callback=flags.finite, help="The rest before each round.")
    ] = timing.REST_S * 1e3,
    sustain: Annotated[
        float | None,
        typer.Option(min=0, max=records.MAX_SUSTAINED_S, callback=flags.finite, metavar="SECONDS", help=_SUSTAIN_HELP),
    ] = None,
    check_only: Annotated[bool, typer.Option("--check-only", help="Check and compile, but time nothing.")] = False,
    jobs: Annotated[int, typer.Option(min=1, help="Compile in this many processes before anything is timed.")] = 1,
    out: Annotated[Path | None, typer.Option(help="Save the result in this file, as it is measured.")] = None,
    show: Annotated[Path | None, typer.Option(help="Print a saved result, or its named suites; run nothing.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, with a row for each workload.")] = False,
    as_json: output.JsonFlag = False,
    batch: Annotated[str | None, _shape_option("Sequences (2).")] = None,
    heads: Annotated[str | None, _shape_option("Query heads (16).")] = None,
    kv_heads: Annotated[str | None, _shape_option("Key and value heads (as many as --heads).")] = None,
    seq: Annotated[str | None, _shape_option("Keys in a sequence (4096, or 256 on a CPU).")] = None,
    queries: Annotated[str | None, _shape_option("Queries (as many as --seq, or 1 with --cached).")] = None,
    dim: Annotated[str | None, _shape_option("Head dim (128).")] = None,
    v_dim: Annotated[str | None, _shape_option("V's head dim (the same as --dim).")] = None,
    window: Annotated[str | None, _shape_option("Keys seen before the diagonal (all).")] = None,
    dtype: Annotated[str | None, typer.Option(help="bf16 (the default), fp16, fp32 or fp8.")] = None,
    step: Annotated[str | None, typer.Option(help="forward (the default), backward, or training for both.")] = None,
    causal: Annotated[bool | None, typer.Option("--causal/--full", help="Causal is the default.")] = None,
    cached: Annotated[bool, typer.Option("--cached", help="Attend to a KV cache.")] = False,
) -> None:
    """Check attention against float64, and time it beside its peers.

    Name suites, or describe a shape with the flags from --batch on. A flag with several values, such as
    --seq 1024,2048,4096, sweeps over them.
    """
    output.check_one_format(as_json, markdown)
    sizes = {"batch": batch, "heads": heads, "kv_heads": kv_heads, "seq": seq, "queries": queries}
    sizes |= {"dim": dim, "v_dim": v_dim, "window": window}
    shape: dict[str, list[Any]] = {name: _integers(name, text) for name, text in sizes.items() if text is not None}
    shape |= {name: _values(name, text) for name, text in (("dtype", dtype), ("step", step)) if text is not None}
    shape |= {name: [value] for name, value in (("causal", causal), ("cached", cached or None)) if value is not None}
    names = list(dict.fromkeys(flags.words(names)))

    if show is not None:
        if shape or contenders or check_only or out or jobs > 1 or sustain is not None:
            raise UserError("--show runs nothing, so it takes only suite names, --markdown and --json")
        run = _only(records.load(show), names, show)
        _print(run, as_json, markdown)
        return

    on_gpu = torch.cuda.is_available()
    names = list(suites.SUITES) if "all" in names else names or ([] if shape else ["headline"])
    cases = [case for name in names for case in suites.suite(name, on_gpu)] + _custom_cases(shape, on_gpu)
    if sustain is not None:
        cases = [replace(case, sustained_s=sustain) for case in cases]
    selection = Selection(flags.words(contenders), on_gpu)
    if not on_gpu:
        output.note("There is no CUDA GPU, so this runs on the CPU, with small copies of the suites' workloads.")
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    settings = Settings(device, 0 if check_only else runs, rest_ms / 1e3)
    with OutFile(out) as out_file:
        run = _run(cases, selection, settings, jobs, out_file)
    _print(run, as_json, markdown)
    if failures := run.failures():
        output.fail(failures[0] + (f" (and {len(failures) - 1} more)" if failures[1:] else ""))


def _run(cases: list[suites.Case], selection: Selection, settings: Settings, jobs: int, out: OutFile) -> Run:
    run = Run(results.environment(), absent=selection.absent)
    on_gpu = settings.device.type == "cuda"
    if jobs > 1:
        _precompile(cases, selection, settings.device, jobs)
    if on_gpu and settings.runs and any(case.workload.decodes for case in cases):
        run.read_gbps = read_bandwidth(settings.device)
    for case in output.progress(cases):
        run.records.append(measure(case, selection.of(case.rivals), settings))
        out.save_so_far(records.to_document(run))
        for failure in Run({}, run.records[-1:]).failures():
            output.note(f"  {failure}")
        if on_gpu:
            torch.cuda.empty_cache()
    run.complete = True
    out.finish(records.to_document(run))
    return run


def _precompile(cases: list[suites.Case], selection: Selection, device: torch.device, jobs: int) -> None:
    start = time.monotonic()
    tasks = precompile.plan((case.workload, selection.of(case.rivals)) for case in cases)
    output.note(f"Compiling in {min(jobs, len(tasks))} processes.")
    for number, task in enumerate(precompile.run(tasks, device, jobs), 1):
        output.note(f"[compiling {number}/{len(tasks)}, {time.monotonic() - start:.0f} s] {task}")


def _print(run: Run, as_json: bool, markdown: bool) -> None:
    if as_json:
        output.print_json(records.to_document(run))
        return
    caption = f"{results.describe_environment(run.environment)}. Shapes are batch × heads × length × head dim."
    output.say(caption, markdown=markdown)
    if not run.complete:
        print("This run was cut short.")
    for name in in_order(list(run.absent)):
        output.say(f"{name} was left out: {run.absent[name]}.", markdown=markdown)
    print()
    for suite in run.by_suite():
        for table in report.tables(suite, run, wide=markdown):
            output.print_table(table, markdown=markdown)
        if notes := list(report.notes(suite, run)):
            for note in notes:
                output.say(note, markdown=markdown, start="- ")
            print()


def _only(run: Run, names: list[str], path: Path) -> Run:
    if names and "all" not in names:
        if missing := [name for name in names if name not in run.by_suite()]:
            raise UserError(f"{path} has no suite named {missing[0]!r}; it has {', '.join(run.by_suite()) or 'none'}")
        run.records = [record for record in run.records if record.suite in names]
    return run


def _values(name: str, text: str) -> list[str]:
    if found := flags.words([text.lower()]):
        return found
    raise UserError(f"--{name.replace('_', '-')} is {text!r}; give it a value")


def _integers(name: str, text: str) -> list[int]:
    words = _values(name, text)
    # 1,024 would sweep over 1 and 24.
    if all(re.fullmatch(r"0|[-+]?[1-9](_?\d){0,20}", word) for word in words):
        return list(map(int, words))
    raise UserError(f"--{name.replace('_', '-')} is {text!r}; give whole numbers, with commas between, as in 512,1024")


def _custom_cases(shape: dict[str, list[Any]], on_gpu: bool) -> list[suites.Case]:
    """A case for each combination of the flags' values."""
    if (count := math.prod(map(len, shape.values()))) > _MAX_SWEEP:
        raise UserError(f"the flags sweep over {count} workloads, and the limit is {_MAX_SWEEP}; give fewer values")
    workloads = []
    for values in itertools.product(*shape.values()) if shape else ():
        given: dict[str, Any] = {"batch": 2, "heads": 16, "dim": 128} | dict(zip(shape, values, strict=True))
        keys, cached = given.pop("seq", 4096 if on_gpu else 256), given.pop("cached", False)
        implied: dict[str, Any] = {"kv_heads": given["heads"], "v_dim": given["dim"], "queries": 1 if cached else keys}
        if not 1 <= keys <= MAX_LENGTH:
            raise UserError(f"--seq is {keys}; it must be from 1 to {MAX_LENGTH}")
        try:
            workloads.append(Workload(keys=keys, call="cached" if cached else "dense", **(implied | given)))
        except ValueError as error:
            raise UserError(str(error)) from error
    return [suites.custom(workload) for workload in dict.fromkeys(workloads)]
