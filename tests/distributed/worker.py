"""Runs the cases on several ranks, and saves what each rank found.

python -m tests.distributed.worker FOLDER BACKEND DEVICE RANKS [RANKS ...]
"""

import datetime
import itertools
import os
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import tilewise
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
    offsets: tuple[int, ...] | None = None


def cases_for_both_calls(**cases):
    return {f"{call} {name}": Case(call, **case) for call in CALLS for name, case in cases.items()}


def documents(*lengths, before=0, after=0):
    """The fields of a packed case. Tokens `before` and `after` belong to no document."""
    offsets = tuple(itertools.accumulate(lengths, initial=before))
    return {"offsets": offsets, "queries": offsets[-1] + after, "keys": offsets[-1] + after}


def same_document(offsets, tokens):
    document = torch.bucketize(torch.arange(tokens), torch.tensor(offsets), right=True)
    return (document[:, None] == document) & (document > 0) & (document < len(offsets))


CAUSAL = {"causal": True}
_KERNEL_SIZED = {"dtype": torch.bfloat16, "queries": 600, "keys": 600, "dim": 64, "v_dim": 64}
_KERNEL_SIZED_DOCUMENTS = _KERNEL_SIZED | documents(3, 70, 0, 401, 1, 17, 9)
_UNEVEN = documents(5, 0, 23, 1, 2, 10)
GPU_CASES = {
    **cases_for_both_calls(
        causal_bfloat16={"options": CAUSAL, **_KERNEL_SIZED},
        full_bfloat16={"options": {}, **_KERNEL_SIZED},
        causal_documents_bfloat16={"options": CAUSAL, **_KERNEL_SIZED_DOCUMENTS},
        windowed_documents_bfloat16={"options": {"window": (130, 40)}, **_KERNEL_SIZED_DOCUMENTS},
    ),
    "ring window_bfloat16": Case("ring", {"causal": True, "window": (200, 0)}, **_KERNEL_SIZED),
}
CPU_CASES = {
    **{name: case if case.offsets else case._replace(queries=280, keys=280) for name, case in GPU_CASES.items()},
    **cases_for_both_calls(
        causal={"options": CAUSAL},
        ungrouped={"options": CAUSAL, "kv_heads": HEADS},
        multi_query={"options": CAUSAL, "kv_heads": 1, "v_dim": 8},
        shortest={"options": CAUSAL, "queries": 8, "keys": 8},
        cross={"options": {"scale": 0.5}, "queries": 24},
        softcap={"options": {"causal": True, "softcap": 1.5}},
        subgroups={"options": CAUSAL, "in_pairs": True},
        window={"options": {"window": (7, 2)}},
        narrow_window={"options": {"causal": True, "window": (1, None), "softcap": 1.5}},
        causal_documents={"options": CAUSAL, **_UNEVEN},
        full_documents={"options": {"scale": 0.5}, "kv_heads": 1, "v_dim": 8, **_UNEVEN},
        windowed_documents={"options": {"window": (4, 6), "deterministic": True}, **_UNEVEN},
        long_among_short={"options": {"causal": True, "window": (5, 0)}, **documents(*[2] * 9, 70, *[3, 1] * 8)},
        tokens_outside_documents={"options": CAUSAL, **documents(9, 14, before=2, after=10)},
        fewer_tokens_than_ranks={"options": {}, **documents(1)},
        documents_in_subgroups={"options": {"window": (None, 3)}, "in_pairs": True, **_UNEVEN},
    ),
    "all_to_all alibi": Case("all_to_all", {"alibi_slopes": torch.linspace(0.05, 0.5, HEADS)}),
    "all_to_all sinks": Case("all_to_all", CAUSAL, learns_sinks=True),
    "all_to_all documents with alibi and sinks": Case(
        "all_to_all", {"alibi_slopes": torch.linspace(0.05, 0.5, HEADS)}, learns_sinks=True, **_UNEVEN
    ),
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
    batch = 2 if case.offsets is None else 1
    tensors = [torch.randn(batch, *shape, generator=generator).to(case.dtype).transpose(1, 2) for shape in shapes]
    return *tensors, torch.randn(HEADS, generator=generator).to(case.dtype) if case.learns_sinks else None


def attend_in_shards(call, whole, offsets, group=None, **options):
    """The whole output and gradients of q, k and v, from these and the output's gradient. All are dense."""
    sharding = {"offsets": None if offsets is None else torch.tensor(offsets, dtype=torch.int32), "group": group}
    shards = [shard_sequence(x.transpose(1, 2), 1, **sharding) for x in whole]
    *inputs, d_out = (x.transpose(1, 2) if offsets is None else x[0] for x in shards)
    out = call(*(x.requires_grad_() for x in inputs), **options, **sharding)
    out.backward(d_out)
    found = [out.detach(), *(x.grad for x in inputs)]
    if offsets is None:
        return [gather_sequence(x, 2, group=group).cpu() for x in found]
    return [gather_sequence(x, 0, length=whole[0].shape[2], **sharding).transpose(0, 1)[None].cpu() for x in found]


def run_case(case, device, group):
    """The whole output, and the whole gradients of q, k, v and any sinks."""
    *whole, sinks = whole_inputs(case)
    learned = {} if sinks is None else {"sinks": sinks.requires_grad_()}
    whole = [x.to(device) for x in whole]
    found = attend_in_shards(CALLS[case.call], whole, case.offsets, group, **case.options, **learned)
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


# Offsets and a window.
EXTREME_CASES = {
    "plain": (None, None),
    "window": (None, (5, 3)),
    "documents": ((0, 3, 16), None),
    "both": ((0, 13, 16), (5, 3)),
}


def run_extreme(offsets, window):
    """The output and dv."""
    q, k, v = extreme_inputs()
    out, _, _, dv = attend_in_shards(ring_attention, (q, k, v, torch.ones_like(v)), offsets, scale=1.0, window=window)
    return [out, dv]


def shard_and_gather_numbers():
    """This rank's shard of the numbers from 1 to 13, the gathered whole, and the gradient of the shard's sum."""
    numbers, offsets = torch.arange(1.0, 14, requires_grad=True), torch.tensor([0, 9, 13])
    shard = shard_sequence(numbers, -1, offsets=offsets)
    shard.sum().backward()
    return shard.detach(), gather_sequence(shard.detach(), -1, offsets=offsets), numbers.grad


def refusal(call, x, **options):
    try:
        call(x, x, x, **options)
    except ValueError as error:
        return str(error)
    return None


def load_lazy_imports():
    """They take longer than all the cases, so the ranks inherit them."""
    x = torch.ones(1, 1, 1, 8, requires_grad=True)
    tilewise.attention(x, x, x).backward(x.detach())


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
        for name, extreme in EXTREME_CASES.items():
            save(f"extreme {name}", run_extreme(*extreme))
        save("numbers", shard_and_gather_numbers())
        save("heads refused", refusal(all_to_all_attention, torch.zeros(1, 3, 2, 8)))
        one_token = {"x": torch.zeros(1, 2, 8), "offsets": torch.tensor([0, 1])}
        save("backend refused", refusal(ring_attention, **one_token, backend="hopper"))
    save("positions", shard_sequence(torch.arange(4 * size), 0))
    for name, case in (CPU_CASES if device == "cpu" else GPU_CASES).items():
        save(name, run_case(case, device, pair if case.in_pairs else None))
    # A ring of one sends nothing, so this is how NCCL's point-to-point path gets to run on one GPU.
    save("passed on", Ranks(None).pass_on([torch.full((1000,), rank + 1.0, device=device)])()[0].cpu())
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, backend, device, *sizes = sys.argv[1:]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    # Forking saves each rank from importing torch again, but CUDA does not survive it.
    method = "fork" if device == "cpu" else "spawn"
    if method == "fork":
        torch.set_num_threads(1)
        load_lazy_imports()
    for size in sizes:
        (results := Path(folder, size)).mkdir()
        arguments = results, backend, device, int(size)
        torch.multiprocessing.start_processes(run_rank, arguments, int(size), start_method=method)
