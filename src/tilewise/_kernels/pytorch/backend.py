"""Plans for the `torch` backend. It takes every call."""

import torch
from torch import Tensor

from tilewise._kernels import Backward, Forward
from tilewise._kernels.pytorch import tiled
from tilewise._kernels.pytorch.append import plan_append
from tilewise._kernels.pytorch.functions import ListedKeys, ScoreFunction
from tilewise._kernels.pytorch.quantize import plan_quantize, scale_by_token
from tilewise._kernels.pytorch.scores import KEYS_PER_BLOCK, ROWS_PER_TILE, Batch
from tilewise._kernels.pytorch.sequences import Cohort, cohorts
from tilewise._kernels.shared import empty
from tilewise._kernels.shared.buffers import empty_in_order_of, plan_outputs
from tilewise._problem import Gradients, Problem, Saved, Tensors, Wanted

__all__ = ["plan_append", "plan_backward", "plan_forward", "plan_quantize", "refusal", "summary", "takes_fp8"]


def refusal(problem: Problem, tensors: Tensors, insisted: bool) -> str | None:
    return None


def takes_fp8(device: torch.device) -> bool:
    return True


def summary(problem: Problem, tensors: Tensors) -> str:
    return f"online softmax in plain PyTorch, {ROWS_PER_TILE} queries by {KEYS_PER_BLOCK} keys at a time"


def plan_forward(problem: Problem, tensors: Tensors) -> Forward:
    allocate, without_keys = plan_outputs(problem, tensors.q), empty.plan_forward(problem, tensors)

    @torch.autocast(problem.device.type, enabled=False)
    def run(tensors: Tensors) -> tuple[Tensor, Tensor | None]:
        if not problem.ragged:
            out, stats = allocate()
            found, planes = tiled.forward(_batch(problem, tensors, None), tensors.sinks)
            if stats is not None:
                stats[: problem.stat_planes], stats[problem.stat_planes :] = planes[: problem.stat_planes], planes[-1]
            return out.copy_(found), stats
        out, stats = without_keys(tensors)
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

    def widen(x: Tensor, scale: Tensor | None) -> Tensor:
        x = x.to(problem.stats_dtype)
        if scale is None:
            return x
        return x * scale_by_token(scale if cohort is None else scale.expand(problem.sequences, x.shape[1])[chosen], x)

    scores_shape = (*q.shape[:3], k.shape[2])
    slopes = tensors.alibi_slopes
    return Batch(
        problem,
        q=widen(q, tensors.q_scale).unflatten(1, (problem.kv_heads, problem.group)),
        k=widen(k, tensors.k_scale),
        v=widen(v, tensors.v_scale),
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
    )
