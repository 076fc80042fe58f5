"""Joins kernels into a whole pass. The table says which: they may come from different backends."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from tilewise._kernels import Backward, Forward
from tilewise._kernels.shared.buffers import outline_of, plan_outputs
from tilewise._kernels.shared.rowwise import plan_widening
from tilewise._kernels.shared.statistics import Fill, absent_stats, stats_argument
from tilewise._problem import FP8_DTYPES, Gradients, Problem, Saved, Tensors, Wanted

# In a packed batch, a sequence is decoded if its queries, times the heads of a group, fit this many rows.
_PACKED_ROWS = 32

# The last argument is `few`. A decode kernel takes the sequences of at most that many queries, and any other the rest.
PlanFill = Callable[[Problem, Tensors, int], Fill]
# Gives a function of the tensors, the saved results and delta.
PlanExtra = Callable[[Problem, Tensors, Saved, Wanted], Callable[[Tensors, Saved, Tensor], tuple[Tensor | None, ...]]]


def forward_by(
    prefill: PlanFill | None = None, decode: PlanFill | None = None
) -> Callable[[Problem, Tensors], Forward]:
    """One kernel for all sequences, or both for a packed batch that mixes long and short queries."""

    def plan(problem: Problem, tensors: Tensors) -> Forward:
        if tensors.q.dtype in FP8_DTYPES and tensors.v.dtype in FP8_DTYPES and not problem.fp8_weights:
            # FP8 tensor cores add with about 14 bits, which loses a long sum of small weights. So P·V runs in 16 bits.
            widen = plan_widening(tensors.v, tensors.v_scale, problem.out_dtype)
            route = plan(problem, tensors._replace(v=outline_of(tensors.v, dtype=problem.out_dtype), v_scale=None))
            return lambda t, offered=None: route(t._replace(v=widen(t.v, t.v_scale), v_scale=None), offered)
        apart = plan_launches(problem, tensors)
        k, v = tensors.k, tensors.v
        if problem.front != problem.v_dim or (k.dtype, k.stride()) != (v.dtype, v.stride()):
            return apart
        within = plan_launches(dataclasses.replace(problem, values_in_keys=True), tensors)
        return lambda t, offered=None: (within if t.k.data_ptr() == t.v.data_ptr() else apart)(t, offered)

    def plan_launches(problem: Problem, tensors: Tensors) -> Forward:
        few = 0 if decode is None else problem.q_length if prefill is None else max(_PACKED_ROWS // problem.group, 1)
        fills = [plan_fill(problem, tensors, few) for plan_fill in (prefill, decode) if plan_fill is not None]
        allocate, no_stats = plan_outputs(problem, tensors.q), absent_stats(problem.device)
        with_maxima = problem.functions.max_scores

        def run(tensors: Tensors, offered: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
            out, stats = allocate(offered)
            for fill in fills:
                fill(tensors, out, no_stats if stats is None else stats_argument(stats, with_maxima))
            return out, stats

        return run

    return plan


def backward_by(
    sweeps: Callable[[Problem, Tensors, Saved], Backward], bias: PlanExtra, captured: PlanExtra
) -> Callable[[Problem, Tensors, Saved, Wanted], Backward]:
    """The sweeps make dq, dk and dv. The other gradients each have a kernel that computes the scores once more."""

    def plan(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Backward:
        sweep = sweeps(problem, tensors, saved)
        if not wanted.bias and not wanted.captured:
            return sweep
        extra = (bias if wanted.bias else captured)(problem, tensors, saved, wanted)

        def run(tensors: Tensors, saved: Saved) -> Gradients:
            found = sweep(tensors, saved)
            more = extra(tensors, saved, found.delta)
            return found._replace(bias=more[0]) if wanted.bias else found._replace(captured=more)

        return run

    return plan
