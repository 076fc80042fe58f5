"""Compiles a kernel once and launches it directly.

Triton's ordinary launch takes about 79 µs on the host, and compiles anew when an integer happens to be 1 or a multiple
of 16, which would make lengths part of the compile key. Here an argument's Python type alone decides its kernel type.
"""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget

from tilewise._kernels import BuildError
from tilewise._kernels.shared.gpu import INTERPRETED, Gpu, required_gpu
from tilewise._kernels.shared.tape import Launched, Launcher, recording
from tilewise._kernels.shared.versions import (
    building_launcher,
    end_of_front_end,
    launcher_of,
    outside_code,
    ptxas_may_miscompile,
    source_for,
    without_wgmma,
)
from tilewise._kernels.shared.views import AlignedStride, Stride, View

TYPE_NAMES = {
    torch.bool: "u1",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
}

compiled_kernels: dict[Hashable, Any] = {}
_compiling = threading.Lock()
_thread = threading.local()


class _Rehearsal(threading.local):
    """While `builds` is set, this thread adds to it what it would compile, and loads nothing."""

    builds: dict[Hashable, tuple[Any, dict[str, Any], Gpu]] | None = None


_rehearsal = _Rehearsal()


@dataclasses.dataclass(frozen=True)
class Order:
    """Whether a kernel `overlaps` the launches before and after it, which takes sm_90."""

    overlaps: bool


class Launch:
    """One kernel of a plan. Every call must pass arguments of the same kinds as the first.

    The options are Triton's, and `alone`, with which a program asks for over half of its processor's shared memory.
    """

    def __init__(self, kernel: Any, device: torch.device, **options: Any) -> None:
        self.kernel, self.device, self.gpu = kernel, device.index, required_gpu(device)
        # A fused multiply-subtract rounds a score and its row's maximum differently, which is fatal for huge scores.
        # Kernels ask for fma by name where it is safe.
        self.options = {"enable_fp_fusion": False, **options}
        self._least_shared = self.gpu.shared_memory // 2 + 1 if self.options.pop("alone", False) else 0
        self._launcher: Launcher | None = None
        self._descriptors: list[int] = []

    def __call__(self, programs: int, *arguments: Any) -> None:
        if (tape := recording.tape) is None:
            self._run(programs, arguments)
            return
        tape.unseen(self._run, programs, arguments)
        if self._launcher is None:
            tape.complete = False
        else:
            tape.steps.append(
                Launched(self._launcher, functools.partial(_ready_stream, self.device), programs, arguments)
            )

    def compile_for(self, *arguments: Any) -> None:
        """Compiles the variant that these other arguments call for, and launches nothing."""
        if not INTERPRETED:
            compile_kernel(self.kernel, arguments, self.options, self.gpu, self.device)

    def _run(self, programs: int, arguments: tuple[Any, ...]) -> None:
        if self._launcher is None:
            self._first_call(programs, arguments)
        elif (stream := _ready_stream(self.device)) is None:
            with torch.cuda.device(self.device):
                # A new thread has no CUDA context until it sets a device, and TMA descriptors are made inside one.
                torch.cuda.set_device(self.device)
                _thread.has_context = True
                self._run(programs, arguments)
        else:
            (launch, fixed, encode), expanded = self._launcher, list(arguments)
            for place in self._descriptors:
                expanded[place : place + 1] = encode(place, arguments[place].geometry, arguments[place].base)
            launch(programs, 1, 1, stream, *fixed, *expanded)

    def _first_call(self, programs: int, arguments: tuple[Any, ...]) -> None:
        if INTERPRETED:
            self.kernel[(programs,)](*arguments)
            return
        compiled = compile_kernel(self.kernel, arguments, self.options, self.gpu, self.device)
        if self.gpu.present and _rehearsal.builds is None:
            # Last first, since each grows into several arguments.
            self._descriptors = [place for place, x in enumerate(arguments) if hasattr(x, "geometry")][::-1]
            with torch.cuda.device(self.device), _compiling:
                torch.cuda.set_device(self.device)
                self._launcher = launcher_of(compiled, self._least_shared)
            self._run(programs, arguments)


def _ready_stream(device: int) -> int | None:
    """The current stream, if this thread can launch on the device as things stand."""
    if torch._C._cuda_getDevice() == device and hasattr(_thread, "has_context"):
        return torch._C._cuda_getCurrentRawStream(device)
    return None


