"""Invented counters and times, in the forms that Nsight Compute 2025.3 and `tilewise ladder` write."""

import csv
import io
import sys

from tilewise import ladder
from tilewise._tools.profile import climb, counters, fp8_errors
from tilewise._tools.profile.workload import parse_workload

RANGE_COLUMN = "Id:Domain:Start/Stop_Range:PL_Type:PL_Value:CLR_Type:Color:Msg_Type:Msg"
TENSOR = "sm__pipe_tensor_cycles_active.avg.pct_of_peak_sustained_elapsed"
METRICS = dict.fromkeys(counters.METRICS, 10) | {
    "gpu__time_duration.sum": "1,000,000",
    "dram__bytes_read.sum": 12_000_000,
    "dram__bytes_write.sum": 4_000_000,
    "lts__t_sectors_srcunit_tex.sum": 1_000_000,
    "l1tex__data_pipe_lsu_wavefronts_mem_shared.sum": 1000,
    TENSOR: 70,
    "launch__grid_size": 2048,
    "device__attribute_multiprocessor_count": 132,
    "launch__registers_per_thread": 168,
    "launch__occupancy_limit_registers": 1,
    "launch__occupancy_limit_warps": 8,
    "smsp__average_warps_issue_stalled_gmma_per_issue_active.ratio": 3,
    "smsp__average_warps_issue_stalled_selected_per_issue_active.ratio": 1,
}
DETAILS = """"ID","Kernel Name","Section Name","Metric Name","Rule Name","Rule Type","Rule Description"
"0","attend","Occupancy","Block Limit SM",
"0","attend","Occupancy","","TheoreticalOccupancy","OPT","Few warps,  limited by registers."
"0","attend","WarpStateStats","","CPIStall","INF","See another page."
"0","attend","WarpStateStats","","CPIStall","WRN","The optional metric smsp__pcsamp_sample_count could not be found."
"""


def raw_page(*kernels):
    """Each kernel is its job's number, or None outside any range, and the metrics that differ from METRICS."""
    page = io.StringIO("==PROF== Connected to process 7\n")
    page.seek(0, io.SEEK_END)
    table = csv.writer(page, quoting=csv.QUOTE_ALL, lineterminator="\n")
    table.writerows([["ID", RANGE_COLUMN, "Kernel Name", *METRICS], ["", "", "", *["unit"] * len(METRICS)]])
    for number, (job, changed) in enumerate(kernels):
        stack = "" if job is None else f'7  "<default domain>:tilewise_job_{job}:none:none:none:none:none:none" '
        table.writerow([number, stack, f"void attend_{number}<int, 2>(float *)", *(METRICS | changed).values()])
    return page.getvalue()


def summary(**changed):
    return counters.summarise(counters.parse_kernels(raw_page((0, {})))) | changed


def ladder_result():
    """Each rung is twice as fast as the one before it."""
    jobs = climb.plan(ladder.RUNGS, [parse_workload(shape, causal=True) for shape in climb.GPU_SHAPES])
    rows = [
        {"rung": name, "workload": workload._asdict(), "error": 1e-3, "ms": 100 / 2 ** ladder.RUNGS.index(name)}
        | ({} if name in climb.NOT_PROFILED else {"counters": summary()})
        for name, workload in jobs
    ]
    climb.add_predictions(rows, 50 << 20)
    fp8 = [{"input": trap.name, "path": "rung", "exact": 1, "output": 0.5, "error": 0.5} for trap in fp8_errors.TRAPS]
    ceilings = {"hbm_gbs": 1000, "fp16_tflops": 100, "fp32_tflops": 10}
    header = {"kind": "ladder", "version": 1, "environment": {"device": "an invented GPU"}}
    return header | {"rows": rows, "fp8": fp8, "ceilings": ceilings}


def install_ncu(folder, monkeypatch, raw="", outcomes=(), instead=""):
    """Puts on the PATH an `ncu` that prints these pages, or runs the code `instead`. Returns its log of arguments."""
    ncu, log = folder / "ncu", folder / "arguments"
    ncu.write_text(f"""#!{sys.executable}
import json, pathlib, sys, time
arguments = sys.argv[1:]
print(*arguments, file=open({str(log)!r}, "a"))
{instead}
if "--import" in arguments:
    print({raw!r} if "raw" in arguments else {DETAILS!r})
else:
    pathlib.Path(arguments[arguments.index("--export") + 1]).touch()
    pathlib.Path(arguments[-1], "outcomes.json").write_text(json.dumps({list(outcomes)!r}))
""")
    ncu.chmod(0o755)
    monkeypatch.setenv("PATH", str(folder), prepend=":")
    return log
