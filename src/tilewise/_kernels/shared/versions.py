"""All that differs between Triton releases, and every use of Triton's private names."""

import contextlib
import functools
import hashlib
import inspect
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton._C.libtriton import ir
from triton.backends.nvidia import driver as nvidia_driver
from triton.compiler import ASTSource
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewise._kernels.shared.tape import Launcher

_DESCRIPTOR = re.compile(r"(?:add\.s64|or\.b64)\s+%rd\d+, (%rd\d+), (-?\d{18,})")
_MAX_ENCODED = 1024
_DEFAULT_SHARED = 48 << 10
_NO_WGMMA = "DISABLE_MMA_V3"
_HAS_LAUNCHER_FOR_EACH_KERNEL = triton.__version__.startswith("3.6.")


class _LauncherFacts(NamedTuple):
    """What Triton 3.6 reads of a kernel's metadata to make a launcher. Its C depends only on the descriptors' count."""

    tensordesc_meta: list[dict[str, Any]]
    global_scratch_size: int = 0
    global_scratch_align: int = 1
    profile_scratch_size: int = 0
    profile_scratch_align: int = 1
    launch_cooperative_grid: bool = False
    launch_pdl: bool = False


def source_for(kernel: Any, signature: dict[str, Any], constants: dict[Any, Any], hints: dict[Any, Any]) -> Any:
    source = (GluonASTSource if kernel.is_gluon() else ASTSource)(kernel, signature, constants, hints)
    # Triton's own key for the disk cache depends on which kernels the process compiled before, so it often misses.
    key = (_digest_of_kernels(), kernel.fn.__module__, kernel.fn.__name__, signature, constants, hints)
    source.hash = lambda: hashlib.sha256(repr((key, outside_code(constants))).encode()).hexdigest()
    return source


def end_of_front_end(source: Any) -> threading.Event:
    """It is set once a compilation has turned this source's Python into IR."""
    ended, make_ir = threading.Event(), source.make_ir

    def make_ir_and_tell(*arguments: Any) -> Any:
        module = make_ir(*arguments)
        ended.set()
        return module

    source.make_ir = make_ir_and_tell
    return ended


def outside_code(constants: dict[Any, Any]) -> list[str]:
    """Digests of the jit functions among a kernel's constants, with all that they call. They may come from anywhere."""
    fields = [x for value in constants.values() for x in (vars(value).values() if is_dataclass(value) else [value])]
    unwrapped = [field.value if isinstance(field, gl.constexpr) else field for field in fields]
    return [function.cache_key for function in unwrapped if isinstance(function, triton.JITFunction)]


@functools.cache
def _digest_of_kernels() -> str:
    kernels = Path(__file__).parents[1]
    files = [kernels.parent / "_problem.py", *sorted(kernels.rglob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def launcher_of(compiled: Any, least_shared: int = 0) -> Launcher:
    """Loads a kernel. One that is allowed more than the default shared memory then asks for `least_shared` bytes."""
    run, function, metadata = compiled.run, compiled.function, compiled.packed_metadata
    if _DEFAULT_SHARED < compiled.metadata.shared < least_shared:
        metadata = (*metadata[:2], least_shared, *metadata[3:])
    if not _HAS_LAUNCHER_FOR_EACH_KERNEL or run.global_scratch_size or run.profile_scratch_size:
        return Launcher(run, (function, metadata, None, None, None), lambda place, geometry, x: (geometry.of(x),))
    # Triton 3.6 encodes every TMA descriptor anew in Python, which takes a quarter of a call's time on the host.
    descriptors = getattr(compiled.metadata, "tensordesc_meta", None) or []
    launch = inspect.getclosurevars(run.launch).nonlocals["launcher"] if descriptors else run.launch
    fixed = (function, run.launch_cooperative_grid, run.launch_pdl, None, None, metadata, None, None, None)
    metas = dict(zip(_descriptor_places(compiled.src), descriptors, strict=True))
    encoded: dict[Any, list[Any]] = {}

    def encode(place: int, geometry: Any, tensor: Any) -> list[Any]:
        key = (geometry, tensor.data_ptr())
        if (found := encoded.get(key)) is None:
            if len(encoded) >= _MAX_ENCODED:
                encoded.clear()
            found = encoded[key] = nvidia_driver.make_tensordesc_arg(geometry.of(tensor), metas[place])
        return found

    return Launcher(launch, fixed, encode)


@contextlib.contextmanager
def building_launcher(source: Any) -> Iterator[None]:
    """Meanwhile fills Triton's cache with the modules that loading this kernel takes, each a run of the C compiler."""

    def build() -> None:
        # Whatever fails here fails again in `launcher_of`, where the caller sees it.
        with contextlib.suppress(Exception):
            launcher_class = triton.runtime.driver.active.launcher_cls
            if _HAS_LAUNCHER_FOR_EACH_KERNEL:
                launcher_class(source, _LauncherFacts([{}] * len(_descriptor_places(source))))

    builder = threading.Thread(target=build)
    # Once the main thread has ended, Python 3.12 starts no more threads.
    with contextlib.suppress(RuntimeError):
        builder.start()
    try:
        yield
    finally:
        if builder.is_alive():
            builder.join()


def _descriptor_places(source: Any) -> list[int]:
    kinds = source.signature.values()
    return [place for place, kind in enumerate(kinds) if isinstance(kind, str) and kind.startswith("tensordesc")]


def ptxas_may_miscompile(ptx: str) -> bool:
    """Whether two wgmma descriptors of different swizzles are made from one address.

    ptxas 12.8 then builds the second from a register that it never wrote. It happens where Triton puts tiles of two
    widths in the same shared memory, one after the other.
    """
    swizzles = {(base, int(bits) >> 32) for base, bits in _DESCRIPTOR.findall(ptx)}
    return "wgmma" in ptx and len(swizzles) > len({base for base, _ in swizzles})


@contextlib.contextmanager
def without_wgmma() -> Iterator[None]:
    """Triton kernels compiled inside use the older tensor-core instructions."""
    before = os.environ.get(_NO_WGMMA)
    os.environ[_NO_WGMMA] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_NO_WGMMA]
        else:
            os.environ[_NO_WGMMA] = before


def given(x: Any) -> Any:
    """`x is not None`, for kernels. Triton 3.6 cannot ask that of a tuple that has a None among its members."""
    return gl.constexpr((x.value if isinstance(x, gl.constexpr) else x) is not None)


given.__triton_builtin__ = True  # type: ignore[attr-defined]


@builtin
def _tma_add_before_3_8(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    _semantic.builder.create_async_tma_reduce(add, descriptor.handle, coordinates, source.handle)


@builtin
def reinterpret(buffer: Any, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Any:
    """The same shared memory under another type. The method lost its underscore in 3.9."""
    method = getattr(buffer, "reinterpret", None) or buffer._reinterpret
    return method(dtype, shape, layout, _semantic=_semantic)


# 3.9 keeps the old names of copies, but they raise, so the new ones are tried first.
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
tma_add = getattr(tma, "async_atomic_add", _tma_add_before_3_8)
sync_partition = getattr(gl, "barrier", None) or gl.thread_barrier
