"""Which kernels make up a forward pass: prefill, decode, or both for a packed batch that mixes the two."""

from collections.abc import Callable

from torch import Tensor

from tilewise._kernels import Forward
from tilewise._kernels.portable.decode import plan_decode
from tilewise._kernels.portable.rowwise import plan_widening
from tilewise._kernels.shared.buffers import outline_of, plan_outputs
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.statistics import Fill, absent_stats, stats_argument
from tilewise._problem import FP8_DTYPES, TRAINING_STATS, Problem, Tensors

_FEW_QUERIES = 16
# Up to this many queries are split by keys too, if their tiles would leave most processors idle for long.
_SOME_QUERIES, _MANY_KEYS = 128, 4096
# In a packed batch, a sequence is decoded if its queries, times the heads of a group, fit this many rows.
_PACKED_ROWS = 32


def decodes_all(problem: Problem, tensors: Tensors) -> bool:
    """Whether the decode kernel is the better one for every sequence of the call."""
    if problem.packed or problem.stat_planes == TRAINING_STATS or problem.dropout_p or tensors.q.dtype in FP8_DTYPES:
        return False
    if problem.q_length <= _FEW_QUERIES:
        return True
    idle = problem.sequences * problem.heads <= required_gpu(problem.device).processors // 3
    return problem.q_length <= _SOME_QUERIES and problem.k_length >= _MANY_KEYS and idle and not problem.batch_invariant


def plan_route(
    problem: Problem, tensors: Tensors, plan_prefill: Callable[[Problem, Tensors, int], Fill], may_decode: bool
) -> Forward:
    if tensors.q.dtype in FP8_DTYPES and tensors.v.dtype in FP8_DTYPES:
        # FP8 tensor cores add with about 14 bits, which loses a long sum of small weights. So P·V runs in 16 bits.
        widen = plan_widening(tensors.v, tensors.v_scale, problem.out_dtype)
        wide = tensors._replace(v=outline_of(tensors.v, dtype=problem.out_dtype), v_scale=None)
        route = plan_route(problem, wide, plan_prefill, may_decode)
        return lambda tensors: route(tensors._replace(v=widen(tensors.v, tensors.v_scale), v_scale=None))

    if may_decode and decodes_all(problem, tensors):
        fills = [plan_decode(problem, tensors, problem.q_length)]
    elif problem.packed and problem.cached:
        few = max(_PACKED_ROWS // problem.group, 1)
        fills = [plan_prefill(problem, tensors, few), plan_decode(problem, tensors, few)]
    else:
        fills = [plan_prefill(problem, tensors, 0)]
    allocate, no_stats = plan_outputs(problem, tensors.q), absent_stats(problem.device)

    def run(tensors: Tensors) -> tuple[Tensor, Tensor | None]:
        out, stats = allocate()
        for fill in fills:
            fill(tensors, out, no_stats if stats is None else stats_argument(stats))
        return out, stats

    return run