def compile_kernel(kernel: Any, arguments: tuple[Any, ...], options: dict[str, Any], gpu: Gpu, device: int) -> Any:
    constants: dict[tuple[int, ...], Any] = {}
    multiples: dict[tuple[int, ...], int] = {}
    kinds = [_kind(argument, (index,), constants, multiples) for index, argument in enumerate(arguments)]
    key = (kernel.fn, device, gpu.capability, repr((kinds, constants, multiples, options, outside_code(constants))))
    with _compiling:
        if key not in compiled_kernels:
            hints = {path: [["tt.divisibility", multiple]] for path, multiple in multiples.items()}
            source = source_for(kernel, dict(zip(kernel.arg_names, kinds, strict=True)), constants, hints)
            if _rehearsal.builds is not None:
                _rehearsal.builds[key] = source, options, gpu
                return None
            with building_launcher(source) if gpu.present else contextlib.nullcontext():
                compiled_kernels[key] = _compile_to_fit(source, options, gpu)
    return compiled_kernels[key]


def compile_together(rehearse: Callable[[], object]) -> None:
    """Fills Triton's cache with the kernels of the new plans that `rehearse` runs, each from a thread of its own.

    Those plans launch nothing, so their results are garbage, and the caller must forget them.
    """
    builds = _rehearsal.builds = {}
    try:
        rehearse()
    finally:
        _rehearsal.builds = None
    # Whatever fails here fails again at the first launch, where the caller sees it. So does a thread that cannot start.
    with _compiling, triton.knobs.compilation.scope(), contextlib.suppress(RuntimeError), ThreadPoolExecutor() as pool:
        triton.knobs.compilation.store_binary_only = False
        for source, options, gpu in builds.values():
            # Triton's front end holds the GIL, and edits the warning filters, so only what follows it may overlap.
            traced = end_of_front_end(source)
            pool.submit(_fill_cache, source, options, gpu, traced)
            traced.wait()


def _fill_cache(source: Any, options: dict[str, Any], gpu: Gpu, traced: threading.Event) -> None:
    try:
        with building_launcher(source) if gpu.present else contextlib.nullcontext():
            triton.compile(source, target=GPUTarget("cuda", gpu.capability, 32), options={"num_stages": 1, **options})
    finally:
        traced.set()


def _compile(source: Any, options: dict[str, Any], gpu: Gpu) -> Any:
    build = functools.partial(triton.compile, source, target=GPUTarget("cuda", gpu.capability, 32), options=options)
    try:
        with triton.knobs.compilation.scope():
            triton.knobs.compilation.store_binary_only = False
            compiled = build()
            if ptxas_may_miscompile(compiled.asm["ptx"]):
                with without_wgmma():
                    compiled = build()
    except Exception as error:
        raise BuildError(f"{source.name} does not compile on Triton {triton.__version__}") from error
    if ptxas_may_miscompile(compiled.asm["ptx"]):
        raise BuildError(f"{source.name} has wgmma descriptors that ptxas may miscompile")
    return compiled


def _compile_to_fit(source: Any, options: dict[str, Any], gpu: Gpu) -> Any:
    """How much shared memory a pipeline takes depends on the Triton release, so its depth gives way if need be."""
    for stages in range(options.get("num_stages", 1), 0, -1):
        compiled = _compile(source, {**options, "num_stages": stages}, gpu)
        if compiled.metadata.shared <= gpu.shared_memory:
            return compiled
    raise BuildError(
        f"{source.name} needs {compiled.metadata.shared} bytes of shared memory, and {gpu.name} has {gpu.shared_memory}"
    )


def _kind(value: Any, path: tuple[int, ...], constants: dict[Any, Any], multiples: dict[Any, int]) -> Any:
    """The kernel type of an argument. Notes on the way what is constant, and what is a multiple of what."""
    if isinstance(value, tuple):
        if isinstance(value, View) and isinstance(value.row_stride, AlignedStride):
            multiples[(*path, 0)] = 16
            multiples.update({(*path, axis): 16 // value.base.element_size() for axis in (1, 2, 3)})
        kinds = [_kind(member, (*path, index), constants, multiples) for index, member in enumerate(value)]
        return type(value)(*kinds) if hasattr(value, "_fields") else tuple(kinds)
    if isinstance(value, Tensor):
        return f"*{TYPE_NAMES[value.dtype]}"
    if isinstance(value, int):
        return "i64" if isinstance(value, Stride) else "i32"
    if isinstance(value, float):
        return "fp32"
    if hasattr(value, "kernel_type"):
        return value.kernel_type
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Triton's front end takes a bare int in some places only.
        value = dataclasses.replace(value, **{name: tl.constexpr(field) for name, field in vars(value).items()})
    constants[path] = value
    return "constexpr"
