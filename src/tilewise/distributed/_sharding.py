"""The balanced order: of 2n equal chunks of a sequence, rank r of n holds chunk r and then chunk 2n - 1 - r.

An early chunk sees few keys under a causal mask and a late one sees many, so each rank's pair costs the same.
Packed documents have an order of their own, which `_documents` works out.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise._api.arguments import integer, required_tensor
from tilewise.distributed._documents import check_room, inverse_of, positions_of, read_offsets, shards_of
from tilewise.distributed._ranks import Ranks
from tilewise.distributed._untraced import untraced


def shard_sequence(
    x: Tensor, dim: int, *, offsets: Tensor | None = None, group: "dist.ProcessGroup | None" = None
) -> Tensor:
    """This rank's share of a whole sequence, in the balanced order. Differentiable, and sends nothing.

    With the `offsets` of packed documents, x may have any length. Each rank gets that over the number of ranks,
    rounded up, and a rank that is short of tokens gets zeros at its end.
    """
    ranks = Ranks(group)
    dim = _sequence_axis("x", x, dim)
    if offsets is not None:
        return _shard_documents(x, dim, offsets, ranks)
    if x.shape[dim] % (2 * ranks.size):
        raise ValueError(
            f"x has {x.shape[dim]} tokens in dim {dim}, which {ranks.size} ranks cannot share "
            f"in two equal chunks each; pad it to a multiple of {2 * ranks.size}"
        )
    return torch.cat(pairs_by_rank(x, dim, ranks.size)[ranks.rank], dim)


def gather_sequence(
    shard: Tensor,
    dim: int,
    *,
    offsets: Tensor | None = None,
    length: int | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """The whole sequence in its natural order, on every rank. It has no gradient.

    `offsets` are those that `shard_sequence` got. The result then ends with the last document, unless `length` says
    how many tokens the sequence had.
    """
    ranks = Ranks(group)
    dim = _sequence_axis("shard", shard, dim)
    if shard.is_meta:
        raise ValueError("shard is a meta tensor, which holds nothing to send; pass one with values")
    if shard.requires_grad and torch.is_grad_enabled():
        raise ValueError("shard requires a gradient, which gather_sequence does not carry; detach it")
    if offsets is not None:
        return _gather_documents(shard, dim, offsets, length, ranks)
    if length is not None:
        raise ValueError("length is given without offsets, and only documents are padded; leave it unset")
    check_halves(f"dim {dim} of shard", shard.shape[dim])
    return in_natural_order(ranks.gather(shard), dim)


@untraced
def _shard_documents(x: Tensor, dim: int, offsets: Tensor, ranks: Ranks) -> Tensor:
    bounds, length = read_offsets(offsets), x.shape[dim]
    if bounds[-1] > length:
        raise ValueError(f"offsets ends at {bounds[-1]}, but x has {length} tokens in dim {dim}; pass the whole of x")
    pieces = shards_of(bounds, ranks.size, -(-length // ranks.size))[ranks.rank]
    padding = sum(len(range(max(tokens.start, length), tokens.stop)) for tokens, _ in pieces)
    positions = positions_of([pieces], x.device)
    shard = x.index_select(dim, positions[: len(positions) - padding])
    if not padding:
        return shard
    shape = list(x.shape)
    shape[dim] = padding
    return torch.cat([shard, x.new_zeros(shape)], dim)


@untraced
def _gather_documents(shard: Tensor, dim: int, offsets: Tensor, length: int | None, ranks: Ranks) -> Tensor:
    bounds = read_offsets(offsets)
    check_room(f"dim {dim} of shard", shard.shape[dim], bounds, ranks.size)
    length, room = bounds[-1] if length is None else integer("length", length), shard.shape[dim] * ranks.size
    if not bounds[-1] <= length <= room:
        raise ValueError(f"length is {length}; it must lie between the last offset, {bounds[-1]}, and {room}")
    positions = positions_of(shards_of(bounds, ranks.size, shard.shape[dim]), shard.device)
    return torch.cat(ranks.gather(shard), dim).index_select(dim, inverse_of(positions)[:length])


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


def check_halves(name: str, tokens: int) -> None:
    if tokens % 2:
        raise ValueError(f"{name} has {tokens} tokens, but a shard is two equal chunks; make it with shard_sequence")
