"""A program as Triton functions, for a kernel to call."""

import functools
import hashlib
import linecache
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewise._mods.formulas import HELPERS, INTERPRETED_HELPERS
from tilewise._mods.source import LOW_BITS, Layout, Writer

_UNNAMED = "user_function"


class Scatter(NamedTuple):
    """`function(d_new_score, score, b, h, q, k, reads)` gives an offset and a value for each entry of `owners`.

    Offsets are into a contiguous buffer of the owner's shape. They keep the load's shape; values are whole tiles.
    """

    function: Any
    owners: tuple[int, ...]


class KernelFunctions(NamedTuple):
    """`function(score, b, h, q, k, reads)` gives a new score and its slope, and `function(b, h, q, k, reads)` a mask.

    Equal sources give the same `function`, whose name and repr hold their hash. `arguments(captured)` gives `reads`.
    """

    name: str
    function: Any
    arguments: Callable[[Sequence[Tensor]], tuple[Any, ...]]
    scatter: Callable[[Sequence[int]], Scatter]


def kernel_functions(program: str, captured: Sequence[Tensor], sizes: Sequence[int]) -> KernelFunctions:
    """Good for tensors of these shapes and strides, and for a batch row, head, query and key below `sizes`."""
    layouts = tuple(
        Layout(
            tuple(x.shape),
            unit_stride=x.ndim == 0 or x.stride(-1) == 1 or x.shape[-1] == 1,
            huge=max((0, *x.shape, *x.stride())) >= 2**31,
        )
        for x in captured
    )
    return _kernel_functions(program, layouts, tuple(sizes))


@functools.lru_cache(maxsize=256)
def _kernel_functions(program: str, layouts: tuple[Layout, ...], sizes: tuple[int, ...]) -> KernelFunctions:
    def scatter(wanted: Sequence[int]) -> Scatter:
        source, owners = Writer(program, layouts, sizes).scatter(_UNNAMED, wanted)
        return Scatter(_jit(source), owners)

    def arguments(captured: Sequence[Tensor]) -> tuple[Any, ...]:
        reads: tuple[Any, ...] = ()
        for x, layout in zip(captured, layouts, strict=True):
            numbers = (*x.shape, *x.stride())
            if layout.huge:
                numbers = tuple(half for number in numbers for half in divmod(number, 1 << LOW_BITS))
            reads += (x, *numbers)
        return reads or (0,)

    function = _jit(Writer(program, layouts, sizes).function(_UNNAMED))
    return KernelFunctions(function.fn.__name__, function, arguments, scatter)


@functools.cache
def _jit(definition: str) -> Any:
    known = HELPERS | INTERPRETED_HELPERS if triton.knobs.runtime.interpret else HELPERS
    helpers = [f"def {name}{rest}" for name, rest in known.items() if re.search(rf"\b{name}\(", definition)]
    source = "".join(f"@triton.jit\n{text}\n\n\n" for text in (*helpers, definition))
    name = f"{_UNNAMED}_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    source = source.replace(_UNNAMED, name)
    # Triton reads a function's source through `inspect`. An entry without a time stays in linecache.
    module = types.ModuleType(f"tilewise_{name}")
    filename = f"<{module.__name__}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    vars(module).update(triton=triton, tl=tl)
    sys.modules[module.__name__] = module
    exec(compile(source, filename, "exec"), vars(module))
    return getattr(module, name)
