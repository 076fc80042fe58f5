"""Has an H100 stand in for an sm_80 or sm_89 card: with that card's tiles, shared memory and tensor-core instructions.

    TILEWISE_AS_SM=80 python scripts/older_gpu.py bench headline --contenders flash
    TILEWISE_AS_SM=89 pytest -p scripts.older_gpu -n 16 tests/fuzz

Clocks, caches and the count of processors stay the H100's, so its times say only roughly how those cards would do.
"""

import os

import torch
from triton.backends.compiler import GPUTarget

from tilewise._kernels.shared import gpu, launch


def stand_in() -> None:
    capability = {"80": 80, "89": 89}.get(os.environ.get("TILEWISE_AS_SM", ""))
    if capability is None:
        raise SystemExit("set TILEWISE_AS_SM to 80 or 89")
    real_gpu = gpu._real_gpu
    older = {"name": f"sm_{capability}", "capability": capability, "shared_memory": gpu._SHARED_MEMORY[capability]}
    gpu._real_gpu = lambda index: real_gpu(index)._replace(**older)
    launch.GPUTarget = lambda backend, _, lanes: GPUTarget(backend, 90, lanes)
    os.environ["DISABLE_MMA_V3"] = "1"


def pytest_load_initial_conftests() -> None:
    """The tests ask torch which kernels they can expect."""
    stand_in()
    torch.cuda.get_device_capability = lambda device=None: divmod(int(os.environ["TILEWISE_AS_SM"]), 10)


if __name__ == "__main__":
    from tilewise.__main__ import main

    stand_in()
    main()
