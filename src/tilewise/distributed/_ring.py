"""Ring attention (Liu, Zaharia and Abbeel, 2023): queries stay where they are, and keys and values go round."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise import _ops
from tilewise._api.arguments import BackendName
from tilewise._api.dense import dense_call
from tilewise._checks import describe
from tilewise._ops.backward import gradients, in_memory
from tilewise._problem import LOG2_E, TRAINING_STATS, Options, Saved, Tensors
from tilewise.distributed._ranks import Ranks
from tilewise.distributed._sharding import check_shards

# Keys and values travel under tags 0 and 1, at the same time as the gradients of the ones before them.
_GRADIENT_TAG = 2


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    deterministic: bool = False,
    backend: BackendName | None = None,
    group: "dist.ProcessGroup | None" = None,
) -> Tensor:
    """This rank's queries against every rank's keys. The options mean what they mean in `tilewise.attention`.

    Every rank of the group calls it, and later its backward, with the same shapes and options.

    Args:
        q: (batch, heads, tokens of this rank, dim), in the order that `shard_sequence` gives.
        k: (batch, kv_heads, tokens of this rank, dim).
        v: (batch, kv_heads, tokens of this rank, v_dim).

    Returns:
        The output for this rank's tokens.
    """
    ranks = Ranks(group)
    tensors, options = dense_call(
        q, k, v, causal=causal, scale=scale, softcap=softcap, deterministic=deterministic, backend=backend
    )
    # A bad call must fail before any transfer has started.
    describe(tensors, options)
    check_shards(tensors.q, tensors.k, options.causal)
    return _RingAttention.apply(*tensors[:3], options._replace(stat_planes=TRAINING_STATS), ranks)


class _Step(NamedTuple):
    """One attention call, with the places of its queries in this rank's shard and of its keys in the visiting one."""

    tensors: Tensors
    options: Options
    rows: slice
    keys: slice


def _steps(q: Tensor, k: Tensor, v: Tensor, options: Options, ranks: Ranks) -> Iterator[_Step]:
    """A call for each rank's keys, this rank's first. The next keys travel while the caller computes."""
    every, early, late = slice(None), slice(q.shape[2] // 2), slice(q.shape[2] // 2, None)
    for hops in range(ranks.size):
        receive = ranks.pass_on([k, v]) if hops < ranks.size - 1 else None
        rows, keys = every, every
        if options.causal and hops > 0:
            # A lower rank's chunks enclose ours in the sequence, and ours enclose a higher rank's.
            rows, keys = (every, early) if hops <= ranks.rank else (late, every)
        tensors = Tensors(q[:, :, rows], k[:, :, keys], v[:, :, keys])
        yield _Step(tensors, options._replace(causal=options.causal and hops == 0), rows, keys)
        if receive is not None:
            k, v = receive()


def _merge_into(out: Tensor, stats: Tensor, part: Tensor, part_stats: Tensor) -> None:
    """`merge_attention` in place, whose float32 temporaries would be the largest tensors of the whole pass.

    It keeps each log-sum-exp in two numbers, as one call does. At huge scores, one number has no room for the sum.
    """
    level = torch.maximum(stats[1], part_stats[1]).clamp(min=torch.finfo(stats.dtype).min)
    own, other = ((planes[1] - level) + planes[2] for planes in (stats, part_stats))
    total = torch.logaddexp2(own, other)
    unseen = total.isneginf()
    total.masked_fill_(unseen, 0)
    out.mul_(torch.exp2(own - total)[..., None]).addcmul_(part, torch.exp2(other - total)[..., None])
    rounded = level + total
    stats[2] = (level - rounded) + total
    stats[1] = rounded.masked_fill(unseen, -torch.inf)
    stats[0] = stats[1] / LOG2_E


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, ranks: Ranks) -> Tensor:
        for hops, step in enumerate(_steps(q, k, v, options, ranks)):
            part, part_stats = _ops.attend(step.tensors, step.options)
            assert part_stats is not None
            if hops == 0:
                out, stats = part.to(part_stats.dtype), part_stats
            else:
                _merge_into(out[:, :, step.rows], stats[..., step.rows], part, part_stats)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, stats)
        ctx.options, ctx.ranks = options, ranks
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """The sums of dk and dv follow their keys one step behind, and a last hop brings them home."""
        q, k, v, out, stats = ctx.saved_tensors
        d_out = in_memory(d_out)
        dq = torch.zeros_like(q, dtype=stats.dtype)
        dk, dv = (x.new_zeros(x.shape, dtype=stats.dtype) for x in (k, v))
        receive = None
        for step in _steps(q, k, v, ctx.options, ctx.ranks):
            saved = Saved(out[:, :, step.rows], stats[..., step.rows], d_out[:, :, step.rows], None)
            parts = gradients(step.tensors, step.options, saved, bias_gradient=False)[:3]
            if receive is not None:
                dk, dv = receive()
            for total, place, part in zip((dq, dk, dv), (step.rows, step.keys, step.keys), parts, strict=True):
                total[:, :, place].add_(part)
            if ctx.ranks.size > 1:
                receive = ctx.ranks.pass_on([dk, dv], _GRADIENT_TAG)
        if receive is not None:
            dk, dv = receive()
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None
