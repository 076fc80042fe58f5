"""Runs a program that starts ranks, in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def run_worker(arguments, device, **variables):
    """`arguments` are Python's, and `variables` join the environment."""
    path = os.pathsep.join(filter(None, [str(_ROOT / "src"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | variables | {"PYTHONPATH": path}
    if device == "cpu":
        # CPU ranks are forked. CUDA does not survive that, and nor does the thread that autograd starts for a GPU.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.run([sys.executable, *arguments], cwd=_ROOT, env=environment, capture_output=True, text=True)
