"""The least and the greatest value that each integer or boolean node of a program can take.

Bounds are floats, or float64 tensors that hold those of many blocks at once. Nothing is known of a real number.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilewise._mods.program import COMPARISONS, Node

Interval = tuple[Any, Any]

# Up to here a float holds every integer.
_EXACT = 2.0**52
_CHOOSING = ("minimum", "maximum", "at_least", "at_most", "relu", "where")


class Arithmetic(NamedTuple):
    minimum: Callable[[Any, Any], Any]
    maximum: Callable[[Any, Any], Any]
    where: Callable[[Any, Any, Any], Any]


_FLOATS = Arithmetic(min, max, lambda condition, a, b: a if condition else b)


def whole_range(dtype: torch.dtype) -> Interval:
    if dtype is torch.bool:
        return 0.0, 1.0
    limits = torch.iinfo(torch.int64 if dtype.is_floating_point else dtype)
    return float(limits.min), float(limits.max)


def intervals(nodes: Sequence[Node], sizes: Sequence[int]) -> list[Interval]:
    """For batch rows, heads, queries and keys below `sizes`."""
    inputs = {name: (0.0, max(size - 1.0, 0.0)) for name, size in zip("bhqk", sizes, strict=True)}
    found: list[Interval] = []
    for node in nodes:
        found.append(inputs.get(node.op) or interval_of(node, nodes, [found[i] for i in node.operands], _FLOATS))
    return found


def interval_of(node: Node, nodes: Sequence[Node], operands: Sequence[Interval], using: Arithmetic) -> Interval:
    whole = whole_range(node.dtype)
    if node.dtype.is_floating_point or any(nodes[i].dtype.is_floating_point for i in node.operands):
        return whole
    bounds = _unwrapped(node, operands, using)
    if bounds is None:
        return whole
    return bounds if node.dtype is torch.bool or node.op in _CHOOSING else trusted(bounds, node.dtype, using)


def trusted(bounds: Interval, dtype: torch.dtype, using: Arithmetic) -> Interval:
    """Bounds that the dtype would wrap round, or that floats have rounded, say nothing."""
    least, greatest = whole_range(dtype)
    fits = (bounds[0] >= max(least, -_EXACT)) & (bounds[1] <= min(greatest, _EXACT))
    return using.where(fits, bounds[0], least), using.where(fits, bounds[1], greatest)


def _unwrapped(node: Node, operands: Sequence[Interval], using: Arithmetic) -> Interval | None:
    minimum, maximum, where = using
    op, boolean = node.op, node.dtype is torch.bool

    def spanning(*values: Any) -> Interval:
        return functools.reduce(minimum, values), functools.reduce(maximum, values)

    def only_if(condition: Any, bounds: Interval) -> Interval:
        return where(condition, bounds[0], -2 * _EXACT), where(condition, bounds[1], 2 * _EXACT)

    def truth(always: Any, never: Any) -> Interval:
        return where(always, 1.0, 0.0), where(never, 0.0, 1.0)

    if op == "number":
        return float(node.value), float(node.value)
    if op == "load":
        return None
    if op == "where":
        (always, ever), a, b = operands
        either = minimum(a[0], b[0]), maximum(a[1], b[1])
        low, high = (where(always > 0, a[end], where(ever > 0, either[end], b[end])) for end in (0, 1))
        return low, high
    low, high = operands[0]
    if len(operands) == 1:
        if op == "cast" and boolean:
            return truth((low > 0) | (high < 0), (low == 0) & (high == 0))
        if op == "not":
            return (1 - high, 1 - low) if boolean else (-1 - high, -1 - low)
        if op == "abs":
            return maximum(maximum(low, -high), 0.0), maximum(-low, high)
        if op == "relu":
            return maximum(low, 0.0), maximum(high, 0.0)
        return (-high, -low) if op == "neg" else (low, high)
    other_low, other_high = operands[1]
    if op in COMPARISONS:
        # Two bounds at the end of int64 are equal as floats, whatever the values are.
        below, above = high < other_low, low > other_high
        at_most, at_least = (high <= other_low) & (high <= _EXACT), (low >= other_high) & (low >= -_EXACT)
        same, apart = at_most & at_least, below | above
        cases = {"lt": (below, at_least), "le": (at_most, above), "gt": (above, at_most), "ge": (at_least, below)}
        return truth(*{**cases, "eq": (same, apart), "ne": (apart, same)}[op])
    if op == "add":
        return low + other_low, high + other_high
    if op == "sub":
        return low - other_high, high - other_low
    if op == "mul":
        return spanning(*(a * b for a in operands[0] for b in operands[1]))
    if op in ("minimum", "at_most") or (op == "and" and boolean):
        return minimum(low, other_low), minimum(high, other_high)
    if op in ("maximum", "at_least") or (op == "or" and boolean):
        return maximum(low, other_low), maximum(high, other_high)
    if op == "and":
        limit = minimum(where(low >= 0, high, 2 * _EXACT), where(other_low >= 0, other_high, 2 * _EXACT))
        return 0.0, limit
    if op in ("or", "xor"):
        return (0.0, 1.0) if boolean else only_if((low >= 0) & (other_low >= 0), (0.0, high + other_high))
    if op == "pow":
        return only_if((other_low == 2) & (other_high == 2), (0.0, maximum(low * low, high * high)))
    usable = other_low > 0
    if op in ("lshift", "rshift"):
        usable = (other_low >= 0) & (other_high < 32)
        other_low, other_high = (2.0 ** minimum(maximum(bits, 0.0), 32.0) for bits in operands[1])
    divisors = maximum(other_low, 1.0), maximum(other_high, 1.0)
    if op == "lshift":
        return only_if(usable, spanning(*(a * b for a in operands[0] for b in divisors)))
    first, last = spanning(*(a // b for a in operands[0] for b in divisors))
    exact = (low >= -_EXACT) & (high <= _EXACT)
    if op in ("floordiv", "rshift", "truncdiv"):
        return only_if(usable & exact & ((low >= 0) | (op != "truncdiv")), (first, last))
    one_run = exact & (first == last) & (other_low == other_high)
    remainders = where(one_run, low % divisors[0], 0.0), where(one_run, high % divisors[0], other_high - 1)
    return only_if(usable & ((low >= 0) | (op == "mod")), remainders)
