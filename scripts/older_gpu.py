"""Has an H100 stand in for an sm_80 or sm_89 card: with that card's tiles, shared memory and tensor-core instructions.

    TILEWISE_AS_SM=80 python scripts/older_gpu.py bench headline --contenders flash
    TILEWISE_AS_SM=89 pytest -p scripts.older_gpu -n 16 tests/fuzz

Clocks, caches, the count of processors and how many programs share one stay the H100's, so its times say only roughly
how those cards would do.
"""

import os

import torch
from triton.backends.nvidia.compiler import CUDABackend

from tilewise._kernels.shared import gpu


def stand_in() -> None:
    capability = {"80": 80, "89": 89}.get(os.environ.get("TILEWISE_AS_SM", ""))
    if capability is None:
        raise SystemExit("set TILEWISE_AS_SM to 80 or 89")
    real_gpu = gpu._real_gpu
    older = {"name": f"sm_{capability}", "capability": capability, "shared_memory": gpu._SHARED_MEMORY[capability]}
    gpu._real_gpu = lambda index: real_gpu(index)._replace(**older)
    _assemble_for_hopper()


def _assemble_for_hopper() -> None:
    """The PTX is the older card's own, so it has no stmatrix and no wide atomics. Only ptxas knows of the H100."""
    make_cubin, cache_key = CUDABackend.make_cubin, CUDABackend.hash
    CUDABackend.make_cubin = lambda self, ptx, metadata, options, _: make_cubin(self, ptx, metadata, options, 90)
    CUDABackend.hash = lambda self: f"{cache_key(self)}-assembled-for-90"


def pytest_load_initial_conftests() -> None:
    """The tests ask torch which kernels they can expect."""
    stand_in()
    torch.cuda.get_device_capability = lambda device=None: divmod(int(os.environ["TILEWISE_AS_SM"]), 10)


if __name__ == "__main__":
    from tilewise.__main__ import main

    stand_in()
    main()
