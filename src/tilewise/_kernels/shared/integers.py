"""Index arithmetic, on the host and in kernels."""

import triton
import triton.language as tl

from tilewise._problem import Problem


def padded(dim: int, least: int = 16) -> int:
    return max(triton.next_power_of_2(dim), least)


def table_width(problem: Problem) -> int:
    """The head dim by which tile sizes are looked up."""
    return problem.front or padded(max(problem.qk_dim, problem.v_dim), 64)


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def block_of(position: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """For a position that is not negative. Unsigned, it is one shift, not four instructions."""
    return (position.to(tl.uint32) // BLOCK).to(tl.int32)


@triton.jit
def quotient(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Of numbers that are not negative, which spares the sign's fix-up."""
    return (a.to(tl.uint32) // b.to(tl.uint32)).to(tl.int32)
