"""A tree of drafts. Each sees its ancestors, and its position follows its depth, not its slot.

A draft whose parent is no earlier draft is a root, so every path ends, whatever `parents` holds.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tilewise._kernels.shared.buffers import plan_buffer
from tilewise._kernels.shared.extents import Span
from tilewise._kernels.shared.integers import block_of, clamp
from tilewise._kernels.shared.launch import Launch, Order
from tilewise._kernels.shared.views import View, address, plain_strides_of
from tilewise._kernels.shared.walks import Walk
from tilewise._problem import Problem, Tensors

_AT_ONCE = tl.constexpr(128)


def plan_levels(problem: Problem, tensors: Tensors, overlaps: bool = False) -> Callable[[Tensors], Tensor | None]:
    """(sequences, drafts, drafts). Row i has the depth of i and of each of its ancestors, and -1 for other drafts."""
    if tensors.parents is None:
        return lambda tensors: None
    launch, order = Launch(levels_kernel, problem.device, num_warps=1, launch_pdl=overlaps), Order(overlaps)
    strides, drafts = plain_strides_of(tensors.parents), problem.q_length
    new_levels = plan_buffer([problem.sequences, drafts, drafts], torch.int16, problem.device)

    def run(tensors: Tensors) -> Tensor:
        levels = new_levels()
        launch(problem.sequences * drafts, levels, View(tensors.parents, *strides), drafts, order)
        return levels

    return run


@triton.jit
def levels_kernel(levels: tl.tensor, parents: View, drafts: tl.tensor, order: tl.constexpr) -> None:
    """One program for each draft."""
    if order.overlaps:
        gdc_wait()
        gdc_launch_dependents()
    sequence, draft = tl.program_id(0) // drafts, tl.program_id(0) % drafts
    depth = depth_of(parents, sequence, draft)
    for first in range(0, drafts, _AT_ONCE):
        columns, row = first + tl.arange(0, _AT_ONCE), tl.full([_AT_ONCE], -1, tl.int32)
        ancestor = draft
        for steps in range(depth + 1):
            row = tl.where(columns == ancestor, depth - steps, row)
            ancestor = _parent_of(parents, sequence, ancestor)
        tl.store(levels + tl.program_id(0).to(tl.int64) * drafts + columns, row, columns < drafts)


@triton.jit
def _parent_of(parents: View, sequence: tl.tensor, draft: tl.tensor) -> tl.tensor:
    parent = tl.load(address(parents, sequence, draft, 0))
    return tl.where(parent < draft, parent, -1)


@triton.jit
def depth_of(parents: View, sequence: tl.tensor, draft: tl.tensor) -> tl.tensor:
    depth, ancestor = draft * 0, _parent_of(parents, sequence, draft)
    while ancestor >= 0:
        depth, ancestor = depth + 1, _parent_of(parents, sequence, ancestor)
    return depth


@triton.jit
def masking_drafts(walk: Walk, span: Span, KEYS: tl.constexpr) -> Walk:
    """No block that holds a draft is whole."""
    whole_stop = clamp(block_of(tl.maximum(span.diagonal, 0), KEYS), walk.whole_start, walk.whole_stop)
    return Walk(walk.start, walk.whole_start, whole_stop, walk.stop, walk.entries)


@triton.jit
def along_paths(rows_of_levels: tl.tensor, keys: tl.tensor, span: Span) -> tl.tensor:
    """Each key's position for each query. A draft off the query's path is put past the sequence's end."""
    drafts = keys - span.diagonal
    levels = tl.load(rows_of_levels + drafts, (drafts >= 0) & (keys < span.k_length), -1).to(tl.int32)
    # With fewer keys than drafts, the first positions lie before the sequence.
    on_path = levels >= tl.maximum(-span.diagonal, 0)
    return tl.where(drafts < 0, keys, tl.where(on_path, span.diagonal + levels, span.k_length))
