"""The balanced order: of 2n equal chunks of a sequence, rank r of n holds chunk r and then chunk 2n - 1 - r.

An early chunk sees few keys under a causal mask and a late one sees many, so each rank's pair costs the same.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise._api.arguments import integer, required_tensor
from tilewise._problem import FP8_DTYPES
from tilewise.distributed._ranks import Ranks


def shard_sequence(x: Tensor, dim: int, *, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """This rank's share of a whole sequence, in the balanced order. Differentiable, and sends nothing."""
    ranks = Ranks(group)
    dim = _sequence_axis("x", x, dim)
    if x.shape[dim] % (2 * ranks.size):
        raise ValueError(
            f"x has {x.shape[dim]} tokens in dim {dim}, which {ranks.size} ranks cannot share "
            f"in two equal chunks each; pad it to a multiple of {2 * ranks.size}"
        )
    return torch.cat(pairs_by_rank(x, dim, ranks.size)[ranks.rank], dim)


def gather_sequence(shard: Tensor, dim: int, *, group: "dist.ProcessGroup | None" = None) -> Tensor:
    """The whole sequence in its natural order, on every rank. It has no gradient."""
    ranks = Ranks(group)
    dim = _sequence_axis("shard", shard, dim)
    _check_halves(f"dim {dim} of shard", shard.shape[dim])
    if shard.is_meta:
        raise ValueError("shard is a meta tensor, which holds nothing to send; pass one with values")
    if shard.requires_grad and torch.is_grad_enabled():
        raise ValueError("shard requires a gradient, which gather_sequence does not carry; detach it")
    return in_natural_order(ranks.gather(shard), dim)


def _sequence_axis(name: str, tensor: Tensor, dim: int) -> int:
    rank, dim = required_tensor(name, tensor).ndim, integer("dim", dim)
    if not -rank <= dim < rank:
        raise ValueError(f"dim is {dim}, but {name} has shape {tuple(tensor.shape)}; give the axis of its tokens")
    return dim


def pairs_by_rank(whole: Tensor, dim: int, ranks: int) -> list[tuple[Tensor, Tensor]]:
    chunks = whole.tensor_split(2 * ranks, dim)
    return [(chunks[rank], chunks[-1 - rank]) for rank in range(ranks)]


def in_natural_order(shards: Sequence[Tensor], dim: int) -> Tensor:
    early, late = zip(*(shard.tensor_split(2, dim) for shard in shards), strict=True)
    return torch.cat(early + late[::-1], dim)


def check_shards(q: Tensor, k: Tensor, ordered: bool) -> None:
    """What both calls ask of their inputs, beyond what `attention` does. `ordered` means that positions matter."""
    if q.dtype in FP8_DTYPES:
        raise TypeError(f"q is {q.dtype}, which sharded attention does not take; use float16 or bfloat16")
    if q.numel() == 0 or k.numel() == 0:
        raise ValueError(f"q has shape {tuple(q.shape)} and k {tuple(k.shape)}; no shard may be empty")
    if ordered:
        _check_halves("q", q.shape[2])
        if k.shape[2] != q.shape[2]:
            raise ValueError(
                f"q has {q.shape[2]} tokens and k has {k.shape[2]}; where positions matter they must be equal"
            )


def _check_halves(name: str, tokens: int) -> None:
    if tokens % 2:
        raise ValueError(f"{name} has {tokens} tokens, but a shard is two equal chunks; make it with shard_sequence")
