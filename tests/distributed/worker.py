"""Runs the cases on several ranks, and saves what each rank found.

python -m tests.distributed.worker FOLDER BACKEND DEVICE RANKS
"""

import datetime
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from tilewise.distributed import all_to_all_attention, gather_sequence, ring_attention, shard_sequence
from tilewise.distributed._ranks import Ranks

CALLS = {"ring": ring_attention, "all_to_all": all_to_all_attention}
HEADS = 8


class Case(NamedTuple):
    call: str
    options: dict
    dtype: torch.dtype = torch.float64
    kv_heads: int = 2
    queries: int = 40
    keys: int = 40
    dim: int = 16
    v_dim: int = 16
    learns_sinks: bool = False
    in_pairs: bool = False


def cases_for_both_calls(**cases):
    return {f"{call} {name}": Case(call, **case) for call in CALLS for name, case in cases.items()}


CAUSAL = {"causal": True}
_KERNEL_SIZED = {"dtype": torch.bfloat16, "queries": 600, "keys": 600, "dim": 64, "v_dim": 64}
GPU_CASES = cases_for_both_calls(
    causal_bfloat16={"options": CAUSAL, **_KERNEL_SIZED}, full_bfloat16={"options": {}, **_KERNEL_SIZED}
)
CPU_CASES = {
    **GPU_CASES,
    **cases_for_both_calls(
        causal={"options": CAUSAL},
        ungrouped={"options": CAUSAL, "kv_heads": HEADS},
        multi_query={"options": CAUSAL, "kv_heads": 1, "v_dim": 8},
        shortest={"options": CAUSAL, "queries": 8, "keys": 8},
        cross={"options": {"scale": 0.5}, "queries": 24},
        softcap={"options": {"causal": True, "softcap": 1.5}},
        subgroups={"options": CAUSAL, "in_pairs": True},
    ),
    "all_to_all window": Case("all_to_all", {"window": (7, 2)}),
    "all_to_all alibi": Case("all_to_all", {"alibi_slopes": torch.linspace(0.05, 0.5, HEADS)}),
    "all_to_all sinks": Case("all_to_all", CAUSAL, learns_sinks=True),
}


def whole_inputs(case):
    """q, k, v and the output's gradient, in a model's memory order, and then the sinks if there are any."""
    generator = torch.Generator().manual_seed(0)
    shapes = [
        (case.queries, HEADS, case.dim),
        (case.keys, case.kv_heads, case.dim),
        (case.keys, case.kv_heads, case.v_dim),
        (case.queries, HEADS, case.v_dim),
    ]
    tensors = [torch.randn(2, *shape, generator=generator).to(case.dtype).transpose(1, 2) for shape in shapes]
    return *tensors, torch.randn(HEADS, generator=generator).to(case.dtype) if case.learns_sinks else None


def run_case(case, device, group):
    """The whole output, and the whole gradients of q, k, v and any sinks."""
    *whole, sinks = whole_inputs(case)
    *inputs, d_out = (shard_sequence(x.to(device).transpose(1, 2), 1, group=group).transpose(1, 2) for x in whole)
    learned = {} if sinks is None else {"sinks": sinks.requires_grad_()}
    out = CALLS[case.call](*(x.requires_grad_() for x in inputs), **case.options, **learned, group=group)
    out.backward(d_out)
    found = [gather_sequence(x, 2, group=group).cpu() for x in (out.detach(), *(x.grad for x in inputs))]
    if sinks is not None:
        dist.all_reduce(sinks.grad, group=group)
        found.append(sinks.grad)
    return found


def extreme_inputs():
    """q, k and v whose first channel gives every key one huge score, or half of them -inf. The scale is to be 1."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.zeros(1, 3, 16, 8), torch.zeros(1, 3, 16, 8), torch.randn(1, 3, 16, 8, generator=generator)
    q[..., 0] = torch.tensor([2.0**14, -(2.0**14), 2.0**100])[:, None]
    k[:, :2, :, 0] = 2.0**14
    k[:, 2, :6, 0] = k[:, 2, 10:, 0] = -(2.0**100)
    return q, k, v


def run_extreme():
    """The output and dv."""
    q, k, v = (shard_sequence(x, 2) for x in extreme_inputs())
    out = ring_attention(q, k, v.requires_grad_(), scale=1.0)
    out.sum().backward()
    return [gather_sequence(x, 2) for x in (out.detach(), v.grad)]


def heads_refusal():
    try:
        all_to_all_attention(*[torch.zeros(1, 3, 2, 8)] * 3)
    except ValueError as error:
        return str(error)
    return None


def run_rank(rank, folder, backend, device, size):
    def save(name, result):
        torch.save(result, folder / f"{name} {rank}.pt")

    torch.set_num_threads(1)
    if device == "cuda":
        torch.cuda.set_device(0)
    store = (folder / "rendezvous").as_uri()
    dist.init_process_group(backend, store, datetime.timedelta(seconds=120), world_size=size, rank=rank)
    pair = None
    if device == "cpu":
        # In these groups a member's rank is not its rank in the world.
        pair, _ = dist.new_subgroups_by_enumeration([[first, first + size // 2] for first in range(size // 2)])
        save("extreme", run_extreme())
        save("refusal", heads_refusal())
    save("positions", shard_sequence(torch.arange(4 * size), 0))
    for name, case in (CPU_CASES if device == "cpu" else GPU_CASES).items():
        save(name, run_case(case, device, pair if case.in_pairs else None))
    # A ring of one sends nothing, so this is how NCCL's point-to-point path gets to run on one GPU.
    save("passed on", Ranks(None).pass_on([torch.full((1000,), rank + 1.0, device=device)])()[0].cpu())
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, backend, device, size = sys.argv[1:]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    # Forking saves each rank from importing torch again, but CUDA does not survive it.
    method = "fork" if device == "cpu" else "spawn"
    torch.multiprocessing.start_processes(
        run_rank, (Path(folder), backend, device, int(size)), int(size), start_method=method
    )
