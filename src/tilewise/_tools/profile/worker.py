"""The program that Nsight Compute watches. It runs each job once, inside an NVTX range that holds the job's number."""

import json
import sys
from pathlib import Path

import torch

from tilewise._tools import files, forms
from tilewise._tools.bench.errors import one_line
from tilewise._tools.profile.targets import Job
from tilewise._tools.profile.workload import FORM, DenseWorkload

RANGE_PREFIX = "tilewise_job_"
JOBS_FILE = "jobs.json"
OUTCOMES_FILE = "outcomes.json"


def write_jobs(folder: Path, jobs: list[Job]) -> None:
    (folder / JOBS_FILE).write_text(json.dumps({"version": 1, "jobs": jobs}))


def read_jobs(folder: Path) -> list[Job]:
    """Raises ValueError or TypeError if the file is damaged."""
    saved = forms.conform(files.read_json(folder / JOBS_FILE), {"version": forms.Number(1, 1), "jobs": object})
    named = [{"target": target, "workload": DenseWorkload(*sizes)._asdict()} for target, sizes in saved["jobs"]]
    jobs = forms.conform(named, [{"target": str, "workload": FORM}])
    return [Job(job["target"], DenseWorkload(**job["workload"])) for job in jobs]


def _run_watched(job: Job, number: int, device: str) -> None:
    call = job.bind(device)
    # Compiling, tuning and first-use set-up happen before the profiler starts.
    call()
    torch.cuda.synchronize()
    # Between its passes the profiler saves and restores all allocated memory, and that includes the allocator's cache.
    torch.cuda.empty_cache()
    torch.cuda.profiler.start()
    # Unlike a pushed range, this one covers all threads. Autograd launches from a thread of its own.
    watched = torch.cuda.nvtx.range_start(f"{RANGE_PREFIX}{number}")
    try:
        call()
        torch.cuda.synchronize()
    finally:
        torch.cuda.nvtx.range_end(watched)
        torch.cuda.profiler.stop()


def run_jobs(folder: Path, device: str = "cuda") -> None:
    """Records None for each job that ran to its end, and the error of each that did not."""
    outcomes: list[str | None] = []
    for number, job in enumerate(read_jobs(folder)):
        try:
            _run_watched(job, number, device)
            outcomes.append(None)
        except Exception as error:
            outcomes.append(one_line(error))
        (folder / OUTCOMES_FILE).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    run_jobs(Path(sys.argv[1]))
