"""`tilewise doctor`: what is installed, which backends run here, and whether they are right."""

from typing import Any

import torch

import tilewise
from tilewise._kernels.portable import tuning
from tilewise._kernels.table import BACKENDS
from tilewise._tools.bench import results
from tilewise._tools.bench.errors import UserError, one_line
from tilewise._tools.bench.report import Table
from tilewise._tools.cli import output
from tilewise._tools.profile import nsight
from tilewise._tools.profile.self_check import compare_with_float64
from tilewise._tools.profile.workload import DenseWorkload

_WORKLOAD = DenseWorkload(batch=1, heads=2, queries=150, keys=150, dim=64)
_CHECKS = {"forward and backward": (_WORKLOAD, True), "one query": (_WORKLOAD.last_query(), False)}


def doctor(json: output.JsonFlag = False) -> None:
    """Show the versions, the GPU and the backends that run here, and check each against float64."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    backends = [_examine(name, device) for name in output.progress(list(BACKENDS))]
    result = results.document("doctor", 1, ncu=_ncu(), tiles=_tiles(), backends=backends)
    if json:
        output.print_json(result)
    else:
        _print(result)
    faults = [f"{row['backend']}: {row['detail']}" for row in backends if row["status"] == "FAILED"]
    if fault := result["tiles"].get("fault"):
        faults.append(f"{result['tiles']['path']} is ignored: {fault}; delete it")
    if faults:
        output.fail("; ".join(faults))


def _examine(backend: str, device: torch.device) -> dict[str, Any]:
    row: dict[str, Any] = {"backend": backend, "status": "FAILED", "errors": {}}
    try:
        kernel = tilewise.explain(*_WORKLOAD.inputs(device), causal=True, backend=backend).kernel
    except ValueError as refusal:
        reason = str(refusal).partition("cannot run this call: ")[2].removesuffix("; leave backend unset")
        return row | {"status": "unavailable", "detail": reason or str(refusal)}
    except Exception as error:
        return row | {"detail": one_line(error)}
    for name, (workload, gradients) in _CHECKS.items():
        try:
            row["errors"][name] = compare_with_float64(*workload.inputs(device), backend, gradients, causal=True)
        except Exception as error:
            return row | {"detail": f"{name}: {one_line(error)}"}
    return row | {"status": "works", "detail": kernel}


def _ncu() -> str | None:
    try:
        return nsight.find_ncu()
    except UserError:
        return None


def _tiles() -> dict[str, Any]:
    path = tuning.tiles_path()
    try:
        return {"path": str(path), "count": len(tuning.read(path))}
    except ValueError as error:
        return {"path": str(path), "count": 0, "fault": str(error)}


def _print(result: results.Document) -> None:
    facts = {"triton": "not installed"} | result["environment"]
    lines = [[name, str(facts[name])] for name in dict.fromkeys([*result["environment"], "triton"]) if name != "date"]
    lines.append(["ncu", result["ncu"] or "not found; only profiling needs it"])
    lines.append(["tuned tiles", f"{result['tiles']['count']} in {result['tiles']['path']}"])
    output.print_table(Table("This machine", ["what", "found"], lines, text_columns=2))
    checks = [
        [row["backend"], row["status"], row["detail"], f"{max(row['errors'].values()):.1e}" if row["errors"] else "-"]
        for row in result["backends"]
    ]
    output.print_table(
        Table(f"Backends: {_WORKLOAD}", ["backend", "status", "detail", "error"], checks, text_columns=3)
    )
