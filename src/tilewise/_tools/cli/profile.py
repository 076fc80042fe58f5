"""`tilewise profile`: what the hardware's counters say about a rung, a backend or your own function."""

import textwrap
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from tilewise._tools import text
from tilewise._tools.bench import results
from tilewise._tools.bench.errors import UserError
from tilewise._tools.cli import flags, output
from tilewise._tools.profile import io_model, nsight, tables, verdict
from tilewise._tools.profile.counters import Counters
from tilewise._tools.profile.targets import Job, resolve
from tilewise._tools.profile.workload import parse_workload
from tilewise.ladder._catalog import CATALOG

_TEXT_WIDTH = 110


def profile(
    targets: Annotated[list[str], typer.Argument(help="Rungs, backends, or module:function taking q, k, v, causal.")],
    shape: Annotated[str, typer.Option(help="batch,heads,length,dim.")] = "2,16,4096,128",
    queries: Annotated[int | None, typer.Option(help="Fewer queries than keys: 1 is a decoding step.")] = None,
    dtype: Annotated[str, typer.Option(help="fp16, bf16 or fp32.")] = "fp16",
    full: Annotated[bool, typer.Option("--full", help="Leave out the causal mask.")] = False,
    max_kernels: Annotated[int, typer.Option(min=1, help="Give up if the calls launch more kernels.")] = 50,
    timeout: Annotated[
        float, typer.Option(min=1, callback=flags.finite, help="Seconds that Nsight Compute may take.")
    ] = 180,
    keep_ncu: Annotated[Path | None, typer.Option(help="Keep Nsight Compute's output in this folder.")] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the table as Markdown.")] = False,
    json: output.JsonFlag = False,
) -> None:
    """Run Nsight Compute, and say what bounds the kernel. Several targets are shown side by side."""
    output.check_one_format(json, markdown)
    workload = parse_workload(shape, not full, dtype, queries)
    jobs = [Job(target, workload) for target in dict.fromkeys(targets)]
    for job in jobs:
        resolve(job.target)
    l2_bytes = _l2_bytes()
    output.note(f"profiling {' and '.join(job.target for job in jobs)} with Nsight Compute")
    with nsight.output_folder(keep_ncu) as folder:
        nsight.collect(jobs, folder, advice=True, max_kernels=max_kernels, timeout_s=timeout)
        found = nsight.read(folder)

    rows = [_row(job, counters, l2_bytes) for job, counters in found.items() if not isinstance(counters, str)]
    failures = {job.target: reason for job, reason in found.items() if isinstance(reason, str)}
    if json:
        output.print_json(results.document("profile", 1, workload=workload._asdict(), rows=rows, failed=failures))
    elif rows:
        output.print_table(tables.profile_table(workload, rows), markdown=markdown)
        for row in rows:
            _print_words(row, markdown)
    if failures:
        output.fail("; ".join(f"{target}: {reason}" for target, reason in failures.items()))


def _l2_bytes() -> int:
    if not torch.cuda.is_available():
        raise UserError("profiling needs a CUDA GPU; `tilewise inspect` shows a kernel's resources without one")
    return torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size


def _row(job: Job, counters: Counters, l2_bytes: int) -> dict[str, Any]:
    if job.target in CATALOG:
        predicted = io_model.predict(CATALOG[job.target], job.workload, l2_bytes)
    else:
        predicted = io_model.Traffic(None, io_model.least_traffic(job.workload))
    advice = [item | {"meaning": verdict.meaning_of(item["rule"], counters)} for item in counters.pop("advice")]
    return {
        "target": job.target,
        "counters": counters,
        "predicted": predicted._asdict(),
        "verdict": verdict.judge(counters)._asdict(),
        "advice": advice,
    }


def _print_words(row: dict[str, Any], markdown: bool) -> None:
    def paragraph(words: str, first: str = "", indent: str = "") -> None:
        shown = text.for_markdown(words) if markdown else text.printable(words)
        print(textwrap.fill(shown, _TEXT_WIDTH, initial_indent=first, subsequent_indent=indent))

    paragraph(f"{row['target']}: {' '.join(row['verdict']['sentences'])}")
    print()
    for item in row["advice"]:
        said = textwrap.shorten(item["text"], 2 * _TEXT_WIDTH, placeholder=" …")
        paragraph(f"Nsight ({item['rule']}): {said}", "- ", "  ")
        if item["meaning"]:
            paragraph(f"Here: {item['meaning']}", "  ", "  ")
    print()
