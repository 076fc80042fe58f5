"""Runs a user's function on proxies that write down what is done to them.

It runs on every call, so that closures and globals are never stale, and Dynamo steps through it under torch.compile.
So it only joins strings: the checks are in program.py, once for each distinct program.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from tilewise._mods.program import DTYPES, ELEMENTWISE_ONLY, INPUTS, canonical, dtype_of, refusal

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_CPU = torch.device("cpu")


def trace_score(score_mod: Callable[..., Any], device: torch.device = _CPU) -> tuple[str, tuple[Tensor, ...]]:
    """The program, and the tensors that it reads. `device` is what the proxies give as theirs."""
    tape = _Tape(device)
    return tape.finish("return_score", _call(score_mod, Proxy(tape, "%0"), *tape.indices()))


def trace_mask(mask_mod: Callable[..., Any], device: torch.device = _CPU) -> tuple[str, tuple[Tensor, ...]]:
    tape = _Tape(device)
    return tape.finish("return_mask", _call(mask_mod, *tape.indices()))


def _call(function: Callable[..., Any], *proxies: "Proxy") -> Any:
    if not is_dynamo_compiling():
        return function(*proxies)
    # Inside a checkpoint, Dynamo takes entering a mode for a side effect, though the mode is left again.
    allowing = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    return allowing(_call_in_mode, function, *proxies)


def _call_in_mode(function: Callable[..., Any], *proxies: "Proxy") -> Any:
    with _IndexingByProxies():
        return function(*proxies)


class _IndexingByProxies(TorchFunctionMode):
    """Dynamo does not look for a `__torch_function__` inside a tuple of indices, but it does ask a mode."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _tape_among((*args, *(kwargs or {}).values())) is None:
            return function(*args, **(kwargs or {}))
        return _torch_function(Proxy, function, types, args, kwargs)


class _Tape:
    __slots__ = ("device", "lines", "tensors")

    def __init__(self, device: torch.device) -> None:
        self.device, self.lines = device, list(INPUTS)
        self.tensors: list[Tensor] = []

    def indices(self) -> tuple["Proxy", ...]:
        return Proxy(self, "%1"), Proxy(self, "%2"), Proxy(self, "%3"), Proxy(self, "%4")

    def write(self, line: str) -> "Proxy":
        self.lines.append(line)
        return Proxy(self, f"%{len(self.lines) - 1}")

    def finish(self, op: str, result: Any) -> tuple[str, tuple[Tensor, ...]]:
        self.lines.append(f"{op} {self.name(result)}")
        program, kept = canonical(";".join(self.lines))
        return program, tuple([self.tensors[position] for position in kept]) if kept else ()

    def name(self, x: Any) -> str:
        if isinstance(x, Proxy):
            return x.name
        if type(x) in (int, float, bool) and not is_dynamo_compiling():
            return f"{x}"
        if type(x) in (int, float, bool, torch.SymInt, torch.SymFloat):
            # A compiler makes a symbol of a number that has changed between calls.
            return f"{torch.fx.experimental.symbolic_shapes.guard_scalar(x)}"
        if isinstance(x, Tensor):
            return self.load(x, ()).name
        if isinstance(x, _Rows):
            return self.load(x.tensor, x.chosen).name
        if isinstance(x, numbers.Real):
            return f"{int(x) if isinstance(x, numbers.Integral) else float(x)}"
        raise refusal(f"a value of type {type(x).__name__}")

    def index(self, tensor: Tensor, chosen: tuple[str, ...], index: Any) -> "Proxy | _Rows":
        chosen += tuple([self.name(i) for i in index]) if isinstance(index, tuple) else (self.name(index),)
        return _Rows(self, tensor, chosen) if len(chosen) < tensor.ndim else self.load(tensor, chosen)

    def load(self, tensor: Tensor, chosen: tuple[str, ...]) -> "Proxy":
        dtype = _DTYPE_NAMES.get(tensor.dtype)
        if len(chosen) != tensor.ndim:
            if len(chosen) > tensor.ndim or math.prod(tensor.shape[len(chosen) :]) != 1:
                what = f"a captured tensor of shape {tuple(tensor.shape)} under {len(chosen)} indices"
                raise refusal(what, "give it one index for each axis")
            chosen += ("0",) * (tensor.ndim - len(chosen))
        if dtype is None:
            raise refusal(f"a captured tensor of {tensor.dtype}", "cast it outside the function")
        position = 0
        while position < len(self.tensors) and self.tensors[position] is not tensor:
            position += 1
        if position == len(self.tensors):
            self.tensors.append(tensor)
        return self.write(f"load {position} {dtype} {' '.join(chosen)}")


