import functools
import os

import torch

from tilewise._profile import precompile


def test_calls_run_elsewhere_and_one_that_fails_stops_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1})
    with precompile.workers(torch.device("cpu"), 2) as run_all:
        run_all([functools.partial(os.mkdir, tmp_path / name) for name in ("no/parent", "a", "b")])
        assert sorted(os.listdir(tmp_path)) == ["a", "b"]
