"""Ring attention (Liu, Zaharia and Abbeel, 2023): queries stay where they are, and keys and values go round."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tilewise import _ops
from tilewise._api.arguments import BackendName, Window, as_packed
from tilewise._kernels.shared.buffers import empty_in_order_of
from tilewise._ops.backward import gradients
from tilewise._ops.upstream import in_memory
from tilewise._problem import LOG2_E, TRAINING_STATS, UNLIMITED, Options, Problem, Saved, Tensors
from tilewise.distributed._inputs import check_backend, check_shards, documents_call, sequence_call
from tilewise.distributed._ranks import Ranks
from tilewise.distributed._ring_plan import Band, Call, Plan, plan_documents, plan_sequence, plan_window
from tilewise.distributed._runs import add_at, on_device, take
from tilewise.distributed._untraced import untraced

# Keys and values travel under tags 0 and 1, at the same time as the gradients of the ones before them.
_GRADIENT_TAG = 2


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    offsets: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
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
        offsets: (documents + 1,), of the whole sequence, as `shard_sequence` got them. A query then sees only its own
            document, and q, k and v are (tokens of this rank, heads, dim). They are read on the host.

    Returns:
        The output for this rank's tokens.
    """
    ranks = Ranks(group)
    given: dict[str, Any] = {"causal": causal, "scale": scale, "window": window, "softcap": softcap}
    given.update(deterministic=deterministic, backend=backend)
    if offsets is not None:
        return _attend_to_documents(q, k, v, offsets, ranks, given)
    tensors, options, problem = sequence_call(q, k, v, **given)
    if options.left is not None or options.right is not None:
        return _attend_in_window(tensors, options, problem, ranks)
    check_shards(tensors.q, tensors.k, options.causal)
    plan = plan_sequence(problem.q_length, problem.k_length, options.causal, ranks.rank, ranks.size)
    return _RingAttention.apply(*tensors[:3], _Ring(ranks, plan, options, packed=False))


@untraced
def _attend_to_documents(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, ranks: Ranks, given: dict[str, Any]
) -> Tensor:
    tensors, options, problem, bounds = documents_call(q, k, v, offsets, ranks.size, **given)
    plan = plan_documents(bounds, problem.q_length, Band(problem.left, problem.right), ranks.rank, ranks.size)
    return as_packed(_RingAttention.apply(*tensors[:3], _Ring(ranks, plan, options, packed=True)))


@untraced
def _attend_in_window(tensors: Tensors, options: Options, problem: Problem, ranks: Ranks) -> Tensor:
    check_shards(tensors.q, tensors.k, ordered=True)
    check_backend(problem, tensors, options)
    plan = plan_window(problem.q_length, Band(problem.left, problem.right), ranks.rank, ranks.size)
    return _RingAttention.apply(*tensors[:3], _Ring(ranks, plan, options, packed=False))


class _Part(NamedTuple):
    """One attention call, with the places of its queries in this rank's shard and of its keys in the visiting one."""

    tensors: Tensors
    options: Options
    rows: slice | Tensor
    keys: slice | Tensor


class _Ring(NamedTuple):
    ranks: Ranks
    plan: Plan
    options: Options
    packed: bool

    def steps(self, q: Tensor, k: Tensor, v: Tensor) -> Iterator[Iterator[_Part]]:
        """The calls on each rank's keys, this rank's first. The next keys travel while the caller computes."""
        for hops, calls in enumerate(self.plan):
            receive = self.ranks.pass_on([k, v]) if hops < self.ranks.size - 1 else None
            yield self._parts(calls, q, k, v)
            if receive is not None:
                k, v = receive()

    def _parts(self, calls: Sequence[Call], q: Tensor, k: Tensor, v: Tensor) -> Iterator[_Part]:
        for call in calls:
            rows, keys = call.rows.places(q.device), call.keys.places(q.device)
            tensors = Tensors(take(q, rows), take(k, keys), take(v, keys))
            if self.packed:
                q_offsets, k_offsets = (on_device(runs.offsets, q.device) for runs in (call.rows, call.keys))
                tensors = tensors._replace(q_offsets=q_offsets, k_offsets=k_offsets)
            causal = call.band.right == 0
            options = self.options._replace(
                causal=causal,
                left=None if call.band.left == UNLIMITED else call.band.left,
                right=None if causal or call.band.right == UNLIMITED else call.band.right,
                stat_planes=TRAINING_STATS,
            )
            yield _Part(tensors, options, rows, keys)


def _without_keys(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the statistics of rows that have seen nothing."""
    out = empty_in_order_of(q, v.shape[3], torch.promote_types(q.dtype, torch.float32)).zero_()
    stats = out.new_zeros(TRAINING_STATS, *q.shape[:3])
    stats[:2].fill_(-torch.inf)
    return out, stats


def _merge_at(out: Tensor, stats: Tensor, rows: slice | Tensor, part: Tensor, part_stats: Tensor) -> None:
    own, own_stats = take(out, rows), stats[..., rows]
    _merge_into(own, own_stats, part, part_stats)
    if isinstance(rows, Tensor):
        out.index_copy_(2, rows, own)
        stats.index_copy_(3, rows, own_stats)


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
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring) -> Tensor:
        so_far = None
        for step in ring.steps(q, k, v):
            for part in step:
                found, found_stats = _ops.attend(part.tensors, part.options)
                assert found_stats is not None
                if so_far is None and isinstance(part.rows, slice) and found.shape[2] == q.shape[2]:
                    so_far = found.to(found_stats.dtype), found_stats
                else:
                    so_far = so_far or _without_keys(q, v)
                    _merge_at(*so_far, part.rows, found, found_stats)
        out, stats = so_far or _without_keys(q, v)
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, stats)
        ctx.ring = ring
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        """The sums of dk and dv follow their keys one step behind, and a last hop brings them home."""
        q, k, v, out, stats = ctx.saved_tensors
        d_out, ranks = in_memory(d_out), ctx.ring.ranks
        dq = torch.zeros_like(q, dtype=stats.dtype)
        dk, dv = (x.new_zeros(x.shape, dtype=stats.dtype) for x in (k, v))
        receive = None
        for step in ctx.ring.steps(q, k, v):
            of_keys = []
            for part in step:
                saved = Saved(take(out, part.rows), stats[..., part.rows], take(d_out, part.rows), None)
                dq_part, dk_part, dv_part = gradients(part.tensors, part.options, saved, bias_gradient=False)[:3]
                add_at(dq, part.rows, dq_part)
                of_keys.append((part.keys, dk_part, dv_part))
            if receive is not None:
                dk, dv = receive()
            for keys, dk_part, dv_part in of_keys:
                add_at(dk, keys, dk_part)
                add_at(dv, keys, dv_part)
            if ranks.size > 1:
                receive = ranks.pass_on([dk, dv], _GRADIENT_TAG)
        if receive is not None:
            dk, dv = receive()
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None