def _unary(op: str) -> Callable[..., "Proxy"]:
    return lambda self: self.tape.write(f"{op} {self.name}")


def _binary(op: str) -> Callable[..., "Proxy"]:
    def method(self: "Proxy", other: Any) -> "Proxy":
        tape = self.tape
        return tape.write(f"{op} {self.name} {other.name if type(other) is Proxy else tape.name(other)}")

    return method


def _reflected(op: str) -> Callable[..., "Proxy"]:
    def method(self: "Proxy", other: Any) -> "Proxy":
        return self.tape.write(f"{op} {self.tape.name(other)} {self.name}")

    return method


def _cast(dtype: torch.dtype) -> Callable[..., "Proxy"]:
    return lambda self: self.to(dtype)


def _logical(op: str) -> Callable[..., "Proxy"]:
    return lambda self, other: self.tape.write(f"{op} {self.bool().name} {self.lifted(other).bool().name}")


def _refused(what: str, advice: str) -> Callable[..., NoReturn]:
    def method(self: Any, *arguments: Any) -> NoReturn:
        raise refusal(what, advice)

    return method


def _torch_function(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name, kwargs = function.__name__, kwargs or {}
    if name == "__getitem__":
        return _tape_among(args[1] if type(args[1]) is tuple else args[1:]).index(args[0], (), args[1])
    tape = _tape_among((*args, *kwargs.values()))
    if function is torch.where and len(args) == 3:
        args = (args[1], args[0], args[2])
    elif function is torch.where and len(args) + len(kwargs) != 3:
        raise refusal("`torch.where` of a condition alone")
    elif function is torch.where:
        kwargs = {**dict(zip(("condition", "input"), args, strict=False)), **kwargs}
        args = ()
    if not args:
        args, kwargs = (kwargs["input"],), {key: value for key, value in kwargs.items() if key != "input"}
    first = Proxy(tape, tape.name(args[0]))
    if not hasattr(Proxy, name):
        raise refusal(f"`{name}`")
    return getattr(first, name)(*args[1:], **kwargs)


def _tape_among(values: Any) -> Any:
    for value in values:
        if isinstance(value, (Proxy, _Rows)):
            return value.tape
        if isinstance(value, (tuple, list)) and (tape := _tape_among(value)) is not None:
            return tape
    return None


class _Rows:
    """A captured tensor that has some of its indices, as `t[b]` in `t[b][q]`."""

    __slots__ = ("chosen", "tape", "tensor")
    __torch_function__: Any = classmethod(_torch_function)

    def __init__(self, tape: _Tape, tensor: Tensor, chosen: tuple[str, ...]) -> None:
        self.tape, self.tensor, self.chosen = tape, tensor, chosen

    def __getitem__(self, index: Any) -> "Proxy | _Rows":
        return self.tape.index(self.tensor, self.chosen, index)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.tape.load(self.tensor, self.chosen), name)


