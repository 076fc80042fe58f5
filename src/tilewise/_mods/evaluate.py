"""Runs a program with torch, on tensors that broadcast against each other."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from tilewise._mods.program import Node, parse

_RENAMED: dict[str, Callable[..., Tensor]] = {
    "floordiv": functools.partial(torch.div, rounding_mode="floor"),
    "truncdiv": functools.partial(torch.div, rounding_mode="trunc"),
    "mod": torch.remainder,
    # torch's releases differ on the gradient of a clamp at its bound.
    "at_least": lambda x, bound: torch.where(x < bound, bound, x),
    "at_most": lambda x, bound: torch.where(x > bound, bound, x),
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
    "xor": torch.bitwise_xor,
    "not": torch.bitwise_not,
    "lshift": torch.bitwise_left_shift,
    "rshift": torch.bitwise_right_shift,
}


def evaluate(
    program: str,
    inputs: Mapping[str, Tensor],
    captured: Sequence[Tensor],
    on_load: Callable[[int, Sequence[Tensor], Tensor], Tensor] = lambda position, indices, loaded: loaded,
) -> Tensor:
    """`inputs` has int64 "b", "h", "q" and "k", and for a score function "score", whose dtype the result takes.

    `on_load` may replace what was loaded from the captured tensor at a position.
    """
    nodes = parse(program)
    last_use = {operand: position for position, node in enumerate(nodes) for operand in node.operands}
    values: dict[int, Tensor] = {}
    for position, node in enumerate(nodes):
        operands = [values[i] for i in node.operands]
        value = evaluate_node(node, operands, inputs, captured)
        values[position] = on_load(int(node.value), operands, value) if node.op == "load" else value
        for operand in set(node.operands):
            if last_use[operand] == position:
                del values[operand]
    return values[len(nodes) - 1]


def evaluate_node(
    node: Node, operands: Sequence[Tensor], inputs: Mapping[str, Tensor], captured: Sequence[Tensor]
) -> Tensor:
    if node.op in inputs:
        return inputs[node.op]
    dtype = node.dtype
    if dtype.is_floating_point:
        dtype = torch.promote_types(dtype, inputs["score"].dtype if "score" in inputs else torch.float32)
    if node.op == "number":
        exact = torch.float64 if dtype.is_floating_point else dtype
        return torch.full((), node.value, dtype=exact, device=inputs["q"].device).to(dtype)
    if node.op == "load":
        return load(captured[int(node.value)], operands).to(dtype)
    if node.op == "cast":
        rounded = operands[0].to(node.dtype) if node.dtype.itemsize == 2 else operands[0]
        return rounded.to(dtype)
    function = _RENAMED.get(node.op) or getattr(torch, node.op)
    return function(*operands)


def inside(index: Tensor, size: int) -> Tensor:
    """A negative index counts from the end, and one that is still outside goes to the nearest entry."""
    return torch.where(index < 0, index + size, index).clamp(0, size - 1)


def load(tensor: Tensor, indices: Sequence[Tensor]) -> Tensor:
    if not indices:
        return tensor
    # torch would read a 0-d index on the host.
    return tensor[tuple(index[None] for index in torch.broadcast_tensors(*map(inside, indices, tensor.shape)))][0]
