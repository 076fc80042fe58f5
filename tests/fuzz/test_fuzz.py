"""A seeded differential fuzzer: random calls against float64, between guard bands, with NaN in free memory.

TILEWISE_FUZZ_CASES is the number of cases, shared among the tests that this machine can run, and TILEWISE_FUZZ_SEED
is the first seed of each. For a long run on a GPU:

    TILEWISE_FUZZ_CASES=5000 pytest -n 16 tests/fuzz
"""

import os
import random
import traceback

import pytest
import torch

from tests.fuzz.cases import CASES
from tests.fuzz.draws import Draws
from tests.fuzz.families import COMPILED, any_family
from tests.support.backends import AUTOMATIC, CPU_BACKENDS, CUDA, HAS_GPU, Backend, never_short
from tests.support.memory import trim_allocator

_MOST_FAILURES_SHOWN = 5


def _gpu_runs(family):
    fp8 = family.call == "fp8" or "fp8" in family
    hopper = torch.cuda.get_device_capability() == (9, 0)
    return (hopper or family.backend != "hopper") and (not fp8 or AUTOMATIC.takes("fp8"))


def _cpu_runs(backend, call):
    if call.startswith("fp8_fast"):
        return backend.name == "hopper" and not backend.dense_only
    return not backend.simulated or call == "dense" or (call in ("packed", "cached") and not backend.dense_only)


def _targets():
    """A GPU keeps to the listed families. On the CPU nothing is compiled, so each case draws its own."""
    if HAS_GPU:
        families = [family for family in COMPILED if _gpu_runs(family)]
        narrow = [f for f in families if f.backend == "hopper" and f.call in ("dense", "fp8") and max(f.dims) <= 64]
        return {str(f): (Backend(f.backend, CUDA), f.call, f) for f in families} | {
            f"{f}-persistent": (Backend("hopper", CUDA, never_short), f.call, f) for f in narrow
        }
    return {
        f"{call}-{name}": (backend, call, None)
        for name, backend in CPU_BACKENDS.items()
        for call in CASES
        if _cpu_runs(backend, call)
    }


TARGETS = _targets()
CASES_EACH = -(-int(os.environ.get("TILEWISE_FUZZ_CASES", 200)) // len(TARGETS))
FIRST_SEED = int(os.environ.get("TILEWISE_FUZZ_SEED", 0))


@pytest.mark.parametrize("target", TARGETS)
def test_against_float64(target, request):
    (backend, call, listed), failures = TARGETS[target], []
    for seed in range(FIRST_SEED, FIRST_SEED + CASES_EACH):
        choices = random.Random(f"{target} {seed}")
        torch.manual_seed(choices.getrandbits(32))
        family = listed or any_family(choices, call, backend)
        try:
            with backend.context():
                CASES[call](Draws(choices, family, backend), family, backend)
        # A skip would hide every later case, so it fails too.
        except (Exception, pytest.skip.Exception) as error:
            command = f"TILEWISE_FUZZ_SEED={seed} TILEWISE_FUZZ_CASES=1 pytest '{request.node.nodeid}'"
            failures.append(f"{command}  # {family}: {type(error).__name__}: {' '.join(str(error).split())}")
            # Anything but a wrong number, such as a kernel that does not compile, would only happen again.
            if not isinstance(error, AssertionError):
                traceback.print_exc()
                break
        trim_allocator()
    if failures:
        summary = f"{len(failures)} of {seed - FIRST_SEED + 1} cases failed"
        pytest.fail("\n".join([summary, *failures[:_MOST_FAILURES_SHOWN]]), pytrace=False)
