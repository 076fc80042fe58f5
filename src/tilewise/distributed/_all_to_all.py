"""All-to-all attention (DeepSpeed-Ulysses, Jacobs et al., 2023): each rank trades its tokens for a few whole heads."""

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise._api.arguments import BackendName, Window, as_batch_of_one, as_packed
from tilewise._api.dense import attention
from tilewise._api.varlen import varlen_attention
from tilewise._problem import Problem, Tensors
from tilewise.distributed._documents import inverse_of, positions_of, shards_of
from tilewise.distributed._inputs import check_shards, documents_call, sequence_call
from tilewise.distributed._ranks import Ranks
from tilewise.distributed._sharding import in_natural_order, pairs_by_rank
from tilewise.distributed._untraced import untraced


def all_to_all_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    offsets: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    deterministic: bool = False,
    backend: BackendName | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """Takes and returns the same shards as `ring_attention`. The number of ranks must divide that of q's heads.

    `alibi_slopes` and `sinks` cover all heads. Each rank gets the gradient of its own heads' sinks, and zeros for
    the others, so that the sum over ranks is the whole gradient, as it is for any weight that the ranks share.
    """
    ranks = Ranks(group)
    options: dict[str, Any] = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    options.update(alibi_slopes=alibi_slopes, sinks=sinks, deterministic=deterministic, backend=backend)
    if offsets is not None:
        return _attend_to_documents(q, k, v, offsets, ranks, options)
    tensors, settings, problem = sequence_call(q, k, v, **options)
    ordered = settings.causal or window is not None or alibi_slopes is not None
    check_shards(tensors.q, tensors.k, ordered)
    heads, of_heads = _own_heads(tensors, problem, ranks, ordered)
    return _to_shard(attention(*heads, **options | of_heads), ranks, ordered)


@untraced
def _attend_to_documents(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, ranks: Ranks, options: dict[str, Any]
) -> Tensor:
    """In the natural order any padding comes after the last document, where a packed call gives zeros."""
    tensors, _, problem, bounds = documents_call(q, k, v, offsets, ranks.size, **options)
    assert tensors.q_offsets is not None
    positions = positions_of(shards_of(bounds, ranks.size, len(q)), q.device)
    natural = inverse_of(positions)
    heads, of_heads = _own_heads(tensors, problem, ranks, ordered=False)
    q, k, v = (as_packed(x).index_select(0, natural) for x in heads)
    out = varlen_attention(q, k, v, tensors.q_offsets, **options | of_heads).index_select(0, positions)
    return as_packed(_to_shard(as_batch_of_one(out), ranks, ordered=False))


def _own_heads(
    tensors: Tensors, problem: Problem, ranks: Ranks, ordered: bool
) -> tuple[Iterator[Tensor], dict[str, Any]]:
    """This rank's heads of q, k and v, each traded when it is asked for, and the options that go with those heads."""
    if problem.heads % ranks.size:
        raise ValueError(f"q has {problem.heads} heads, which {ranks.size} ranks cannot share; use ring_attention")
    q, k, v = tensors[:3]
    # A key head goes to every rank that has one of its query heads.
    if (copies := math.lcm(problem.kv_heads, ranks.size) // problem.kv_heads) > 1:
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    of_heads = {}
    if tensors.alibi_slopes is not None:
        slopes = tensors.alibi_slopes.expand(problem.sequences, problem.heads)
        of_heads["alibi_slopes"] = slopes.chunk(ranks.size, 1)[ranks.rank]
    if tensors.sinks is not None:
        of_heads["sinks"] = tensors.sinks.chunk(ranks.size)[ranks.rank]
    return (_to_whole_heads(x, ranks, ordered) for x in (q, k, v)), of_heads


def _to_whole_heads(shard: Tensor, ranks: Ranks, ordered: bool) -> Tensor:
    # (rank, tokens, batch, heads, dim): with tokens ahead of the rest, joining the ranks' parts moves whole blocks.
    by_rank = _Exchange.apply(shard.unflatten(1, (ranks.size, -1)).permute(1, 3, 0, 2, 4), ranks)
    whole = in_natural_order(by_rank.unbind(), 0) if ordered else by_rank.flatten(0, 1)
    return whole.permute(1, 2, 0, 3)


def _to_shard(heads: Tensor, ranks: Ranks, ordered: bool) -> Tensor:
    whole = heads.permute(2, 0, 1, 3)
    if ordered:
        whole = torch.cat([chunk for pair in pairs_by_rank(whole, 0, ranks.size) for chunk in pair])
    by_rank = _Exchange.apply(whole.unflatten(0, (ranks.size, -1)), ranks)
    return by_rank.permute(2, 1, 0, 3, 4).flatten(2, 3).transpose(1, 2)


class _Exchange(torch.autograd.Function):
    """An exchange is its own transpose."""

    @staticmethod
    def forward(ctx: Any, by_rank: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.exchange(by_rank)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(upstream, ctx.ranks), None
