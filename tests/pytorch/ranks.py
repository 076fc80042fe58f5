"""The checks that need several processes. Each rank runs them all, and writes down how each one went.

Run as `python -m tests.pytorch.ranks FOLDER DEVICE`.
"""

import datetime
import functools
import json
import os
import sys
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import context_parallel_unshard
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewise
from tests.pytorch.activation import tilewise_activated
from tests.support.flex import compare_flex
from tests.support.oracle import Padding, compare, results_of
from tilewise import _dispatch
from tilewise.compat import flash_attn, flash_attn_interface

BATCH, HEADS, POSITIONS, SAME = Shard(0), Shard(1), Shard(2), Replicate()


class Rank:
    """Every rank draws the same whole tensors."""

    def __init__(self, device, size):
        self.device, self.dtype = device, torch.bfloat16 if device == "cuda" else torch.float32
        self.line = init_device_mesh(device, (size,))
        self.grid = init_device_mesh(device, (min(size, 2), max(size // 2, 1)))

    def normal(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def qkv(self, batch=2, heads=4, kv_heads=2, length=8):
        """And an upstream gradient."""
        return [self.normal(batch, count, length, 16) for count in (heads, kv_heads, kv_heads, heads)]

    def spread(self, x, *placements):
        mesh = self.line if len(placements) == 1 else self.grid
        if Partial() in placements:
            return DTensor.from_local(x / mesh.size(), mesh, placements)
        return distribute_tensor(x, mesh, placements, src_data_rank=None)

    def results(self, call, tensors, placements, kv_placements=None, **options):
        """The whole results. An option is a value, or a tensor and its placements in a list."""
        q, k, v, d_out = tensors
        spread = {name: self.spread(*x) if isinstance(x, list) else x for name, x in options.items()}
        kv = [self.spread(x, *(kv_placements or placements)) for x in (k, v)]
        d_out = self.spread(d_out, *[SAME if p.is_partial() else p for p in placements])
        return results_of(call, self.spread(q, *placements), *kv, d_out, **spread)

    def check(self, call, tensors, placements, kv_placements=None, *, gives=None, meaning=None, **options):
        found = self.results(call, tensors, placements, kv_placements, **options)
        assert found["out"].placements == (gives or placements)
        plain = {name: x[0] if isinstance(x, list) else x for name, x in options.items() if name != "return_lse"}
        compare(gathered(found), *tensors, **plain if meaning is None else meaning)


def gathered(found):
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}


def torch_sdpa(*call, **named):
    return functional.scaled_dot_product_attention(*call, **named)


def runs_of(call):
    seen, forward = [], _dispatch.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_dispatch, "forward", lambda *call: seen.append(call[0].q.shape) or forward(*call))
        call()
    return seen


def batch_and_heads(rank):
    options = {"causal": True, "return_lse": True, "alibi_slopes": rank.normal(2, 4)}
    options |= {"sinks": [rank.normal(4), SAME, BATCH], "bias": [rank.normal(4, 1, 8), SAME, SAME]}
    options["mask"] = [rank.normal(2, 1, 8, 8) > -1, BATCH, SAME]
    (shape,) = runs_of(lambda: rank.check(tilewise.attention, rank.qkv(), (BATCH, HEADS), **options))
    assert shape[:2] == (2 // rank.grid.size(0), 4 // rank.grid.size(1))


def plain_tensors_beside_dtensors(rank):
    rank.check(tilewise.attention, rank.qkv(), (HEADS, BATCH), sinks=rank.normal(4), bias=rank.normal(2, 1, 8, 8))


def key_heads_that_do_not_divide(rank):
    rank.check(tilewise.attention, rank.qkv(), (HEADS, HEADS), (HEADS, SAME))
    rank.check(tilewise.attention, rank.qkv(heads=12, kv_heads=3), (HEADS,))
    rank.check(tilewise.attention, rank.qkv(kv_heads=1), (HEADS,), (SAME,))


def other_placements_are_redistributed(rank):
    rank.check(tilewise.attention, rank.qkv(), (BATCH, POSITIONS), gives=(BATCH, HEADS), causal=True)
    rank.check(tilewise.attention, rank.qkv(), (Partial(),), gives=(HEADS,))
    uneven = SAME if rank.line.size() > 1 else BATCH
    rank.check(tilewise.attention, rank.qkv(batch=3, heads=1, kv_heads=1), (BATCH,), gives=(uneven,))


def the_output_keeps_the_order_of_q(rank):
    x = rank.normal(2, 8, 4, 16)
    for placement in (Shard(2), Shard(1)):
        q = rank.spread(x, placement).transpose(1, 2)
        out = tilewise.attention(q, q, q).transpose(1, 2).view(2, 8, 64).full_tensor()
        compare({"out": out.view(x.shape).transpose(1, 2)}, *[x.transpose(1, 2)] * 3)


def dropout(rank):
    """With v the identity, the output is the weights that were kept."""
    q, k, _, d_out = rank.qkv(heads=2, length=16)
    tensors = q, k, torch.eye(16).to(q).repeat(2, 2, 1, 1), d_out
    for seed in (0, dist.get_rank()):
        with torch.random.fork_rng([0] if q.is_cuda else []):
            torch.manual_seed(seed)
            found = gathered(rank.results(tilewise.attention, tensors, (HEADS, SAME), dropout_p=0.5))
        kept = found["out"] != 0
        assert not torch.equal(kept[:, 0], kept[:, 1])
        assert torch.equal(rank.spread(kept.int(), BATCH, HEADS).full_tensor(), kept.int())
        compare(found, *tensors, dropout_factors=kept * 2.0)


def drop_ins(rank):
    tensors, mask = rank.qkv(), rank.normal(2, 1, 8, 8) > -1
    options = {"attn_mask": [mask, BATCH, SAME], "enable_gqa": True, "meaning": {"mask": mask}}
    for call in (tilewise.scaled_dot_product_attention, tilewise.replace_sdpa()(torch_sdpa)):
        assert len(runs_of(functools.partial(rank.check, call, tensors, (BATCH, HEADS), **options))) == 1
    for adapter in (flash_attn, flash_attn_interface):

        def call(*qkv, adapter=adapter, **options):
            return adapter.flash_attn_func(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)

        rank.check(call, tensors, (BATCH, HEADS), causal=True)


def replace_sdpa_in_inference_mode(rank):
    x, found = rank.qkv()[0], {}
    with torch.inference_mode(), tilewise.replace_sdpa():
        assert len(runs_of(lambda: found.update(out=torch_sdpa(*[rank.spread(x, HEADS)] * 3)))) == 1
        found = gathered(found)
    compare(found, x, x, x)


def packed(rank):
    tokens = [x[0].transpose(0, 1) for x in rank.qkv()[:3]]
    offsets = torch.tensor([0, 3, 8], dtype=torch.int32, device=rank.device)
    out = tilewise.varlen_attention(*(rank.spread(x, SAME, HEADS) for x in tokens), offsets).full_tensor()
    padding = Padding.from_offsets(offsets)
    compare({"out": padding.dense(out)}, *map(padding.dense, tokens), mask=padding.mask_with(padding))


def functions_get_the_indices_of_the_whole(rank):
    def score_mod(score, b, h, q, k, table):
        return score * (b + 1) + table[h, k]

    def block_mask(starts):
        return tilewise.create_block_mask(lambda b, h, q, k: k >= starts[b] + h, 2, 4, 8, 8, rank.device, 4)

    tensors, table, starts = rank.qkv(), rank.normal(4, 8).float(), torch.tensor([0, 3], device=rank.device)
    leaves = [rank.spread(x, BATCH, HEADS).requires_grad_() for x in tensors[:3]]
    leaves.append(rank.spread(table, SAME, BATCH).requires_grad_())
    mask = block_mask(rank.spread(starts, BATCH, SAME))
    out = tilewise.flex_attention(*leaves[:3], lambda *at: score_mod(*at, leaves[3]), mask, enable_gqa=True)
    gradients = torch.autograd.grad(out, leaves, rank.spread(tensors[3], BATCH, HEADS))
    found = dict(zip(("out", "dq", "dk", "dv", "d0"), (out.detach(), *gradients), strict=True))
    compare_flex(gathered(found), *tensors, None, score_mod, [table], block_mask(starts))


def fp8_and_out(rank):
    q, k, v = (x.bfloat16() for x in rank.qkv()[:3])
    spread = [rank.spread(x, BATCH, HEADS) for x in (q, k, v)]
    out = tilewise.attention(*spread, precision="fp8", out=torch.empty_like(spread[0]))
    torch.testing.assert_close(out.full_tensor(), tilewise.attention(q, k, v, precision="fp8"))


def refusals(rank):
    x = rank.qkv()[0]
    spread, few = rank.spread(x, HEADS), rank.normal(1)
    slots = torch.arange(2, device=rank.device)
    calls = {
        "but k is not": lambda: tilewise.attention(spread, x, x),
        "k is on another device mesh": lambda: tilewise.attention(spread, *[rank.spread(x, SAME, SAME)] * 2),
        r"sinks has shape \(1,\); it must be \(4,\)": lambda: tilewise.attention(*[spread] * 3, sinks=few),
        "out and q": lambda: tilewise.attention(*[spread] * 3, out=x),
        "q is a DTensor, which cached": lambda: tilewise.cached_attention(*[spread] * 3, 8),
        "k_cache is a DTensor, which cached": lambda: tilewise.cached_attention(x, spread, spread, 0, k=x, v=x),
        "k_cache is a DTensor, which write": lambda: tilewise.write_cache(x[:, :, 0], None, spread, None, slots),
        "under a torch.func": lambda: torch.func.grad(lambda y: tilewise.attention(y, y, y).sum())(spread),
    }
    if rank.line.size() > 1:
        calls["by h, which counts to 4"] = lambda: tilewise.flex_attention(
            *[spread] * 3, lambda s, b, h, *_: s + few[h]
        )
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def double_backward(rank):
    x = rank.qkv()[0].float()

    def penalty(call):
        leaf = rank.spread(x, BATCH, SAME).requires_grad_()
        (gradient,) = torch.autograd.grad((call(leaf, leaf, leaf) * leaf).sum(), leaf, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), leaf)[0].full_tensor()

    with pytest.raises(RuntimeError, match="no second derivative"):
        penalty(tilewise.attention)
    with sdpa_kernel(SDPBackend.MATH), pytest.warns(RuntimeWarning, match="second derivative"):
        found, wanted = penalty(tilewise.replace_sdpa()(torch_sdpa)), penalty(torch_sdpa)
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-3)


def torchs_context_parallel(rank):
    def ring(*qkv):
        if rank.device == "cuda":
            return torch_sdpa(*qkv, is_causal=True)
        # torch's SDPA picks this operator only on a GPU, and has no ring for the one that it picks on a CPU.
        spread = [DTensor.from_local(x, rank.line, [POSITIONS]) for x in qkv]
        return torch.ops.aten._scaled_dot_product_flash_attention(*spread, is_causal=True)[0].to_local()

    whole, found = rank.qkv(kv_heads=4, length=16), {}
    parts = [x.clone() for x in whole]
    sharding = context_parallel(rank.line, buffers=parts, buffer_seq_dims=[2] * 4)
    with tilewise_activated(), sdpa_kernel(SDPBackend.FLASH_ATTENTION), sharding:
        assert len(runs_of(lambda: found.update(results_of(ring, *parts)))) == rank.line.size()
        for direct in (tilewise.attention, tilewise.scaled_dot_product_attention, tilewise.flex_attention):
            with pytest.raises(RuntimeError, match="only this rank's keys"):
                direct(*parts[:3])
    found = dict(zip(found, context_parallel_unshard(rank.line, list(found.values()), [2] * 4), strict=True))
    compare(found, *whole, causal=True)


def replace_sdpa_leaves_the_ring_to_torch(rank):
    parts = rank.qkv(kv_heads=4, length=16)[:3]
    # On a CPU, only the math backend takes sharded positions.
    backend = SDPBackend.FLASH_ATTENTION if rank.device == "cuda" else SDPBackend.MATH
    with sdpa_kernel(backend), context_parallel(rank.line, buffers=parts, buffer_seq_dims=[2] * 3):
        wanted = torch_sdpa(*parts, is_causal=rank.device == "cuda")
        with tilewise.replace_sdpa(), pytest.warns(RuntimeWarning, match="leaves a call on torch.*TILEWISE"):
            assert torch.equal(torch_sdpa(*parts, is_causal=rank.device == "cuda"), wanted)


CHECKS = [
    batch_and_heads,
    plain_tensors_beside_dtensors,
    key_heads_that_do_not_divide,
    other_placements_are_redistributed,
    the_output_keeps_the_order_of_q,
    dropout,
    drop_ins,
    replace_sdpa_in_inference_mode,
    packed,
    functions_get_the_indices_of_the_whole,
    fp8_and_out,
    refusals,
    double_backward,
    torchs_context_parallel,
    replace_sdpa_leaves_the_ring_to_torch,
]


def run_rank(number, folder, device, size):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    store, patience = (folder / "rendezvous").as_uri(), datetime.timedelta(seconds=60)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store, patience, world_size=size, rank=number)
    rank, outcomes = Rank(device, size), {}
    for check in CHECKS:
        torch.manual_seed(0)
        try:
            check(rank)
            outcomes[check.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[check.__name__] = traceback.format_exc()
    (folder / f"{number}.json").write_text(json.dumps(outcomes))
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, device = Path(sys.argv[1]), sys.argv[2]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1")
    if device == "cuda":
        # NCCL refuses two ranks on one GPU.
        run_rank(0, folder, device, 1)
    else:
        # The ranks would each import the compiler and the backends, and forked ones share that work.
        import torch._dynamo

        torch.set_num_threads(1)
        tilewise.attention(*torch.ones(3, 1, 1, 1, 16))
        torch.multiprocessing.start_processes(run_rank, (folder, device, 4), 4, start_method="fork")
