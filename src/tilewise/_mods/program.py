"""A traced function as text, and as typed nodes.

Its lines are parted by semicolons. Each is an operation and its operands: `%3` for the value of line 3, or a Python
number. `load` begins with a captured tensor's position and dtype, and `cast` and `number` with a dtype. The last line
returns a score or a mask.
"""

import functools
from typing import NamedTuple

import torch

Number = bool | int | float

INPUTS = ("score", "b", "h", "q", "k")
DTYPES = {
    name: getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
}
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_BITWISE = ("and", "or", "xor", "not", "lshift", "rshift")
_REAL = ("div", "exp", "exp2", "log", "log2", "log1p", "tanh", "sigmoid", "sqrt", "rsqrt", "sin", "cos")
_ON_BOOLEANS = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
_NEUTRAL = {"and": "number bool True", "or": "number bool False"}

ELEMENTWISE_ONLY = "use elementwise operations and indexed captured tensors"
UNCHANGED_SCORE = "score;return_score %0"
ALL_SEEN = "number bool True;return_mask %0"


class Node(NamedTuple):
    """Operands are earlier nodes, already of the dtype that the operation works in.

    `value` is a number's value, or the position of the tensor that is loaded. `varies` names the inputs behind it.
    """

    op: str
    dtype: torch.dtype
    operands: tuple[int, ...] = ()
    value: Number = 0
    varies: frozenset[str] = frozenset()


def refusal(what: str, advice: str = ELEMENTWISE_ONLY) -> ValueError:
    return ValueError(f"a score_mod or mask_mod cannot be compiled with {what}; {advice}")


@functools.lru_cache(maxsize=1024)
def _canonical(traced: str) -> tuple[str, tuple[int, ...]]:
    lines = [line.split() for line in traced.split(";")]
    kept: dict[str, str] = {}
    tensors: dict[int, int] = {}
    renamed: dict[str, str] = {}

    def keep(name: str) -> str:
        if name[0] != "%" or name in renamed:
            return renamed.get(name, name)
        op, *operands = lines[int(name[1:])]
        for neutral, other in (operands, operands[::-1]) if op in _NEUTRAL else ():
            if neutral[0] == other[0] == "%" and " ".join(lines[int(neutral[1:])]) == _NEUTRAL[op]:
                return keep(other)
        operands = [keep(operand) for operand in operands]
        if op == "load":
            operands[0] = str(tensors.setdefault(int(operands[0]), len(tensors)))
        renamed[name] = kept.setdefault(" ".join([op, *operands]), f"%{len(kept)}")
        return renamed[name]

    keep(f"%{len(lines) - 1}")
    program = ";".join(kept)
    parse(program)
    return program, tuple(tensors)


def canonical(traced: str) -> tuple[str, tuple[int, ...]]:
    """The checked program without what its result does not need, and the positions of the tensors that it keeps."""
    return _canonical(traced)


def dtype_of(traced: str) -> torch.dtype:
    return parse(traced)[-1].dtype


# What `torch.compiler.assume_constant_result` does, without the seconds that importing Dynamo takes.
canonical._dynamo_marked_constant = dtype_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_mask(program: str) -> bool:
    return "return_mask" in program


@functools.lru_cache(maxsize=1024)
def parse(program: str) -> tuple[Node, ...]:
    """The last node is the result. Indices are int64, as they are when torch builds a mask."""
    graph = _Graph()
    values: list[int] = []
    for line in program.split(";"):
        op, *words = line.split()
        values.append(graph.read(op, words, values))
    if values[-1] != len(graph.nodes) - 1:
        graph.add("cast", graph.nodes[values[-1]].dtype, (values[-1],))
    return tuple(graph.nodes)


def _number(word: str) -> Number:
    if word in ("True", "False"):
        return word == "True"
    return int(word) if word.lstrip("-").isdigit() else float(word)


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype is not torch.bool)


_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float32}


class _Graph:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(self, op: str, dtype: torch.dtype, operands: tuple[int, ...] = (), value: Number = 0) -> int:
        varies = frozenset([op] if op in INPUTS else []).union(*(self.nodes[i].varies for i in operands))
        self.nodes.append(Node(op, dtype, operands, value, varies))
        return len(self.nodes) - 1

    def number(self, value: Number, dtype: torch.dtype) -> int:
        if _category(dtype) == 1 and not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max:
            raise refusal(f"the number {value} beside a {dtype} value", "cast that value to a wider dtype")
        return self.add("number", dtype, value=(bool, int, float)[_category(dtype)](value))

    def read(self, op: str, words: list[str], values: list[int]) -> int:
        def own_dtype(word: str) -> torch.dtype:
            return self.nodes[values[int(word[1:])]].dtype if word[0] == "%" else _NUMBER_DTYPES[type(_number(word))]

        def converted(word: str, dtype: torch.dtype) -> int:
            if word[0] != "%":
                return self.number(_number(word), dtype)
            node = values[int(word[1:])]
            return node if self.nodes[node].dtype is dtype else self.add("cast", dtype, (node,))

        if op in INPUTS:
            return self.add(op, torch.float32 if op == "score" else torch.int64)
        if op in ("number", "cast"):
            return converted(words[1], DTYPES[words[0]])
        if op == "load":
            for word in words[2:]:
                if _category(own_dtype(word)) != 1:
                    raise refusal(f"an index of {own_dtype(word)}", "cast it with .long()")
            return self.add(op, DTYPES[words[1]], tuple(converted(w, torch.int64) for w in words[2:]), int(words[0]))
        if op == "return_score":
            return converted(words[0], torch.float32)
        conditions: tuple[int, ...] = ()
        if op in ("where", "return_mask"):
            if own_dtype(words[0]) is not torch.bool:
                what = "a condition" if op == "where" else "a mask"
                raise refusal(f"{what} of {own_dtype(words[0])}", "compare it, or cast it with .bool()")
            conditions, words = (converted(words[0], torch.bool),), words[1:]
            if not words:
                return conditions[0]
        dtype = _promoted(*([own_dtype(w) for w in words if (w[0] == "%") is traced] for traced in (True, False)))
        if op in COMPARISONS and _category(dtype) < 2:
            dtype = torch.int64
        dtype = _working_dtype(op, dtype)
        op = _ON_BOOLEANS.get(op, op) if dtype is torch.bool else op
        if op in ("floor", "ceil") and not dtype.is_floating_point:
            return converted(words[0], dtype)
        operands = conditions + tuple(converted(word, dtype) for word in words)
        # torch would round each operand to 16 bits. As in its compiled kernels, only an explicit cast does.
        if dtype in (torch.float16, torch.bfloat16):
            for node in set(operands) - set(values):
                if self.nodes[node].op == "cast":
                    self.nodes[node] = self.nodes[node]._replace(dtype=torch.float32)
        return self.add(op, torch.bool if op in COMPARISONS else dtype, operands)


def _promoted(of_values: list[torch.dtype], of_numbers: list[torch.dtype]) -> torch.dtype:
    """torch's rule: a Python number counts only if it is of a higher category than every tensor."""
    dtype = functools.reduce(torch.promote_types, of_values, torch.bool)
    return max([dtype, *of_numbers], key=_category)


def _working_dtype(op: str, dtype: torch.dtype) -> torch.dtype:
    if op in _REAL and not dtype.is_floating_point:
        return torch.float32
    takes_booleans = op in ("and", "or", "xor", "not", "where", "detach", *_ON_BOOLEANS)
    if (op in _BITWISE and dtype.is_floating_point) or (dtype is torch.bool and not takes_booleans):
        raise refusal(f"`{op}` of {dtype}", "cast the operands first")
    return dtype
