"""Attention on DTensors: each rank makes a plain call on its part of the batch and the heads.

A sharding strategy for the operators would not do, since a rank must pick its key heads, draw its own dropout mask,
and give a user's functions the indices of the whole tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tilewise._checks import describe, named_tensors
from tilewise._mods.program import parse
from tilewise._ops.fields import BY_KV_HEAD, NAMES, full_rank
from tilewise._ops.routing import torch_ring_is_on
from tilewise._ops.shards import BATCH, HEADS, Shards
from tilewise._ops.transforms import Forward
from tilewise._problem import BlockLists, Captured, Options, Tensors

# Odd, with bits all over, so that no two parts get seeds that differ only as two sequences' numbers do.
_SEED_STEP = 0x9E3779B9
_INDICES = {"b": BATCH, "h": HEADS}


def attend(forward: Forward, tensors: Tensors, options: Options) -> tuple[Tensor, Tensor | None]:
    shards = Shards(_checked_q(tensors))
    if not torch.compiler.is_dynamo_compiling():
        # The rank's own call is checked too, but its errors would give the shapes of shards.
        describe(tensors, options)
    local: dict[str, Any] = {}
    for name, x in zip(NAMES, tensors, strict=False):
        if isinstance(x, Tensor):
            local[name] = _local_field(shards, name, x, tensors)
    if tensors.captured is not None and options.functions is not None:
        by_score, by_mask, lists = tensors.captured
        score = _local_program("score_mod", options.functions.score, by_score, shards)
        mask = _local_program("mask_mod", options.functions.mask, by_mask, shards)
        options = options._replace(functions=options.functions._replace(score=score, mask=mask))
        if lists is not None:
            lists = BlockLists(*[x if x is None else shards.local(x, x.ndim) for x in lists])  # type: ignore[arg-type]
        local["captured"] = Captured(tuple(map(shards.local, by_score)), tuple(map(shards.local, by_mask)), lists)
    out, stats = forward(Tensors(**local), options)
    stats = shards.whole(stats, batch_axis=1, head_axis=2) if stats is not None and options.stat_planes else None
    return shards.whole_in_order_of(tensors.q, out), stats


def by_batch_and_head(call: Callable[[Tensor], tuple[Tensor, Tensor]], x: Any) -> tuple[Tensor, Tensor]:
    shards = Shards(x)
    first, second = call(shards.local(x, x.ndim))
    return shards.whole_in_order_of(x, first), shards.whole(second)


def _checked_q(tensors: Tensors) -> DTensor:
    named = named_tensors(tensors)
    if tensors.captured is not None:
        for reader, read in zip(("score_mod", "mask_mod", "block_mask"), tensors.captured, strict=True):
            named |= {f"tensor {place} of {reader}": x for place, x in enumerate(read or ()) if x is not None}
    spread = {name: x for name, x in named.items() if isinstance(x, DTensor)}
    first = next(iter(spread))
    if tensors.cache_lengths is not None:
        raise TypeError(f"{first} is a DTensor, which cached_attention does not take; pass each rank's to_local()")
    for name in "qkv":
        if name not in spread:
            raise TypeError(f"{first} is a DTensor but {name} is not; wrap {name} with DTensor.from_local")
    for name, x in spread.items():
        if x.device_mesh != spread["q"].device_mesh:
            raise ValueError(f"{name} is on another device mesh than q; distribute both over one mesh")
        if name in ("q", "k", "v") and any([p.is_shard(2) for p in x.placements]) and torch_ring_is_on():  # noqa: C419
            raise NotImplementedError(
                f"{name} is sharded by position under torch's context parallelism, which may have reordered it; "
                "call torch's scaled_dot_product_attention after activate_flash_attention_impl('TILEWISE')"
            )
    return spread["q"]


def _local_field(shards: Shards, name: str, x: Tensor, tensors: Tensors) -> Tensor:
    if name == "dropout_seed":
        # Replicas must drop the same weights, and parts different ones, however the ranks were seeded.
        part = shards.part(BATCH) * shards.parts[HEADS] + shards.part(HEADS)
        return (shards.summed_over_replicas(x) + part * _SEED_STEP) & 0xFFFFFFFF
    rank, kv_heads = full_rank(name, x.ndim), tensors.k.shape[1]
    if rank is None or name not in BY_KV_HEAD or kv_heads % shards.parts[HEADS] == 0:
        return shards.local(x, rank)
    x, axis = shards.local(x, rank, whole_heads=True), HEADS + x.ndim - rank
    if axis < 0 or x.shape[axis] == 1:
        return x
    group, first, count = tensors.q.shape[1] // kv_heads, shards.first(HEADS), shards.count(HEADS)
    if group % count == 0:
        return x.narrow(axis, first // group, 1)
    # The rank's heads cut through a group, so each gets a copy of its key head.
    return torch.cat([x.narrow(axis, head // group, 1) for head in range(first, first + count)], axis)


def _local_program(reader: str, program: str | None, read: Sequence[Tensor], shards: Shards) -> str | None:
    if program is None:
        return None
    for position, own, index in _direct_indices(program):
        axis, size = _INDICES[index], read[position].shape[own]
        whole = shards.count(axis) * shards.parts[axis]
        if shards.parts[axis] > 1 and size < whole:
            raise ValueError(
                f"{reader} indexes an axis of {size} by {index}, which counts to {whole} over all ranks; "
                "capture the whole tensor, or a DTensor"
            )
    return _shifted(program, shards.first(BATCH), shards.first(HEADS))


def _direct_indices(program: str) -> tuple[tuple[int, int, str], ...]:
    """Each captured tensor's position and axis that b or h indexes as it is, and which of the two does."""
    nodes = parse(program)
    loads = [node for node in nodes if node.op == "load"]
    indices = [(int(load.value), axis, nodes[i].op) for load in loads for axis, i in enumerate(load.operands)]
    return tuple(index for index in indices if index[2] in _INDICES)


def _shifted(program: str, first_sequence: int, first_head: int) -> str:
    """The program with these added to b and h."""
    lines: list[str] = []
    renamed: dict[str, str] = {}
    for number, line in enumerate(program.split(";")):
        lines.append(" ".join(renamed.get(word, word) for word in line.split()))
        if offset := {"b": first_sequence, "h": first_head}.get(line):
            lines.append(f"add %{len(lines) - 1} {offset}")
        renamed[f"%{number}"] = f"%{len(lines) - 1}"
    return ";".join(lines)


# Dynamo runs them while tracing. The mark is the one that torch.compiler.assume_constant_result sets.
_direct_indices._dynamo_marked_constant = _shifted._dynamo_marked_constant = True  # type: ignore[attr-defined]