class Proxy:
    """Stands for a 0-d tensor, and has a Tensor's elementwise methods."""

    __slots__ = ("name", "tape")
    __torch_function__: Any = classmethod(_torch_function)
    __array_ufunc__ = None
    shape, ndim = (), 0

    def __init__(self, tape: _Tape, name: str) -> None:
        self.tape, self.name = tape, name

    __bool__ = _refused(
        "Python control flow (`if`, `and`, `or`, `not`, `min`, `max`, a chained comparison) on its arguments",
        "use torch.where, &, |, ~, torch.minimum and torch.maximum",
    )
    __index__ = __int__ = __float__ = _refused(
        "its arguments as Python numbers (in `math`, `range`, `int` or a list's index)",
        "use torch's functions, and index a tensor",
    )
    __getitem__ = _refused("an index into a single value", "give a captured tensor one index for each axis")

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("sub"), _reflected("sub")
    __mul__ = mul = multiply = _binary("mul")
    __truediv__ = true_divide = _binary("div")
    __floordiv__ = floor_divide = _binary("floordiv")
    __mod__ = remainder = _binary("mod")
    __pow__ = pow = _binary("pow")
    __and__ = bitwise_and = _binary("and")
    __or__ = bitwise_or = _binary("or")
    __xor__ = bitwise_xor = _binary("xor")
    __lshift__ = bitwise_left_shift = _binary("lshift")
    __rshift__ = bitwise_right_shift = _binary("rshift")
    __rmul__, __rtruediv__, __rfloordiv__ = _reflected("mul"), _reflected("div"), _reflected("floordiv")
    __rmod__, __rpow__ = _reflected("mod"), _reflected("pow")
    __rand__, __ror__, __rxor__ = _reflected("and"), _reflected("or"), _reflected("xor")
    __rlshift__, __rrshift__ = _reflected("lshift"), _reflected("rshift")
    __lt__ = lt = less = _binary("lt")
    __le__ = le = less_equal = _binary("le")
    __gt__ = gt = greater = _binary("gt")
    __ge__ = ge = greater_equal = _binary("ge")
    __eq__ = eq = _binary("eq")  # type: ignore[assignment]
    __ne__ = ne = not_equal = _binary("ne")  # type: ignore[assignment]
    __neg__ = neg = negative = _unary("neg")
    __abs__ = abs = absolute = _unary("abs")
    __invert__ = bitwise_not = _unary("not")
    fmod, minimum, maximum = _binary("fmod"), _binary("minimum"), _binary("maximum")
    logical_and, logical_or, logical_xor = _logical("and"), _logical("or"), _logical("xor")
    exp, exp2, log, log2, log1p = _unary("exp"), _unary("exp2"), _unary("log"), _unary("log2"), _unary("log1p")
    tanh, sigmoid, sqrt, rsqrt = _unary("tanh"), _unary("sigmoid"), _unary("sqrt"), _unary("rsqrt")
    sin, cos, floor, ceil, detach = _unary("sin"), _unary("cos"), _unary("floor"), _unary("ceil"), _unary("detach")

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(";".join(self.tape.lines[: int(self.name[1:]) + 1]))

    @property
    def device(self) -> torch.device:
        return self.tape.device

    def lifted(self, x: Any) -> "Proxy":
        return Proxy(self.tape, self.tape.name(x))

    def __pos__(self) -> "Proxy":
        return self

    clone = contiguous = squeeze = __pos__

    def add(self, other: Any, *, alpha: Any = 1) -> "Proxy":
        return self + (other if alpha == 1 else other * alpha)

    def sub(self, other: Any, *, alpha: Any = 1) -> "Proxy":
        return self - (other if alpha == 1 else other * alpha)

    def div(self, other: Any, *, rounding_mode: str | None = None) -> "Proxy":
        op = {None: "div", "floor": "floordiv", "trunc": "truncdiv"}[rounding_mode]
        return self.tape.write(f"{op} {self.name} {self.tape.name(other)}")

    subtract, divide = sub, div

    def min(self, other: Any = None) -> "Proxy":
        return self if other is None else self.minimum(other)

    def max(self, other: Any = None) -> "Proxy":
        return self if other is None else self.maximum(other)

    def where(self, condition: Any, other: Any) -> "Proxy":
        return self.tape.write(f"where {self.tape.name(condition)} {self.name} {self.tape.name(other)}")

    def masked_fill(self, mask: Any, value: Any) -> "Proxy":
        return self.lifted(value).where(mask, self)

    def clamp_min(self, min: Any) -> "Proxy":
        return self.tape.write(f"at_least {self.name} {self.tape.name(min)}")

    def clamp_max(self, max: Any) -> "Proxy":
        return self.tape.write(f"at_most {self.name} {self.tape.name(max)}")

    def clamp(self, min: Any = None, max: Any = None) -> "Proxy":
        raised = self if min is None else self.clamp_min(min)
        return raised if max is None else raised.clamp_max(max)

    clip = clamp

    def relu(self, inplace: Any = False) -> "Proxy":
        return self.tape.write(f"relu {self.name}")

    def logical_not(self) -> "Proxy":
        return ~self.bool()

    def square(self) -> "Proxy":
        return self * self

    def reciprocal(self) -> "Proxy":
        return 1 / self

    def log10(self) -> "Proxy":
        return self.log() / math.log(10)

    def sign(self) -> "Proxy":
        return (self > 0).to(self.dtype) - (self < 0).to(self.dtype)

    def trunc(self) -> "Proxy":
        return self.ceil().where(self < 0, self.floor())

    def round(self) -> "Proxy":
        below = self.floor()
        return (below + 1).where((self - below > 0.5) | ((self - below == 0.5) & (below % 2 == 1)), below)

    def silu(self, inplace: Any = False) -> "Proxy":
        return self * self.sigmoid()

    def softplus(self, beta: Any = 1, threshold: Any = 20) -> "Proxy":
        return self.where(self * beta > threshold, (self * beta).clamp_max(threshold).exp().log1p() / beta)

    def to(self, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: Any = False) -> "Proxy":
        for target in targets:
            if isinstance(target, (torch.dtype, Tensor, Proxy)):
                dtype = target if isinstance(target, torch.dtype) else target.dtype
        return self if dtype is None else self.tape.write(f"cast {_dtype_name(dtype)} {self.name}")

    type = type_as = to

    def full_like(self, fill_value: Any, *, dtype: Any = None, device: Any = None) -> "Proxy":
        return self.tape.write(f"number {_dtype_name(dtype or self.dtype)} {self.tape.name(fill_value)}")

    def ones_like(self, **options: Any) -> "Proxy":
        return self.full_like(True, **options)

    def zeros_like(self, **options: Any) -> "Proxy":
        return self.full_like(False, **options)

    def new_full(self, size: Any, fill_value: Any, **options: Any) -> "Proxy":
        return self.full_like(fill_value, **options)

    def new_ones(self, size: Any, **options: Any) -> "Proxy":
        return self.full_like(True, **options)

    def new_zeros(self, size: Any, **options: Any) -> "Proxy":
        return self.full_like(False, **options)

    bool, int, long = _cast(torch.bool), _cast(torch.int32), _cast(torch.int64)
    half, bfloat16 = _cast(torch.float16), _cast(torch.bfloat16)
    float, double = _cast(torch.float32), _cast(torch.float64)


# The name under which a Tensor's `/` reaches `__torch_function__`.
Proxy.__div__, Proxy.__rdiv__ = Proxy.__truediv__, Proxy.__rtruediv__  # type: ignore[attr-defined]


# A `__getattr__` would do too, but it slows every access to an attribute.
for _name in dir(Tensor):
    if not _name.startswith("_") and not hasattr(Proxy, _name):
        setattr(Proxy, _name, property(_refused(f"`{_name}`", ELEMENTWISE_ONLY)))


def _dtype_name(dtype: Any) -> str:
    if dtype not in _DTYPE_NAMES:
        raise refusal(f"a cast to {dtype}", f"use one of {', '.join(DTYPES)}")
    return _DTYPE_NAMES[dtype]
