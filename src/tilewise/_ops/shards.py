"""How the ranks of a mesh share the batch and the heads of a call, and what each of them gets of a tensor."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from tilewise._ops.routing import DTENSOR_CUTS_SECOND_DERIVATIVES
from tilewise._ops.transforms import refuse_double_backward

BATCH, HEADS = 0, 1
# Dynamo cannot make a placement from a number that it has taken for a symbol.
_SHARD = tuple(Shard(axis) for axis in range(3))


class Shards:
    """Along each dimension of q's mesh, the ranks share the batch or the heads evenly, or all do the same work.

    They keep q's placement if they can. For any other, such as a sharded sequence, they take the heads or the batch.
    """

    def __init__(self, q: DTensor) -> None:
        self.mesh = q.device_mesh
        self.axes: list[int | None] = [None] * self.mesh.ndim
        self.parts = [1, 1]
        self._sizes = q.shape[:2]
        for along, placement in enumerate(q.placements):
            if type(placement) is Shard and placement.dim in (BATCH, HEADS):
                self._share(along, placement.dim)
        for along, placement in enumerate(q.placements):
            for axis in (HEADS, BATCH):
                if self.axes[along] is None and not placement.is_replicate():
                    self._share(along, axis)

    def _share(self, along: int, axis: int) -> None:
        parts = self.parts[axis] * self.mesh.size(along)
        if self._sizes[axis] % parts == 0:
            self.axes[along], self.parts[axis] = axis, parts

    def part(self, axis: int) -> int:
        """Which part of the batch or of the heads this rank has."""
        part = 0
        for along, shared in enumerate(self.axes):
            if shared == axis:
                part = part * self.mesh.size(along) + self.mesh.get_local_rank(along)
        return part

    def count(self, axis: int) -> int:
        return self._sizes[axis] // self.parts[axis]

    def first(self, axis: int) -> int:
        return self.part(axis) * self.count(axis)

    def local(self, x: Any, rank: int | None = None, whole_heads: bool = False) -> Tensor:
        """This rank's part of x, which would start with (batch, heads) if it had `rank` axes. Without `rank`, all of x.

        A plain tensor is the whole on every rank. The gradient of what several parts read is the sum of theirs.
        """
        placements: list[Placement] = []
        of_gradient: list[Placement] = []
        for axis in self.axes:
            own = -1 if axis is None or rank is None or (whole_heads and axis == HEADS) else axis + x.ndim - rank
            cut = own >= 0 and x.shape[own] != 1
            placements.append(_SHARD[own] if cut else Replicate())
            of_gradient.append(Partial() if axis is not None and not cut else placements[-1])
        if DTENSOR_CUTS_SECOND_DERIVATIVES and x.requires_grad and torch.is_grad_enabled() and not is_compiling():
            x = _refusing_a_second_derivative(x)
        if not isinstance(x, DTensor):
            x = DTensor.from_local(x, self.mesh, [Replicate()] * self.mesh.ndim, run_check=False)
        elif any([p.is_partial() and q.is_partial() for p, q in zip(x.placements, of_gradient, strict=True)]):  # noqa: C419
            # In one step, torch 2.10 would call the partial gradient of a partial tensor replicated, without a sum.
            x = x.redistribute(self.mesh, placements)
        return x.redistribute(self.mesh, placements).to_local(grad_placements=of_gradient)

    def whole(self, local: Tensor, batch_axis: int = 0, head_axis: int = 1) -> Tensor:
        placements = [Replicate() if axis is None else _SHARD[(batch_axis, head_axis)[axis]] for axis in self.axes]
        return DTensor.from_local(local, self.mesh, placements, run_check=False)

    def whole_in_order_of(self, like: Tensor, local: Tensor) -> Tensor:
        """A shard of one head does not tell where the heads lie, and a redistributed one has an order of its own."""
        order = _outermost_first(like)
        in_order = local.permute(*order, 3)
        whole = self.whole(in_order.flatten().view(in_order.shape).contiguous(), order.index(0), order.index(1))
        return whole.contiguous().permute(*[order.index(axis) for axis in range(3)], 3)

    def summed_over_replicas(self, local: Tensor) -> Tensor:
        placements = [Partial() if axis is None else Replicate() for axis in self.axes]
        return DTensor.from_local(local, self.mesh, placements, run_check=False).full_tensor()


def _outermost_first(x: Tensor) -> list[int]:
    """The first three axes in memory order. Dynamo cannot sort by symbolic strides."""
    order: list[int] = []
    for axis in range(3):
        place = len(order)
        while place and 0 < x.stride(order[place - 1]) < x.stride(axis):
            place -= 1
        order.insert(place, axis)
    return order


class _Undifferentiable(torch.autograd.Function):
    """A gradient that raises when it is differentiated by `source`."""

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, source: Tensor) -> Tensor:
        return gradient.clone()

    backward = staticmethod(refuse_double_backward)  # type: ignore[assignment]


def _refusing_a_second_derivative(x: Tensor) -> Tensor:
    # The anchor leads back to x in the graph, without keeping its memory from a checkpoint that would free it.
    view, anchor = x.view_as(x), _Undifferentiable.apply(torch.empty(0), x)
    view.register_hook(lambda gradient: _Undifferentiable.apply(gradient, anchor) if torch.is_grad_enabled() else None)
    return view
