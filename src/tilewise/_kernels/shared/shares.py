"""Buffers for dK and dV.

One program sums over the query heads that share a key head, so that nothing is added across programs. Where that would
leave processors idle, as in multi-query attention, each group of heads is cut into shares, which are summed afterwards.
"""

import torch
import triton
from torch import Tensor

from tilewise._kernels.shared.buffers import allocator, outline_of, plan_memory_for
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.views import View, strides_of
from tilewise._problem import Problem, Tensors

# Under a causal mask the longest tile is twice the mean, so fewer tiles than this cannot balance.
_TILES_PER_PROCESSOR = 3


class KeyGradients:
    def __init__(self, problem: Problem, tensors: Tensors, keys_per_tile: int, heads_apart: bool) -> None:
        """`heads_apart` gives each head a share of its own, as heads with different lists of blocks need."""
        tiles = tensors.k.shape[0] * problem.kv_heads * triton.cdiv(problem.k_length, keys_per_tile)
        enough = required_gpu(problem.device).processors * _TILES_PER_PROCESSOR
        divisors = [cut for cut in range(1, problem.group + 1) if problem.group % cut == 0]
        self._cut = next((cut for cut in divisors if tiles * cut >= enough and not heads_apart), problem.group)
        self.shares = problem.kv_heads * self._cut
        self._finals = [allocator(tensors.k), allocator(tensors.v)]
        outlines = [outline_of(tensors.k), outline_of(tensors.v)]
        if self._cut > 1:
            shapes = [(x.shape[0], self.shares, *x.shape[2:]) for x in (tensors.k, tensors.v)]
            outlines = [torch.empty(shape, dtype=problem.out_dtype, device="meta") for shape in shapes]
        self._buffers = [(plan_memory_for(outline, problem.device), strides_of(outline)) for outline in outlines]

    def allocate(self) -> list[View]:
        return [View(allocate(), *strides) for allocate, strides in self._buffers]

    def finish(self, dk: View, dv: View) -> tuple[Tensor, Tensor]:
        if self._cut == 1:
            return dk.base, dv.base
        dk_sum, dv_sum = (
            torch.sum(view.base.unflatten(1, (-1, self._cut)), 2, out=allocate())
            for view, allocate in zip((dk, dv), self._finals, strict=True)
        )
        return dk_sum, dv_sum
