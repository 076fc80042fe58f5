import pytest
import torch

import tilewise
from tilewise._tools.bench import precompile, suites
from tilewise._tools.bench.contenders import CONTENDERS
from tilewise._tools.bench.measure import run_once
from tilewise._tools.bench.workloads import Workload


def planned(*names):
    cases = [case for name in names for case in suites.suite(name, on_gpu=True)]
    entries = [(case.workload, [CONTENDERS[name] for name in ("tilewise", *case.rivals)]) for case in cases]
    return entries, precompile.plan(entries)


def test_all_that_compiles_is_planned_once():
    entries, tasks = planned(*suites.SUITES)
    wanted = {(c.name, workload) for workload, contenders in entries for c in contenders if c.compiles}
    found = [(task.contender, workload) for task in tasks for workload in task.workloads]
    assert len(found) == len(wanted)
    assert set(found) == wanted


def test_the_lengths_of_a_sweep_share_a_process_and_peers_start_first():
    _, tasks = planned("sweep")
    assert [len(task.workloads) for task in tasks] == [6] * 18
    assert [task.contender for task in tasks] == ["cudnn-cute", "fa4"] * 6 + ["tilewise"] * 6


@pytest.mark.parametrize(("step", "passes"), [("forward", ["forward"]), ("backward", ["forward", "backward"])])
def test_every_pass_of_a_step_is_run(monkeypatch, step, passes):
    seen = []

    def attention(q, k, v, **options):
        seen.append("forward")
        if q.requires_grad:
            q.register_hook(lambda gradient: seen.append("backward"))
        return q + k + v

    monkeypatch.setattr(tilewise, "attention", attention)
    run_once(Workload(1, 2, 2, 8, 8, 16, 16, step=step), CONTENDERS["tilewise"], torch.device("cpu"))
    assert seen == passes
