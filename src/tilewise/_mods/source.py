"""Writes a program as the source of Triton functions.

They run in the innermost loop, and Gluon kernels call them too. So every value keeps its smallest broadcast shape, and
nothing here makes a tile, which would need a layout.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilewise._mods import formulas
from tilewise._mods.intervals import intervals, whole_range
from tilewise._mods.program import COMPARISONS, INPUTS, Node, is_mask, parse

_ANY_SIZES = (1 << 29,) * 4
_STEPS = ("floor", "ceil", "floordiv", "truncdiv", "mod", "fmod", *COMPARISONS)
_SCALAR, _ROW, _KEY, _TILE = range(4)
_WIDTHS = {"int1": 0, "int32": 1, "int64": 2, "float32": 3, "float64": 4}
# A size or stride that int32 cannot hold is passed as two numbers, of which the second has this many bits.
LOW_BITS = 30


class Layout(NamedTuple):
    """What the source may know of a captured tensor."""

    shape: tuple[int, ...]
    unit_stride: bool
    huge: bool


def _extent(node: Node) -> int:
    if "score" in node.varies:
        return _TILE
    return _ROW * bool(node.varies - {"k"}) + _KEY * ("k" in node.varies)


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


class Writer:
    """The statements of one function. Those that its result does not need are left out at the end."""

    def __init__(self, program: str, layouts: Sequence[Layout], sizes: Sequence[int]) -> None:
        self.nodes, self.layouts, self.masks = parse(program), layouts, is_mask(program)
        self.bounds = intervals(self.nodes, sizes)
        # Signs come from here, so that a length of 1 does not change the source.
        self.bounds_at_any_size = intervals(self.nodes, _ANY_SIZES)
        self.uses = Counter(operand for node in self.nodes for operand in node.operands)
        self.rounded = self._before_steps()
        self.statements: dict[str, str] = {}
        self.names: list[str] = []
        self.types: list[str] = []
        for position, node in enumerate(self.nodes):
            self.types.append(self._type(position))
            self.names.append(node.op if node.op in INPUTS else self.let(self._value(position)))

    def function(self, name: str) -> str:
        if self.masks:
            return self._definition(f"{name}(b, h, q, k, reads)", self.names[-1])
        result = self.names[-1]
        if "score" not in self.nodes[-1].varies:
            result = self.let(f"tl.where(score < 0, {result}, {result})")
        return self._definition(f"{name}(score, b, h, q, k, reads)", f"{result}, {self._slope()}")

    def scatter(self, name: str, wanted: Sequence[int]) -> tuple[str, tuple[int, ...]]:
        """Reverse mode. Also gives the captured tensor of each pair."""
        gradients: dict[int, str] = {len(self.nodes) - 1: "d_new_score"}
        pairs, owners = [], []
        for position, node in reversed(list(enumerate(self.nodes))):
            if position not in gradients:
                continue
            gradient = gradients[position]
            if node.op == "load" and node.value in wanted:
                if gradient != "d_new_score":
                    # A derivative may be NaN at a hidden pair.
                    gradient = self.let(f"tl.where(d_new_score == 0, 0.0, {gradient})")
                pairs.append(f"{self._contiguous_offset(node)}, {gradient}, ")
                owners.append(int(node.value))
            for operand, derivative in self._derivatives(position):
                part = self._chained(gradient, derivative)
                gradients[operand] = self.let(f"{gradients[operand]} + {part}") if operand in gradients else part
        signature = f"{name}(d_new_score, score, b, h, q, k, reads)"
        return self._definition(signature, f"({''.join(pairs)})"), tuple(owners)

    def let(self, expression: str) -> str:
        if expression.isidentifier():
            return expression
        return self.statements.setdefault(expression, f"v{len(self.statements)}")

    def _definition(self, signature: str, result: str) -> str:
        lines, needed = [f"return {result}"], set(re.findall(r"\bv\d+", result))
        for expression, name in reversed(self.statements.items()):
            if name in needed:
                lines.append(f"{name} = {expression}")
                needed.update(re.findall(r"\bv\d+", expression))
        order = {name: f"v{number}" for number, name in enumerate(sorted(needed, key=lambda name: int(name[1:])))}
        body = re.sub(r"\bv\d+", lambda match: order[match[0]], "\n    ".join(reversed(lines)))
        return f"def {signature}:\n    {body}"

    def _before_steps(self) -> set[int]:
        found: set[int] = set()
        for position, node in reversed(list(enumerate(self.nodes))):
            if position in found or node.op in _STEPS or not node.dtype.is_floating_point:
                found.update((position, *node.operands))
        return found

    def _type(self, position: int) -> str:
        dtype, (low, high) = self.nodes[position].dtype, self.bounds[position]
        if dtype.is_floating_point:
            return "float64" if dtype is torch.float64 else "float32"
        return "int1" if dtype is torch.bool else "int32" if -(2**31) <= low and high < 2**31 else "int64"

    def _cast(self, name: str, own: str, wanted: str) -> str:
        return name if own == wanted else self.let(f"{name}.to(tl.{wanted})")

    def _as(self, position: int, wanted: str) -> str:
        return self._cast(self.names[position], self.types[position], wanted)

    def _value(self, position: int) -> str:
        node, own = self.nodes[position], self.types[position]
        if node.op == "number":
            if own == "float64":
                return f"tl.cast(0, tl.float64) + {_literal(node.value)}"
            if own == "int1":
                return f"tl.cast({node.value:d}, tl.int32) != 0"
            return f"tl.cast({_literal(node.value)}, tl.{own})"
        if node.op == "load":
            stored = str(node.dtype).removeprefix("torch.").replace("bool", "int1")
            loaded = self.let(f"tl.load({self._pointer(node)})")
            return self.let(f"{loaded} != 0") if own == "int1" else self._cast(loaded, stored, own)
        if node.op == "cast":
            if own == "int1":
                return f"{self.names[node.operands[0]]} != 0"
            value = self._as(node.operands[0], own)
            if node.dtype in (torch.float16, torch.bfloat16):
                return f"{value}.to(tl.{str(node.dtype).removeprefix('torch.')}).to(tl.float32)"
            return self._wrapped(value, node)
        values = node.operands[node.op == "where" :]
        working = max([own, *(self.types[i] for i in values)], key=_WIDTHS.__getitem__)
        if working.startswith("float") and node.op in formulas.TRANSCENDENTAL and self._small_power(node) is None:
            working = "float32"
        if node.op in ("lshift", "rshift") and self.bounds[node.operands[1]][1] >= 32 and node.dtype is torch.int64:
            working = "int64"
        operands = [self.names[i] for i in node.operands[: node.op == "where"]]
        operands += [self._as(i, working) for i in values]
        formula = self._real(position, working) if working.startswith("float") else self._integer(node)
        value = self.let(formula.format(**dict(zip("abc", operands, strict=False))))
        return value if own == "int1" else self._wrapped(self._cast(value, working, own), node)

    def _wrapped(self, value: str, node: Node) -> str:
        """Narrow integers are held in 32 bits."""
        if node.dtype not in (torch.uint8, torch.int8, torch.int16):
            return value
        low, high = map(int, whole_range(node.dtype))
        return f"(({value} + {-low}) & {high - low}) - {-low}"

    def _constant(self, position: int) -> float | None:
        return self.nodes[position].value if self.nodes[position].op == "number" else None

    def _small_power(self, node: Node) -> int | None:
        exponent = self._constant(node.operands[1]) if node.op == "pow" else None
        return int(exponent) if exponent in range(1, 9) else None  # type: ignore[arg-type]

    def _integer(self, node: Node) -> str:
        if exponent := self._small_power(node):
            return " * ".join(["{a}"] * exponent)
        if node.op in ("floordiv", "mod"):
            divisor = int(self._constant(node.operands[1]) or 0)
            if divisor > 0 and divisor.bit_count() == 1:
                return f"{{a}} >> {divisor.bit_length() - 1}" if node.op == "floordiv" else f"{{a}} & {divisor - 1}"
            signs = [min(bounds[i][0] for i in node.operands) for bounds in (self.bounds, self.bounds_at_any_size)]
            if min(signs) >= 0:
                return formulas.INTEGER["truncdiv" if node.op == "floordiv" else "fmod"]
        return formulas.INTEGER[node.op]

    def _real(self, position: int, working: str) -> str:
        node = self.nodes[position]
        if exponent := self._small_power(node):
            return " * ".join(["{a}"] * exponent)
        if working == "float32" and position not in self.rounded and (shorter := self._rearranged(node)):
            return shorter
        table = formulas.REAL | formulas.TRANSCENDENTAL
        if working == "float32" and position in self.rounded:
            table |= formulas.ROUNDED
        op = "sqrt" if node.op == "pow" and self._constant(node.operands[1]) == 0.5 else node.op
        return table[op].replace("QUOTIENT", table["div"])

    def _rearranged(self, node: Node) -> str | None:
        """Forms with fewer instructions on the whole tile, which round a little differently."""
        if _extent(node) != _TILE:
            return None
        if node.op in ("mul", "div") and (factors := self._factors(node)):
            return " * ".join(factors)
        if node.op in ("add", "sub"):
            for side in (1, 0):
                if factors := self._lone_product(node.operands[side]):
                    (tile, factor), addend = factors, self.names[node.operands[1 - side]]
                    if node.op == "sub":
                        factor, addend = (f"-{factor}", addend) if side else (factor, f"-{addend}")
                    return f"tl.fma({tile}, {factor}, {addend})"
        return None

    def _lone_product(self, position: int) -> tuple[str, str] | None:
        node = self.nodes[position]
        lone = node.op in ("mul", "div") and self.uses[position] == 1 and position not in self.rounded
        return self._factors(node) if lone else None

    def _factors(self, node: Node) -> tuple[str, str] | None:
        """A product or quotient as a whole tile times one factor, which gathers all that is smaller than a tile."""
        tile, other = node.operands
        if node.op == "mul" and _extent(self.nodes[tile]) != _TILE:
            tile, other = other, tile
        if _extent(node) != _TILE or _extent(self.nodes[tile]) != _TILE or _extent(self.nodes[other]) == _TILE:
            return (self.names[tile], self.names[other]) if node.op == "mul" else None
        factor = self.names[other] if node.op == "mul" else self.let(f"1.0 / {self.names[other]}")
        inner = self.nodes[tile]
        smallest = min((_extent(self.nodes[i]) for i in inner.operands), default=_TILE)
        if smallest | _extent(self.nodes[other]) != _TILE and (factors := self._lone_product(tile)):
            return factors[0], self.let(f"{factors[1]} * {factor}")
        return self.names[tile], factor

    def _read(self, tensor: int, number: int) -> str:
        """A tensor's pointer is number 0. Its sizes follow, and then its strides."""
        first = sum(1 + (4 if layout.huge else 2) * len(layout.shape) for layout in self.layouts[:tensor])
        if number == 0 or not self.layouts[tensor].huge:
            return self.let(f"reads[{first + number}]")
        high, low = (f"tl.cast(reads[{first + 2 * number - half}], tl.int64)" for half in (1, 0))
        return self.let(f"({high} << {LOW_BITS}) + {low}")

    def _is_inside(self, node: Node, axis: int) -> bool:
        low, high = self.bounds[node.operands[axis]]
        return low >= 0 and high < self.layouts[int(node.value)].shape[axis]

    def _index(self, node: Node, axis: int) -> str:
        """An index that is inside its axis: wrapped as torch wraps it, and then clamped."""
        position, tensor = node.operands[axis], int(node.value)
        index = self.names[position]
        if self._is_inside(node, axis):
            return index
        size = self._read(tensor, 1 + axis)
        if min(self.bounds[position][0], self.bounds_at_any_size[position][0]) < 0:
            index = self.let(f"tl.maximum(tl.where({index} < 0, {index} + {size}, {index}), 0)")
        return self.let(f"tl.minimum({index}, {size} - 1)")

    def _terms(self, position: int, sign: int = 1) -> list[tuple[int, int]]:
        """An integer as a sum of multiples of nodes, cut as far as it takes to part rows from keys."""
        node = self.nodes[position]
        if _extent(node) == _TILE and self.bounds[position] != whole_range(node.dtype):
            first, last = node.operands[0], node.operands[-1]
            if node.op in ("add", "sub"):
                return self._terms(first, sign) + self._terms(last, sign if node.op == "add" else -sign)
            if node.op == "neg":
                return self._terms(first, -sign)
            for factor, other in ((first, last), (last, first)) if node.op == "mul" else ():
                if multiple := self._constant(factor):
                    return self._terms(other, sign * int(multiple))
        return [(position, sign)]

    def _pointer(self, node: Node) -> str:
        """A pointer for each row plus an offset for each key, so that a row's loads differ by constants."""
        tensor, rank = int(node.value), len(node.operands)
        offsets: dict[int, list[str]] = {}
        for axis, position in enumerate(node.operands):
            unit = axis == rank - 1 and self.layouts[tensor].unit_stride
            inside = self._is_inside(node, axis)
            for term, multiple in self._terms(position) if inside else [(position, 1)]:
                offset = f"{self.names[term] if inside else self._index(node, axis)}.to(tl.int64)"
                offset += "" if multiple == 1 else f" * {multiple}"
                offset += "" if unit else f" * {self._read(tensor, 1 + rank + axis)}"
                offsets.setdefault(_extent(self.nodes[term]), []).append(offset)
        pointer = self._read(tensor, 0)
        for extent in sorted(offsets):
            pointer = self.let(f"{pointer} + ({' + '.join(offsets[extent])})")
        return pointer

    def _contiguous_offset(self, node: Node) -> str:
        tensor = int(node.value)
        width = "int32" if math.prod(self.layouts[tensor].shape) < 2**31 else "int64"
        offset = self.let(f"tl.cast(0, tl.{width})")
        for axis in range(len(node.operands)):
            index = f"{self._index(node, axis)}.to(tl.{width})"
            offset = self.let(f"{offset} * {self._read(tensor, 1 + axis)} + {index}" if axis else index)
        return offset

    def _derivatives(self, position: int) -> list[tuple[int, str | tuple[str, None]]]:
        node = self.nodes[position]
        if not node.dtype.is_floating_point or node.op not in formulas.DERIVATIVES:
            return []
        real = [self.nodes[i].dtype.is_floating_point for i in node.operands]
        operands = [self._as(i, "float32") if r else self.names[i] for i, r in zip(node.operands, real, strict=True)]
        names = dict(zip("abc", operands, strict=False), r=self._as(position, "float32"))
        rules = formulas.DERIVATIVES[node.op]
        if exponent := self._small_power(node):
            rules = (" * ".join([f"{exponent}.0", *["{a}"] * (exponent - 1)]), None)
        return [
            (operand, rule.format(**names) if isinstance(rule, str) else (rule[0].format(**names), None))
            for operand, rule, is_real in zip(node.operands, rules, real, strict=True)
            if rule is not None and is_real
        ]

    def _chained(self, gradient: str, derivative: str | tuple[str, None]) -> str:
        if not isinstance(derivative, str):
            return self.let(f"tl.where({derivative[0]}, {gradient}, 0.0)")
        if derivative in ("1.0", "-1.0"):
            return gradient if derivative == "1.0" else self.let(f"-{gradient}")
        return self.let(f"{gradient} * {self.let(derivative)}")

    def _slope(self) -> str:
        """Forward mode, which keeps a slope that is the same along a row or a column at that shape."""
        slopes: dict[int, str] = {}
        for position, node in enumerate(self.nodes):
            parts = [self._chained(slopes[i], rule) for i, rule in self._derivatives(position) if i in slopes]
            if node.op == "score" or parts:
                slopes[position] = self.let(" + ".join(parts) or "tl.cast(1.0, tl.float32)")
        return slopes.get(len(self.nodes) - 1) or self.let("tl.cast(0.0, tl.float32)")
