"""`tilewise inspect`: what the compiler makes of a kernel. It needs no GPU."""

import importlib.util
import os
import sys
from collections.abc import Sequence
from enum import Enum
from typing import Annotated, Any

import typer

from tilewise._tools.bench import results
from tilewise._tools.bench.errors import UserError, one_line
from tilewise._tools.bench.report import Table
from tilewise._tools.cli import output
from tilewise._tools.inspect.calls import AUTOMATIC, call_for
from tilewise._tools.profile.workload import DenseWorkload, parse_workload

_OPCODES_SHOWN = 12


class Stage(str, Enum):
    ttir = "ttir"
    ttgir = "ttgir"
    llir = "llir"
    ptx = "ptx"
    sass = "sass"


def inspect(
    target: Annotated[
        str, typer.Argument(help="A backend, a rung, or module:function of q, k, v, causal.")
    ] = AUTOMATIC,
    arch: Annotated[int, typer.Option(help="The compute capability to compile for.")] = 90,
    shape: Annotated[str, typer.Option(help="batch,heads,length,dim.")] = "2,16,4096,128",
    queries: Annotated[int | None, typer.Option(help="Fewer queries than keys: 1 is a decoding step.")] = None,
    dtype: Annotated[str, typer.Option(help="fp16, bf16 or fp32.")] = "fp16",
    full: Annotated[bool, typer.Option("--full", help="Leave out the causal mask.")] = False,
    window: Annotated[int | None, typer.Option(min=0, help="The keys seen before the diagonal.")] = None,
    softcap: Annotated[float | None, typer.Option(help="Cap the scores.")] = None,
    fp8: Annotated[bool, typer.Option("--fp8", help="Pass precision='fp8'.")] = False,
    backward: Annotated[bool, typer.Option("--backward", help="Include the backward pass.")] = False,
    kernel: Annotated[str, typer.Option(help="Only kernels whose name holds this.", show_default=False)] = "",
    show: Annotated[list[Stage] | None, typer.Option(help="Also print this listing. May be repeated.")] = None,
    json: output.JsonFlag = False,
) -> None:
    """Show the registers, shared memory, spills and hot loops of the kernels behind a call, without a GPU."""
    workload = parse_workload(shape, not full, dtype, queries)
    options = {"window": None if window is None else (window, None), "softcap": softcap, "precision": fp8 and "fp8"}
    given = {name: value for name, value in options.items() if value is not None and value is not False}
    compiled = _compile(target, workload, arch, backward, given)
    chosen = [one for one in compiled if kernel in one.name]
    if not chosen:
        raise UserError(f"--kernel is {kernel!r}; the call has {', '.join(one.name for one in compiled)}")
    rows = [_row(one, show or []) for one in chosen]
    if json:
        call = {"target": target, "arch": arch, "workload": workload._asdict(), "options": given}
        output.print_json(results.document("inspect", 1, **call, kernels=rows))
    else:
        _print(f"{target} on sm_{arch}: {workload}", rows)


def _compile(target: str, workload: DenseWorkload, arch: int, backward: bool, options: dict[str, Any]) -> list[Any]:
    if importlib.util.find_spec("triton") is None:
        raise UserError("inspect compiles with Triton; pip install 'triton>=3.6'")
    if "triton" not in sys.modules:
        # Triton reads this as it is imported, and its interpreter compiles nothing.
        os.environ.pop("TRITON_INTERPRET", None)
    from tilewise._kernels.shared.gpu import KNOWN_CAPABILITIES
    from tilewise._tools.inspect.offline import kernels_behind

    if arch not in KNOWN_CAPABILITIES:
        raise UserError(f"--arch is {arch}; use one of {', '.join(map(str, KNOWN_CAPABILITIES))}")
    call = call_for(target, workload, arch, backward=backward, options=options)
    output.note(f"compiling {target} for sm_{arch}")
    try:
        compiled = kernels_behind(call, arch)
    except Exception as error:
        cause = f": {one_line(error.__cause__)}" if error.__cause__ else ""
        raise UserError(f"{one_line(error, 400)}{cause}") from error
    if not compiled:
        raise UserError(f"{target} launches no Triton or Gluon kernel on CPU tensors of this shape")
    return compiled


def _row(kernel: Any, stages: Sequence[Stage]) -> dict[str, Any]:
    from tilewise._tools.inspect.analysis import analyse, listing

    found = analyse(kernel)
    loops = [
        {
            "address": loop.instructions[0].address,
            "instructions": len(loop.instructions),
            "tensor_core_instructions": loop.tensor_core_instructions,
            "spills": [instruction.text for instruction in loop.spills],
            "mix": loop.mix,
        }
        for loop in found.hot_loops
    ]
    listings = {stage.value: listing(kernel, stage.value) for stage in stages}
    return found._asdict() | {"hot_loops": loops, "listings": listings}


def _print(title: str, rows: Sequence[dict[str, Any]]) -> None:
    keys = ("name", "warps", "registers", "shared_bytes", "spill_store_bytes", "spill_load_bytes")
    header = ["kernel", "warps", "registers", "shared bytes", "bytes spilled", "bytes reloaded"]
    output.print_table(Table(title, header, [[str(row[key]) for key in keys] for row in rows]))
    for row in rows:
        if row["wgmma_serialised"]:
            print(f"{row['name']}: ptxas warns that {row['wgmma_serialised']}\n")
        for loop in row["hot_loops"]:
            commonest = list(loop["mix"].items())[:_OPCODES_SHOWN]
            print(
                f"{row['name']}, loop at {loop['address']:#06x}: {loop['instructions']} instructions, "
                f"{loop['tensor_core_instructions']} on tensor cores, {len(loop['spills'])} spills"
            )
            print(f"  {', '.join(f'{count} {opcode}' for opcode, count in commonest)}\n")
    for row in rows:
        for stage, text in row["listings"].items():
            print(f"// {row['name']}: {stage}\n{text}")
