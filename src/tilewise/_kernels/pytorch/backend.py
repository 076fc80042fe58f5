"""Plans for the `torch` backend. It takes every call."""

import torch
from torch import Tensor

from tilewise._kernels import Backward, Forward
from tilewise._kernels.pytorch import tiled
from tilewise._kernels.pytorch.functions import ListedKeys, ScoreFunction
from tilewise._kernels.pytorch.quantize import scale_by_token
from tilewise._kernels.pytorch.scores import KEYS_PER_BLOCK, ROWS_PER_TILE, Batch, times_chosen
from tilewise._kernels.pytorch.sequences import Cohort, cohorts
from tilewise._kernels.pytorch.trees import levels_of
from tilewise._kernels.shared import empty
from tilewise._kernels.shared.buffers import empty_in_order_of, plan_outputs
from tilewise._problem import Gradients, Problem, Saved, Tensors, Wanted, token_scales


def summary(problem: Problem, tensors: Tensors) -> str:
    return f"online softmax in plain PyTorch, {ROWS_PER_TILE} queries by {KEYS_PER_BLOCK} keys at a time"


def plan_forward(problem: Problem, tensors: Tensors) -> Forward:
    allocate, without_keys = plan_outputs(problem, tensors.q), empty.plan_forward(problem, tensors)

    @torch.autocast(problem.device.type, enabled=False)
    def run(tensors: Tensors, offered: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        if not problem.ragged:
            out, stats = allocate(offered)
            found, planes = tiled.forward(_batch(problem, tensors, None), tensors.sinks)
            if stats is not None:
                stats[: problem.stat_planes], stats[problem.stat_planes :] = planes[: problem.stat_planes], planes[-1]
            return out.copy_(found), stats
        out, stats = without_keys(tensors, offered)
        for cohort in cohorts(problem, tensors):
            found, planes = tiled.forward(_batch(problem, tensors, cohort), tensors.sinks)
            cohort.queries.put(out, found)
            if stats is not None:
                cohort.queries.put(stats.movedim(0, 3), planes[: problem.stat_planes].movedim(0, 3))
        return out, stats

    return run


def plan_backward(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Backward:
    @torch.autocast(problem.device.type, enabled=False)
    def run(tensors: Tensors, saved: Saved) -> Gradients:
        d_out = saved.d_out.to(problem.stats_dtype)
        delta = (d_out * saved.out).sum(3) - (0 if saved.d_lse is None else saved.d_lse)
        dq, dk, dv = (empty_in_order_of(tensor).zero_() for tensor in tensors[:3])
        if problem.ragged:
            for cohort in cohorts(problem, tensors):
                take = cohort.queries.take
                stats = take(saved.stats.movedim(0, 3)).movedim(3, 0)
                found = tiled.backward(_batch(problem, tensors, cohort), stats, take(d_out), take(delta), None)
                cohort.queries.put(dq, found[0])
                cohort.keys.put(dk, found[1])
                cohort.keys.put(dv, found[2])
            return Gradients(dq, dk, dv, None, delta)
        bias = tensors.bias if wanted.bias else None
        d_bias = None if bias is None else delta.new_zeros((1,) * (4 - bias.ndim) + bias.shape)
        batch = _batch(problem, tensors, None, wanted)
        found = tiled.backward(batch, saved.stats, d_out, delta, d_bias)
        d_captured = () if batch.score_function is None else batch.score_function.gradients()
        if bias is not None and d_bias is not None:
            d_bias = d_bias.reshape(bias.shape).to(bias.dtype)
        return Gradients(dq.copy_(found[0]), dk.copy_(found[1]), dv.copy_(found[2]), d_bias, delta, d_captured)

    return run


def _batch(problem: Problem, tensors: Tensors, cohort: Cohort | None, wanted: Wanted | None = None) -> Batch:
    """The sequences of a cohort, or with None, all those of a dense call. A backward pass gives `wanted`."""
    chosen = slice(None) if cohort is None else cohort.sequences
    q, k, v = tensors[:3]
    if cohort is not None:
        q, k, v = cohort.queries.take(q), cohort.keys.take(k), cohort.keys.take(v)

    score_function = listed = None
    if (captured := tensors.captured) is not None:
        if problem.functions.score is not None:
            score_function = ScoreFunction(problem, captured.by_score, wanted)
        if captured.lists is not None:
            listed = ListedKeys(problem, captured.lists, captured.by_mask)
            k, v = listed.without_unlisted(k, v)

    def of_queries(x: Tensor) -> Tensor:
        x = x.expand(tensors.q.shape[0], -1, problem.q_length, -1)
        return x if cohort is None else cohort.queries.take(x)

    def widen(x: Tensor, scale: Tensor | None) -> Tensor:
        x = x.to(problem.stats_dtype)
        if scale is None:
            return x
        if cohort is not None and token_scales(scale, problem.cached) is not None:
            by_group = (scale if scale.ndim == 4 else scale[..., None]).expand(*tensors.k.shape[:3], -1)
            return x * cohort.keys.take(by_group).repeat_interleave(x.shape[3] // by_group.shape[3], 3)
        return x * scale_by_token(scale if cohort is None else scale.expand(problem.sequences, x.shape[1])[chosen], x)

    q, k, v = widen(q, tensors.q_scale), widen(k, tensors.k_scale), widen(v, tensors.v_scale)
    if tensors.qv is not None:
        q, k = torch.cat([q, of_queries(tensors.qv).to(q.dtype)], 3), torch.cat([k, v], 3)
    indices = None if tensors.indices is None else of_queries(tensors.indices).long()
    if indices is not None:
        # Keys that no query chooses may hold NaN.
        named = times_chosen(indices.flatten(2), slice(0, k.shape[2]))[..., None] > 0
        k, v = k.where(named, 0), v.where(named, 0)
    parents = None if tensors.parents is None else tensors.parents.expand(problem.sequences, -1)[chosen]

    scores_shape = (*q.shape[:3], k.shape[2])
    slopes = tensors.alibi_slopes
    return Batch(
        problem,
        q=q.unflatten(1, (problem.kv_heads, problem.group)),
        k=k,
        v=v,
        mask=None if tensors.mask is None else tensors.mask.expand(scores_shape),
        bias=None if tensors.bias is None else tensors.bias.expand(scores_shape),
        slopes=None
        if slopes is None
        else slopes.expand(problem.sequences, problem.heads)[chosen].to(problem.stats_dtype),
        seed=tensors.dropout_seed,
        sequences=torch.arange(problem.sequences, device=q.device)[chosen],
        diagonal=problem.k_length - problem.q_length if cohort is None else cohort.diagonal,
        score_function=score_function,
        listed=listed,
        indices=indices,
        levels=None if parents is None else levels_of(parents),
    )
