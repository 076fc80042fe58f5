"""Every kernel rung compiles for sm_90 on the installed Triton, and holds the instructions that its lesson is about."""

import json
import os
import subprocess
import sys

import pytest

from tilewise.ladder._catalog import CATALOG

# The top rung is the `hopper` backend, which has compile tests of its own.
RUNGS = [name for name, entry in CATALOG.items() if entry.needs != "pytorch" and name != "warp_specialised"]
# Another process, because this one may have imported Triton as an interpreter.
PROGRAM = """
import json, sys
from tilewise._tools.inspect import analysis, calls, offline, sass
from tilewise._tools.profile.workload import DenseWorkload

found = {}
for name in sys.argv[1:]:
    call = calls.call_for(name, DenseWorkload(1, 2, 256, 256, 16), 90, backward=False, options={})
    kernel = max(offline.kernels_behind(call, 90), key=lambda kernel: kernel.metadata.shared)
    loops = sass.hot_loops(sass.parse(analysis.listing(kernel, "sass")))
    found[name] = {"shared": kernel.metadata.shared, "hash": kernel.hash, "loops": [loop.mix for loop in loops]}
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def compiled():
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", PROGRAM, *RUNGS], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def size(kernel):
    return sum(kernel["loops"][0].values())


def test_every_rung_has_a_softmax_loop_with_no_spills(compiled):
    assert list(compiled) == RUNGS
    for name, kernel in compiled.items():
        assert kernel["loops"], name
        assert all("MUFU" in loop and not {"LDL", "STL"} & set(loop) for loop in kernel["loops"]), name


def test_only_the_later_rungs_use_tensor_cores(compiled):
    used = {name: {op for op in kernel["loops"][0] if op.endswith("MMA")} for name, kernel in compiled.items()}
    first = RUNGS.index("tensor_cores")
    assert not any(used[name] for name in RUNGS[:first])
    assert all(used[name] for name in RUNGS[first:])
    assert (used["tma_depth_3"], used["fp8"]) == ({"HGMMA"}, {"QGMMA"})


def test_the_rungs_that_save_instructions_do(compiled):
    assert size(compiled["normalise_once"]) < size(compiled["queries_outer"])
    assert size(compiled["causal_skip"]) < size(compiled["exp2"]) < size(compiled["tensor_cores"])
    assert compiled["bank_conflicts"]["hash"] != compiled["conflict_free"]["hash"]


def test_each_step_of_depth_costs_shared_memory(compiled):
    kernels = [compiled[f"tma_depth_{depth}"] for depth in (1, 2, 3, 4)]
    shared = [kernel["shared"] for kernel in kernels]
    assert shared == sorted(set(shared))
    assert all("UTMALDG" in kernel["loops"][0] for kernel in kernels)
