"""Makes calls compile their kernels for a GPU that need not be there, and run none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from tilewise import _dispatch
from tilewise._kernels.shared import gpu, launch


class _AbsentGpu:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> int:
        # Triton keeps compiled kernels by device, so each target has a number that no real device has.
        return -self.capability

    def get_current_stream(self, device: int | None = None) -> int:
        return 0


def kernels_behind(call: Callable[[], object], capability: int = 90) -> list[Any]:
    """The compiled Triton and Gluon kernels that `call` would launch, in order. Its tensors may be on the CPU.

    No kernel runs, so what the call returns is garbage. No other thread may use Triton meanwhile.
    """
    if gpu.INTERPRETED:
        raise RuntimeError("Triton's interpreter compiles nothing; unset TRITON_INTERPRET")
    kernels: dict[str, Any] = {}

    def recording(compile_one: Callable[..., Any], **forced: Any) -> Callable[..., Any]:
        def record(*arguments: Any, **options: Any) -> Any:
            kernel = compile_one(*arguments, **(options | forced))
            kernels[kernel.hash] = kernel
            return kernel

        return record

    with (
        _own_plans(),
        gpu.pretend(capability),
        mock.patch.object(triton.runtime.driver, "_active", _AbsentGpu(capability)),
        mock.patch.object(JITFunction, "run", recording(JITFunction.run, warmup=True)),
        mock.patch.object(launch, "compile_kernel", recording(launch.compile_kernel)),
    ):
        call()
    return list(kernels.values())


@contextlib.contextmanager
def _own_plans() -> Iterator[None]:
    """An earlier plan would run, and a pretended one that outlived the pretence would compute nothing."""
    _dispatch.forget_plans()
    try:
        yield
    finally:
        _dispatch.forget_plans()
