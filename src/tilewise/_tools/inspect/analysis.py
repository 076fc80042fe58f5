"""What a compiled kernel takes of an SM, and what its hot loops are made of."""

import contextlib
import io
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import triton
from triton.compiler import make_backend

from tilewise._tools.inspect import sass


class Analysis(NamedTuple):
    name: str
    # At the launch. A warp-specialised kernel then moves registers from its loader to its workers.
    warps: int
    registers: int
    shared_bytes: int
    # Over the whole kernel, for one thread. Only those in a hot loop cost much: see `Loop.spills`.
    spill_store_bytes: int
    spill_load_bytes: int
    # Why ptxas makes each wgmma wait for the one before, if it does.
    wgmma_serialised: str | None
    hot_loops: list[sass.Loop]


def analyse(kernel: Any) -> Analysis:
    """Of a `triton.compiler.CompiledKernel`. This assembles it again, since Triton throws ptxas's report away."""
    log = _ptxas_log(kernel)
    serialised = re.search(r"wgmma\S* instructions are serialized.*", log)
    return Analysis(
        name=kernel.name,
        warps=kernel.metadata.num_warps,
        registers=_reported(r"Used (\d+) registers", log),
        shared_bytes=kernel.metadata.shared,
        spill_store_bytes=_reported(r"(\d+) bytes spill stores", log),
        spill_load_bytes=_reported(r"(\d+) bytes spill loads", log),
        wgmma_serialised=serialised[0] if serialised else None,
        hot_loops=sass.hot_loops(sass.parse(listing(kernel, "sass"))),
    )


def listing(kernel: Any, stage: str) -> str:
    """The kernel's text at one stage: ttir, ttgir, llir, ptx or sass."""
    if stage != "sass":
        # Gluon is written at the level of ttgir, so its first IR is its source.
        return kernel.asm["source" if stage == "ttir" and stage not in kernel.asm else stage]
    with tempfile.TemporaryDirectory() as folder:
        cubin = Path(folder, "kernel.cubin")
        cubin.write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", str(cubin)]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    without_encodings = re.sub(r"[ \t]*/\* 0x[0-9a-f]{16} \*/", "", text)
    return "".join(line for line in without_encodings.splitlines(keepends=True) if line.strip())


def _ptxas_log(kernel: Any) -> str:
    """Through Triton's own last stage, because each release picks its ptxas and its flags differently."""
    target = kernel.metadata.target
    with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = True
        make_backend(target).make_cubin(kernel.asm["ptx"], {}, kernel.metadata, target.arch)
    return log.getvalue()


def _reported(pattern: str, log: str) -> int:
    found = re.findall(pattern, log)
    if not found:
        raise ValueError(f"ptxas reported nothing like {pattern!r}: {log}")
    return max(map(int, found))
