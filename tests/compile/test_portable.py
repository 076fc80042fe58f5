"""The portable and sm_80 kernels compile for each generation of GPU, within its shared memory."""

import subprocess
import sys

import pytest

from tests.compile.variants import PORTABLE, compile_elsewhere
from tilewise._kernels.shared.versions import ptxas_may_miscompile

_SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}
# sm_89 has the least shared memory, so it compiles all but the narrowest plain call. The GPU tests run them on sm_90.
_CALLS = {
    80: ["64", "128", "250", "decode"],
    89: [call for call in PORTABLE if call != "64"],
    90: ["256", "decode"],
    100: ["256", "decode", "fp8"],
}
_PORTABLE, _SM80 = {"forward", "key_sweep", "query_sweep"}, {"sm80_forward", "sm80_key_sweep", "sm80_query_sweep"}
_BOTH = _PORTABLE | _SM80 | {"finish_dq"}
_TRAINING = {80: _BOTH, 89: _BOTH, 90: _PORTABLE, 100: _PORTABLE}


@pytest.mark.parametrize("capability", _SHARED_MEMORY)
def test_kernels_fit(capability):
    kernels = [
        kernel for call in compile_elsewhere("portable", _CALLS[capability], capability).values() for kernel in call
    ]
    names = {kernel["name"].removesuffix("_kernel") for kernel in kernels}
    assert names >= _TRAINING[capability] | {"delta", "decode", "merge", "append"}
    assert max(kernel["shared"] for kernel in kernels) <= _SHARED_MEMORY[capability]


def test_descriptors_of_two_swizzles_from_one_address_are_noticed():
    wide, narrow = "add.s64 %rd2, %rd1, 4611686293305294850;", "add.s64 %rd3, %rd1, -9223371899415822272;"
    assert ptxas_may_miscompile(f"{wide}\n{narrow}\nwgmma")
    assert not ptxas_may_miscompile(f"{wide}\n{narrow.replace('%rd1', '%rd9')}\nwgmma")


def test_a_kernels_cache_key_follows_code_from_outside_the_package(tmp_path):
    """The function keeps its name, and only what it calls changes."""
    program = """
import os, sys
os.environ["TRITON_INTERPRET"] = "0"
sys.path[:0] = sys.argv[1:]
import importlib, outside
from tilewise._kernels.shared.kinds import survey_kernel
from tilewise._kernels.shared.masks import MaskTraits
from tilewise._kernels.shared.versions import source_for
for source in (outside.SOURCE.replace("LIMIT", limit) for limit in "121"):
    with open(os.path.join(sys.argv[1], "user.py"), "w") as file:
        file.write(source)
    user = importlib.reload(importlib.import_module("user"))
    constants = {(5,): MaskTraits(1, 1, False, mask_function=user.mask)}
    print(source_for(survey_kernel, {}, constants, {}).hash())
"""
    source = "import triton\n@triton.jit\ndef limit(): return LIMIT\n@triton.jit\ndef mask(k): return k < limit()\n"
    (tmp_path / "outside.py").write_text(f"SOURCE = {source!r}")
    first, changed, again = subprocess.check_output([sys.executable, "-B", "-c", program, tmp_path, *sys.path]).split()
    assert first == again != changed


def test_a_kernels_cache_key_does_not_depend_on_what_was_compiled_before():
    program = """
import os, sys
os.environ["TRITON_INTERPRET"] = "0"
sys.path[:0] = sys.argv[2:]
from tests.compile.variants import dense, cached
from tilewise._tools.inspect.offline import kernels_behind
if sys.argv[1] == "after":
    kernels_behind(lambda: cached(1, 128, backend="triton"), 80)
print(kernels_behind(lambda: dense(128, backend="triton"), 80)[0].hash)
"""
    alone, after = (subprocess.check_output([sys.executable, "-c", program, x, *sys.path]) for x in ("alone", "after"))
    assert alone == after
