"""Fills the compile caches on disk from several processes, so that the process that times only loads kernels."""

from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import replace
from typing import NamedTuple

import torch

from tilewise._tools.bench.contenders import CONTENDERS, Contender
from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.measure import run_once
from tilewise._tools.bench.pool import compiling_pool
from tilewise._tools.bench.workloads import Workload


class Task(NamedTuple):
    """Workloads that are likely to share kernels. One process takes them all, so that each is compiled once."""

    contender: str
    workloads: tuple[Workload, ...]

    def __str__(self) -> str:
        more = f" and {len(self.workloads) - 1} more" if self.workloads[1:] else ""
        return f"{self.contender} on {self.workloads[0]}{more}"


def plan(entries: Iterable[tuple[Workload, Sequence[Contender]]]) -> list[Task]:
    """The slowest come first, so that the processes end together: peers, then gradients."""
    groups: dict[tuple[str, Workload], list[Workload]] = {}
    for workload, contenders in entries:
        for contender in contenders:
            if contender.compiles:
                groups.setdefault((contender.name, _compiled_for(contender, workload)), []).append(workload)
    tasks = [Task(name, tuple(dict.fromkeys(workloads))) for (name, _), workloads in groups.items()]
    return sorted(tasks, key=lambda task: (not CONTENDERS[task.contender].peer, task.workloads[0].step == "forward"))


def run(tasks: Sequence[Task], device: torch.device, jobs: int) -> Iterator[Task]:
    """Yields each task as it ends."""
    pool = compiling_pool(jobs)
    try:
        for future in as_completed([pool.submit(_compile, task, device) for task in tasks]):
            yield future.result()
    except BrokenProcessPool as error:
        raise UserError("a compiling process died, perhaps for lack of memory; lower --jobs") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _compiled_for(contender: Contender, workload: Workload) -> Workload:
    """The workload, less what the contender's kernels do not depend on."""
    if contender.name in ("flex", "flex-fa4") or workload.serves:
        return workload
    return replace(
        workload,
        batch=1,
        heads=workload.group,
        kv_heads=1,
        queries=1 if workload.decodes else 2,
        keys=2,
        lengths=(),
        step="forward" if workload.step == "forward" else "training",
        host=False,
        pattern=None if contender.name == "tilewise-mask" else workload.pattern,
    )


def _compile(task: Task, device: torch.device) -> Task:
    for workload in task.workloads:
        run_once(workload, CONTENDERS[task.contender], device)
        if device.type == "cuda":
            torch.cuda.empty_cache()
    return task
