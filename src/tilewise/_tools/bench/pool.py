"""Processes that compile kernels side by side."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch


def compiling_pool(count: int) -> ProcessPoolExecutor:
    # CUDA does not survive a fork, so the workers descend from a fresh process, which pays for the imports once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "triton", __name__])
    return ProcessPoolExecutor(count, context, initializer=_keep_to_one_core)


def _keep_to_one_core() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.set_num_threads(1)
