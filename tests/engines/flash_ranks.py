"""Runs the packages that spread flash-attn over ranks, on two CPU processes."""

import datetime
import functools
import importlib
import os
from pathlib import Path

import torch
import torch.distributed as dist

from tests.engines.flash_cases import DOCUMENTS, LENGTH, installed, save_results, whole_inputs, with_gradients

RANKS = 2


def contiguous(tokens):
    return tokens.chunk(RANKS)[dist.get_rank()]


def zigzag(tokens):
    chunks = tokens.chunk(2 * RANKS)
    return torch.cat([chunks[dist.get_rank()], chunks[-1 - dist.get_rank()]])


def striped(tokens):
    return tokens[dist.get_rank() :: RANKS]


def on_shard(call, shard, batch=2, cuts=(0, LENGTH)):
    """This rank's results, with zeros for the other's tokens. Each run between two cuts is sharded on its own."""
    own = torch.cat([shard(run) for run in torch.arange(LENGTH).tensor_split(cuts[1:-1])])
    whole = whole_inputs(batch)
    found = with_gradients(call, *(x[:, own] for x in whole))
    return {name: torch.zeros_like(whole[0]).index_copy(1, own, x) for name, x in found.items()}


def ring(function, shard, causal=True):
    import ring_flash_attn

    return on_shard(functools.partial(getattr(ring_flash_attn, function), causal=causal), shard)


def packed_ring(function, shard):
    import ring_flash_attn

    offsets = torch.tensor(DOCUMENTS, dtype=torch.int32) // RANKS

    def call(q, k, v):
        return getattr(ring_flash_attn, function)(q[0], k[0], v[0], offsets, int(offsets.diff().max()), causal=True)[
            None
        ]

    return on_shard(call, shard, batch=1, cuts=DOCUMENTS)


def gathered_keys():
    from ring_flash_attn import llama3_flash_attn_prepare_cu_seqlens, llama3_flash_attn_varlen_func

    offsets = torch.tensor(DOCUMENTS, dtype=torch.int32)
    *lengths, keys = llama3_flash_attn_prepare_cu_seqlens(offsets, True, dist.get_rank(), RANKS)

    def call(q, k, v):
        return llama3_flash_attn_varlen_func(q[0], k[0], v[0], *lengths, 1, keys, causal=True)[None]

    return on_shard(call, contiguous, batch=1)


def yunchang_ring(kind, version, shard, causal=True):
    import yunchang
    from yunchang.kernels import AttnType

    yunchang.set_seq_parallel_pg(1, RANKS, dist.get_rank(), RANKS)
    layer = yunchang.LongContextAttention(ring_impl_type=kind, attn_type=AttnType[version])
    return on_shard(functools.partial(layer, causal=causal), shard)


def yunchang_ulysses(version):
    import yunchang
    from yunchang.kernels import AttnType

    layer = yunchang.UlyssesAttention(dist.group.WORLD, attn_type=AttnType[version])
    return on_shard(functools.partial(layer, causal=True), contiguous)


def diffusers_parallel(ring_degree):
    from diffusers import ContextParallelConfig, ParallelConfig
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    degrees = ring_degree, RANKS // ring_degree
    config = ParallelConfig(ContextParallelConfig(*degrees))
    mesh = dist.init_device_mesh("cpu", degrees, mesh_dim_names=("ring", "ulysses"))
    config.setup(dist.get_rank(), RANKS, torch.device("cpu"), mesh=mesh)
    return on_shard(functools.partial(dispatch_attention_fn, backend="flash", parallel_config=config), contiguous)


CASES = {
    "ring_flash_attn full": lambda: ring("ring_flash_attn_func", contiguous, causal=False),
    "ring_flash_attn causal": lambda: ring("ring_flash_attn_func", contiguous),
    "ring_flash_attn zigzag causal": lambda: ring("zigzag_ring_flash_attn_func", zigzag),
    "ring_flash_attn striped causal": lambda: ring("stripe_flash_attn_func", striped),
    "ring_flash_attn causal documents": lambda: packed_ring("ring_flash_attn_varlen_func", contiguous),
    "ring_flash_attn zigzag causal documents": lambda: packed_ring("zigzag_ring_flash_attn_varlen_func", zigzag),
    "ring_flash_attn llama3 causal documents": gathered_keys,
    "yunchang causal": lambda: yunchang_ring("basic", "FA", contiguous),
    "yunchang zigzag causal": lambda: yunchang_ring("zigzag", "FA", zigzag),
    "yunchang striped causal": lambda: yunchang_ring("strip", "FA", striped),
    # yunchang's ring passes causal=False to FlashAttention-3, whatever it was asked for.
    "yunchang FA3 full": lambda: yunchang_ring("basic", "FA3", contiguous, causal=False),
    "yunchang ulysses causal": lambda: yunchang_ulysses("FA"),
    "yunchang ulysses FA3 causal": lambda: yunchang_ulysses("FA3"),
    "diffusers ring full": lambda: diffusers_parallel(RANKS),
    "diffusers ulysses full": lambda: diffusers_parallel(1),
}


def restore_removed_names():
    """The two ring packages import names that today's torch and transformers have dropped."""
    if not hasattr(torch.jit, "script"):
        torch.jit.script = torch.jit._script.script
    if installed("ring_flash_attn"):
        from transformers import modeling_flash_attention_utils, utils

        modeling_flash_attention_utils.is_flash_attn_greater_or_equal_2_10 = utils.is_flash_attn_greater_or_equal_2_10


def run_rank(rank, folder):
    store = (Path(folder) / "store").as_uri()
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=60), RANKS, rank)
    save_results(CASES, folder, rank)
    dist.destroy_process_group()


def run_ranks(folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    restore_removed_names()
    # Imported before the fork, they are paid for once.
    for module in ("ring_flash_attn", "yunchang", "diffusers.models.attention_dispatch"):
        if installed(module.partition(".")[0]):
            importlib.import_module(module)
    torch.multiprocessing.start_processes(run_rank, (folder,), RANKS, start_method="fork")
