"""Times the first attention call of a new process, with an empty compile cache and then with a filled one.

    python scripts/time_first_call.py
    python scripts/time_first_call.py --flex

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
from torch import Tensor


def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q >= k


def first_call(cache: str, dim: int, flex: bool) -> tuple[float, str]:
    """The seconds that it took, and a few words on what ran."""
    os.environ["TRITON_CACHE_DIR"] = cache
    device, length = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 64)
    q, k, v = torch.randn(3, 2, 16, length, dim, dtype=torch.bfloat16, device=device)
    q.cpu()
    start = time.perf_counter()
    tilewise = importlib.import_module("tilewise")
    if flex:
        block_mask = tilewise.create_block_mask(causal, None, None, length, length, device)
        block_mask.kv_num_blocks.cpu()
        masked = time.perf_counter() - start
        tilewise.flex_attention(q, k, v, block_mask=block_mask)[0, 0, 0, 0].item()
        return time.perf_counter() - start, f"for flex_attention, of which {masked:.2f} s until its block mask was made"
    tilewise.attention(q, k, v, causal=True)[0, 0, 0, 0].item()
    return time.perf_counter() - start, f"on the {tilewise.explain(q, k, v, causal=True).backend} backend"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dim", type=int, default=128, help="the head dim")
    parser.add_argument("--flex", action="store_true", help="time create_block_mask and flex_attention instead")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        for state in ("cold", "warm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, what = process.submit(first_call, cache, arguments.dim, arguments.flex).result()
            print(f"{state} cache: {seconds:.2f} s {what}", flush=True)


if __name__ == "__main__":
    main()
