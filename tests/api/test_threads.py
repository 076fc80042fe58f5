"""A server's threads."""

import os
import subprocess
import sys

import pytest

OUTLIVING = """
import threading, torch, tilewise

def serve():
    threading.main_thread().join()
    q = torch.randn(1, 2, 1024, 128, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        print(tilewise.attention(q, q, torch.ones_like(q), backend="hopper").float().mean().round().item())

threading.Thread(target=serve).start()
"""


@pytest.mark.hopper
def test_a_thread_that_outlives_the_main_thread_makes_the_first_call():
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", OUTLIVING], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == "1.0", done.stderr
