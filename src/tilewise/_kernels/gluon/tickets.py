"""The counter from which persistent programs draw their tiles."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewise._kernels.gluon import ptx
from tilewise._kernels.shared.counters import zeroed_counters


def ticket_counter(device: torch.device) -> Tensor:
    """A zero that no other running kernel uses. Each launch leaves it at zero again."""
    return zeroed_counters(device, 1)


@gluon.jit
def next_ticket(counter: gl.tensor, ticket: gl.tensor, total: gl.tensor) -> gl.tensor:
    """The second round is dealt in reverse, since all programs ask for it at once.

    Each later tile draws exactly one ticket, so the last draw of a launch wraps the counter back to zero.
    """
    programs = gl.num_programs(0)
    if ticket < programs:
        following = 2 * programs - 1 - ticket
    else:
        following = 2 * programs + ptx.draw(counter, total - programs - 1)
    return following
