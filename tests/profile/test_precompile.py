import contextlib
import functools
import os
import pickle

import torch

from tilewise._tools.profile import climb, precompile
from tilewise._tools.profile.workload import DenseWorkload


def test_calls_run_elsewhere_and_one_that_fails_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    with precompile.workers(torch.device("cpu"), 2) as run_all:
        run_all([functools.partial(os.mkdir, tmp_path / name) for name in ("no/parent", "a", "b")])
        assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_the_ladders_calls_survive_the_journey(monkeypatch, device):
    """A call that cannot be pickled would only make the command slow, and nothing else would show it."""
    sent = []
    monkeypatch.setattr(climb, "refusal", lambda job, device: None)
    monkeypatch.setattr(precompile, "workers", lambda device, most: contextlib.nullcontext(sent.extend))
    climb.compile_together(climb.plan(["textbook", "exp2", "fp8"], [DenseWorkload(1, 1, 16, 16, 16)]), device)
    *fp8_calls, exp2_call = pickle.loads(pickle.dumps(sent))
    assert (len(fp8_calls), exp2_call()) == (3, None)
