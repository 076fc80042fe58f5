"""Calls with no queries or no keys at all. They need no kernel, and TMA cannot describe an empty tensor."""

import torch
from torch import Tensor

from tilewise._kernels import Append, Backward, Forward
from tilewise._kernels.shared.buffers import empty_in_order_of, plan_outputs
from tilewise._problem import LOG2_E, Gradients, NewTokens, Problem, Saved, Tensors, Wanted


def takes(problem: Problem) -> bool:
    return 0 in (problem.sequences, problem.heads, problem.q_length, problem.k_length)


def plan_forward(problem: Problem, tensors: Tensors) -> Forward:
    allocate = plan_outputs(problem, tensors.q)

    def run(tensors: Tensors, offered: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        out, stats = allocate(offered)
        if stats is not None:
            stats[0] = -torch.inf if tensors.sinks is None else tensors.sinks[:, None]
            stats[1:2], stats[2:] = stats[0] * LOG2_E, 0
            stats[problem.stat_planes :] = -torch.inf
        return out.zero_(), stats

    return run


def plan_backward(problem: Problem, tensors: Tensors, saved: Saved, wanted: Wanted) -> Backward:
    def run(tensors: Tensors, saved: Saved) -> Gradients:
        dq, dk, dv = (empty_in_order_of(tensor).zero_() for tensor in tensors[:3])
        d_bias = tensors.bias.new_zeros(tensors.bias.shape) if wanted.bias and tensors.bias is not None else None
        delta = torch.zeros_like(saved.stats[0]) if saved.d_lse is None else -saved.d_lse
        read = tensors.captured.by_score if tensors.captured and wanted.captured else ()
        d_read = tuple(x.new_zeros(x.shape) if i in wanted.captured else None for i, x in enumerate(read))
        return Gradients(dq, dk, dv, d_bias, delta, d_read)

    return run


def plan_append(problem: Problem, tensors: Tensors, new: NewTokens, interleaved: bool) -> Append:
    if problem.q_length == 0 and new.k.numel() > 0:
        raise ValueError("q has no queries, but k has new tokens; pass at least one query, or write the cache yourself")
    return lambda tensors, new: tensors.q if new.cos is None else empty_in_order_of(tensors.q).copy_(tensors.q)
