"""Turns a plan into one straight function, which gets its buffers and hands addresses to each kernel's launcher.

A plan spends most of its time on the host in building arguments, of which only the addresses differ between calls. So
its second run is taped, and later calls run the tape, written out as Python. A plan that does anything else, such as a
torch operation or a comparison of addresses, stays as it is.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from tilewise._kernels.shared.tape import Launched, Obtained, Tape
from tilewise._schedules import entered

_Plan = TypeVar("_Plan", bound=Callable[..., Any])

_SOURCE = """\
def bind(plan, entered, ready_stream, {constants}):
    def replay({given}, *more):
        if more or entered.tables or {unlike}(stream := ready_stream()) is None:
            return plan({given}, *more)
        {body}
    return replay
"""


def replaying(plan: _Plan) -> _Plan:
    """For a plan that does the same on every run from now on. Only a call on tuples of tensors is replayed."""
    current: Callable[..., Any]

    def record(*arguments: Any) -> Any:
        nonlocal current
        # Under a SharedSchedule, what a plan launches depends on the calls before it.
        if entered.tables or not all(isinstance(argument, tuple) for argument in arguments):
            return plan(*arguments)
        tape = Tape()
        result = tape.record(plan, arguments)
        current = _written_out(plan, arguments, tape, result)
        return result

    current = record
    return cast(_Plan, lambda *arguments: current(*arguments))


def _written_out(plan: Callable[..., Any], arguments: tuple[Any, ...], tape: Tape, result: Any) -> Callable[..., Any]:
    launches = [step for step in tape.steps if isinstance(step, Launched)]
    if not tape.complete or not launches:
        return plan
    writer = _Writer(arguments)
    try:
        for step in tape.steps:
            writer.obtain(step) if isinstance(step, Obtained) else writer.launch(step)
        writer.lines.append(f"return {writer.result(result)}")
    except _UnknownTensor:
        return plan
    source = _SOURCE.format(
        constants=", ".join(f"constant{number}" for number in range(len(writer.constants))),
        given=", ".join(f"given{number}" for number in range(len(arguments))),
        unlike="".join(f"{name} is not {other} or " for name, other in writer.twins),
        body="\n        ".join(writer.lines),
    )
    return _binder(source)(plan, entered, launches[0].ready_stream, *writer.constants)


@functools.lru_cache(256)
def _binder(source: str) -> Any:
    """The source holds no size, so calls that differ only in their lengths share it."""
    scope: dict[str, Any] = {}
    exec(compile(source, "<tilewise replay>", "exec"), scope)
    return scope["bind"]


class _UnknownTensor(Exception):
    """The plan used a tensor that is neither one of its arguments nor on the tape."""


class _Writer:
    """`twins` are pairs of names for one tensor. A tape cannot tell which was read, so it serves only such calls."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.lines: list[str] = []
        self.constants: list[Any] = []
        self.twins: list[tuple[str, str]] = []
        self._names: dict[int, str] = {}
        self._addresses: dict[int, str] = {}
        for number, argument in enumerate(arguments):
            self._take(f"given{number}", argument)

    def obtain(self, step: Obtained) -> None:
        name = self._names[id(step.tensor)] = f"buffer{len(self.lines)}"
        # A stream's ticket counter is the same tensor each time, but not while a graph is captured.
        self._addresses.pop(id(step.tensor), None)
        self.lines.append(f"{name} = {self._constant(step.again)}()")

    def launch(self, step: Launched) -> None:
        launch, fixed, encode = step.launcher
        arguments = [self._constant(step.programs), "1", "1", "stream", *map(self._constant, fixed)]
        for place, argument in enumerate(step.arguments):
            if hasattr(argument, "geometry"):
                encoder, geometry = self._constant(encode), self._constant(argument.geometry)
                arguments.append(f"*{encoder}({place}, {geometry}, {self._name(argument.base)})")
            else:
                arguments.append(self._argument(argument))
        self.lines.append(f"{self._constant(launch)}({', '.join(arguments)})")

    def result(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._name(value)
        if not _holds_tensor(value):
            return self._constant(value)
        members = f"({', '.join(map(self.result, value))},)"
        return members if type(value) is tuple else f"tuple.__new__({self._constant(type(value))}, {members})"

    def _take(self, name: str, value: Any) -> None:
        if isinstance(value, tuple):
            for place, member in enumerate(value):
                self._take(f"{name}[{place}]", member)
        elif isinstance(value, Tensor) and self._names.setdefault(id(value), name) != name:
            self.twins.append((name, self._names[id(value)]))

    def _argument(self, value: Any) -> str:
        if isinstance(value, Tensor):
            return self._address(value)
        return f"({', '.join(map(self._argument, value))},)" if _holds_tensor(value) else self._constant(value)

    def _address(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names and tensor.numel() == 0:
            return "0"
        if id(tensor) not in self._addresses:
            name = self._addresses[id(tensor)] = f"address{len(self.lines)}"
            self.lines.append(f"{name} = {self._name(tensor)}.data_ptr()")
        return self._addresses[id(tensor)]

    def _name(self, tensor: Tensor) -> str:
        if id(tensor) not in self._names:
            raise _UnknownTensor
        return self._names[id(tensor)]

    def _constant(self, value: Any) -> str:
        if value is None:
            return "None"
        self.constants.append(value)
        return f"constant{len(self.constants) - 1}"


def _holds_tensor(value: Any) -> bool:
    if not isinstance(value, tuple):
        # A replay would keep a list or a nested descriptor as a constant, with the tensor that is in it.
        if isinstance(value, list) or hasattr(value, "geometry"):
            raise _UnknownTensor
        return isinstance(value, Tensor)
    return any(map(_holds_tensor, value))
