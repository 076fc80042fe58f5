"""Notes what one run of a plan does, and whether that was nothing but getting buffers and launching kernels."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What a plan may ask of a tensor, and get the same answer on each call.
_FIXED_BY_SIGNATURE = (Tensor.stride, Tensor.shape.__get__)  # type: ignore[attr-defined]


class Launcher(NamedTuple):
    """A loaded kernel. `launch` takes a grid of three, a stream, the members of `fixed`, and the kernel's arguments.

    In a descriptor's place go the members of what `encode` makes of that place, its geometry and its tensor.
    """

    launch: Callable[..., None]
    fixed: tuple[Any, ...]
    encode: Callable[[int, Any, Tensor], Sequence[Any]]


class Obtained(NamedTuple):
    """`again` gives a tensor to take this one's place, as long as the plan's device is the current one."""

    tensor: Tensor
    again: Callable[[], Tensor]


class Launched(NamedTuple):
    """`ready_stream` gives the stream to launch on, or None if the thread must first be set to the device."""

    launcher: Launcher
    ready_stream: Callable[[], int | None]
    programs: int
    arguments: tuple[Any, ...]


class Tape(TorchFunctionMode):
    """While it is entered, any torch call that it is not told of, even `data_ptr`, leaves it incomplete."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Obtained | Launched] = []
        self.complete = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.complete &= func in _FIXED_BY_SIGNATURE
        return func(*args, **(kwargs or {}))

    def record(self, plan: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        with self:
            # A caller may have turned all modes off, and then this one sees nothing.
            self.complete = torch._C._is_torch_function_mode_enabled()
            recording.tape = self
            try:
                return plan(*arguments)
            finally:
                recording.tape = None

    def unseen(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a step that its caller notes as a whole."""
        recording.tape = None
        try:
            with torch._C.DisableTorchFunction():
                return function(*arguments)
        finally:
            recording.tape = self

    def obtain(self, now: Callable[[], Tensor], again: Callable[[], Tensor]) -> Tensor:
        tensor = self.unseen(now)
        self.steps.append(Obtained(tensor, again))
        return tensor


class _Recording(threading.local):
    tape: Tape | None = None


recording = _Recording()
