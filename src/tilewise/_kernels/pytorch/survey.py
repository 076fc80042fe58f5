"""Finds which blocks a mask function hides, shows in part and shows in full, in plain PyTorch.

Bounds on each value over a whole block decide most blocks. Only the others are evaluated pair by pair.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise._kernels import Survey
from tilewise._mods.evaluate import evaluate, evaluate_node, load
from tilewise._mods.intervals import Arithmetic, Interval, interval_of, trusted, whole_range
from tilewise._mods.program import Node, parse
from tilewise._problem import FULL, PARTIAL

_AT_ONCE = 1 << 18


def plan_survey(
    program: str, captured: Sequence[Tensor], sizes: Sequence[int], block_size: Sequence[int], device: torch.device
) -> Survey:
    """The result is uint8 (batch, heads, query blocks, key blocks): 0 hidden, 1 partial, 2 full.

    A block at the edge is judged on the positions that exist.
    """
    varies = parse(program)[-1].varies
    blocks = [-(-length // size) for length, size in zip(sizes[2:], block_size, strict=True)]
    planes = [size if name in varies else min(size, 1) for name, size in zip("bh", sizes, strict=False)]

    def positions(length: int, size: int, count: int) -> Tensor:
        """(blocks, positions in each). The last position stands in for those past it."""
        return torch.arange(count * min(size, length), device=device).view(count, -1).clamp(max=length - 1)

    @torch.no_grad()
    def run(captured: Sequence[Tensor]) -> Tensor:
        kinds = torch.empty((*planes, *blocks), dtype=torch.uint8, device=device)
        if kinds.numel():
            q, k = map(positions, sizes[2:], block_size, blocks)
            for b, h in itertools.product(*map(range, planes)):
                inputs = {"b": q.new_full((), b), "h": q.new_full((), h), "q": q[:, None], "k": k[None]}
                _from_bounds(kinds[b, h], parse(program), inputs, captured)
                _from_pairs(kinds[b, h], program, inputs, captured)
        return kinds.expand(*sizes[:2], *blocks)

    return run


def _from_bounds(kinds: Tensor, nodes: Sequence[Node], inputs: dict[str, Tensor], captured: Sequence[Tensor]) -> None:
    """Marks as partial every block that the bounds leave open."""
    using = _tensor_arithmetic(kinds.device)
    values: dict[int, Tensor] = {}
    known: dict[int, Interval] = {}
    for position, node in enumerate(nodes):
        if not {"q", "k"} <= node.varies:
            values[position] = value = evaluate_node(node, [values[i] for i in node.operands], inputs, captured)
            known[position] = whole_range(node.dtype)
            if not node.dtype.is_floating_point:
                ends = value.reshape((1,) * (3 - value.ndim) + value.shape).double().aminmax(dim=2)
                known[position] = trusted((ends.min, ends.max), node.dtype, using)
    step = max(_AT_ONCE // kinds.shape[1], 1)
    for first in range(0, len(kinds), step):
        rows, found = slice(first, first + step), list[Interval]()
        for position, node in enumerate(nodes):
            operands = [found[i] for i in node.operands]
            if position in known:
                low, high = known[position]
                by_row = "q" in node.varies and isinstance(low, Tensor) and len(low) > 1
                found.append((low[rows], high[rows]) if by_row else (low, high))
            elif node.op == "load" and not node.dtype.is_floating_point:
                found.append(_loaded_bounds(captured[int(node.value)], operands, using))
            else:
                found.append(interval_of(node, nodes, operands, using))
        kinds[rows] = found[-1][0] + found[-1][1]


def _loaded_bounds(tensor: Tensor, indices: Sequence[Interval], using: Arithmetic) -> Interval:
    """Known where a whole block reads one entry, as it does from a table of blocks."""
    one_entry = functools.reduce(torch.logical_and, (using.where(low == high, 1.0, 0.0) > 0 for low, high in indices))
    entry = load(tensor, [using.where(one_entry, low, 0.0).long() for low, _ in indices]).double()
    low, high = (using.where(one_entry, entry, end) for end in whole_range(tensor.dtype))
    return trusted((low, high), tensor.dtype, using)


def _from_pairs(kinds: Tensor, program: str, inputs: dict[str, Tensor], captured: Sequence[Tensor]) -> None:
    q, k = inputs["q"][:, 0], inputs["k"][0]
    rows_at_once = max(_AT_ONCE // k.shape[1], 1)
    undecided = (kinds == PARTIAL).nonzero()
    for blocks in undecided.split(max(rows_at_once // q.shape[1], 1)) if len(undecided) else ():
        rows, columns = blocks.unbind(1)
        some = torch.zeros_like(rows, dtype=torch.uint8)
        every = torch.ones_like(some)
        for piece in q[rows].split(rows_at_once, 1):
            seen = evaluate(program, inputs | {"q": piece[:, :, None], "k": k[columns, None]}, captured)
            seen = seen.reshape(len(rows) if seen.ndim else 1, -1).view(torch.uint8)
            some, every = some | seen.amax(1), every & seen.amin(1)
        kinds[rows, columns] = some + every * (FULL - PARTIAL)


def _tensor_arithmetic(device: torch.device) -> Arithmetic:
    def real(x: Any) -> Tensor:
        return torch.as_tensor(x, dtype=torch.float64, device=device)

    return Arithmetic(
        lambda a, b: torch.minimum(real(a), real(b)),
        lambda a, b: torch.maximum(real(a), real(b)),
        lambda condition, a, b: torch.where(torch.as_tensor(condition, device=device), real(a), real(b)),
    )
