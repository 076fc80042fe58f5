"""Times the first attention call of a new process, with an empty compile cache and then with a filled one.

    python scripts/time_first_call.py

The time runs from importing tilewise to having the result. Importing torch and starting the device are left out.
Where Python has no cached bytecode and may write none, as with PYTHONDONTWRITEBYTECODE, the imports take longer.
"""

import argparse
import importlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch


def first_call(cache: str, dim: int) -> tuple[float, str]:
    """The seconds that it took, and the backend that ran."""
    os.environ["TRITON_CACHE_DIR"] = cache
    device, length = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 64)
    q, k, v = torch.randn(3, 2, 16, length, dim, dtype=torch.bfloat16, device=device)
    q.cpu()
    start = time.perf_counter()
    tilewise = importlib.import_module("tilewise")
    tilewise.attention(q, k, v, causal=True)[0, 0, 0, 0].item()
    return time.perf_counter() - start, tilewise.explain(q, k, v, causal=True).backend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dim", type=int, default=128, help="the head dim")
    dim = parser.parse_args().dim
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, backend = process.submit(first_call, cache, dim).result()
            print(f"{state} cache: {seconds:.2f} s on the {backend} backend", flush=True)


if __name__ == "__main__":
    main()
