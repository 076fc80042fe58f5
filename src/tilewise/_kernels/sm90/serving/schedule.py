"""Makes a step's schedule on the GPU, or finds it in the SharedSchedule."""

from collections.abc import Callable

import torch
import triton
from torch import Tensor

from tilewise._kernels.shared.buffers import plan_buffer
from tilewise._kernels.shared.extents import shape_of
from tilewise._kernels.shared.launch import Launch
from tilewise._kernels.shared.pieces import FIELDS
from tilewise._kernels.shared.sequences import Ragged, plan_ragged
from tilewise._kernels.shared.trees import plan_levels
from tilewise._kernels.sm90.serving.cutting import cutting_kernel
from tilewise._kernels.sm90.serving.dealing import Step
from tilewise._kernels.sm90.serving.loads import QUESTIONS
from tilewise._kernels.sm90.serving.room import Room, Tiling
from tilewise._problem import Problem, Tensors
from tilewise._schedules import entered


def plan_schedule(problem: Problem, tensors: Tensors, tiling: Tiling, room: Room) -> Callable[[Tensors], Step]:
    launch, device = Launch(cutting_kernel, problem.device, num_warps=4, launch_pdl=True), problem.device
    shape, make_ragged, make_levels = (
        shape_of(problem),
        plan_ragged(problem, tensors),
        plan_levels(problem, tensors, True),
    )
    new_table = plan_buffer([(1 + room.entries + room.slots // 2) * FIELDS.value], torch.int32, device)
    programs = triton.cdiv(room.entries, QUESTIONS.value)
    sizes = (shape, room, tiling, device, None if tensors.parents is None else tensors.parents.stride())

    def make(tensors: Tensors, ragged: Ragged) -> Step:
        step = Step(new_table(), shape, make_levels(tensors))
        launch(programs, step.table, shape, ragged, room, tiling)
        return step

    def step_for(tensors: Tensors) -> Step:
        ragged = make_ragged(tensors)
        if not entered.tables:
            return make(tensors, ragged)
        inputs = (*ragged, tensors.parents)
        key = (sizes, _stream_of(device), *(x.data_ptr() if isinstance(x, Tensor) else x for x in inputs))
        if (found := entered.tables[-1].get(key)) is None:
            # The inputs are kept too, so that no others come to lie at their addresses.
            found = entered.tables[-1][key] = make(tensors, ragged), inputs
        return found[0]

    return step_for


def _stream_of(device: torch.device) -> tuple[int, bool] | None:
    """A table serves one stream, since it holds a counter. One made outside a capture would be stale in a replay."""
    if device.type != "cuda":
        return None
    return torch._C._cuda_getCurrentRawStream(device.index), torch._C._cuda_isCurrentStreamCapturing()
