"""The Hopper kernels compile on the installed Triton, into code that is fast and safe."""

import pytest
import triton

from tests.compile import hazards
from tests.compile.variants import HOPPER, compile_elsewhere

# The figures are measured on Triton 3.6, so it compiles every call. On other releases, one call for each way through
# the kernels saves time.
_ON_TRITON_3_6 = triton.__version__.startswith("3.6.")
_ONE_FOR_EACH_WAY = ["64", "128", "256", "fp8", "fast pages", "paged", "flex", "fp8 cache", "latent"]
_CALLS = list(HOPPER) if _ON_TRITON_3_6 else _ONE_FOR_EACH_WAY
# The key sweep's four accumulators leave 48 registers. Depending on the Triton release, it reloads a few addresses in
# each step, and with dropout or every other option on, some of its scores.
_BY_KEY_SWEEP = {"64": 4, "128": 0 if _ON_TRITON_3_6 else 6, "bias": 4, "flex": 24, "dropout": 28, "options": 64}
# Whatever a score reads from memory takes registers too. Triton 3.9 reloads an address even without any option.
_BY_FORWARD = {
    "128": 0 if _ON_TRITON_3_6 else 4,
    "padding": 4,
    "options": 16,
    "bias": 36,
    "flex": 52,
}
_SPILLS_ALLOWED = {(call, "key_sweep_kernel"): count for call, count in _BY_KEY_SWEEP.items()}
_SPILLS_ALLOWED |= {(call, "forward_kernel"): count for call, count in _BY_FORWARD.items()}
# With both products in FP8, a few values that a step reads once are reloaded.
_SPILLS_ALLOWED |= {("fast 128", "fp8_kernel"): 4, ("fast pages", "fp8_kernel"): 0 if _ON_TRITON_3_6 else 2}
# With an FP8 cache, Triton 3.6 reloads one value a step. The latent scorer fills its registers, and on 3.9 overflows.
_SPILLS_ALLOWED |= {("fp8 cache", "grouped_kernel"): 1} if _ON_TRITON_3_6 else {("latent", "latent_kernel"): 28}


@pytest.fixture(scope="module")
def compiled():
    found = compile_elsewhere("hopper", _CALLS, 90)
    return {(call, kernel["name"]): kernel for call in found for kernel in found[call] if "spills" in kernel}


def test_every_kernel_is_reached_and_has_a_hot_loop(compiled):
    assert {name for _, name in compiled} == {
        "forward_kernel",
        "short_kernel",
        "fp8_kernel",
        "key_sweep_kernel",
        "query_sweep_kernel",
        "grouped_kernel",
        "latent_kernel",
    }
    assert all(len(kernel["spills"]) >= (1 if name == "short_kernel" else 2) for (_, name), kernel in compiled.items())


def test_hot_loops_do_not_spill(compiled):
    spills = {key: max(kernel["spills"]) for key, kernel in compiled.items()}
    assert {key: count for key, count in spills.items() if count > _SPILLS_ALLOWED.get(key, 0)} == {}


def test_no_wgmma_is_serialised(compiled):
    assert [key for key, kernel in compiled.items() if any(kernel["serialised"])] == []


def test_no_operand_is_overwritten_in_flight(compiled):
    assert {key: kernel["clobbered"] for key, kernel in compiled.items() if kernel["clobbered"]} == {}


def test_a_barrier_precedes_each_release(compiled):
    assert [key for key, kernel in compiled.items() if kernel["unguarded"]] == []


def test_no_barrier_gives_its_memory_to_other_data(compiled):
    assert [key for key, kernel in compiled.items() if kernel["abandoned"]] == []


def test_the_checks_find_what_they_look_for():
    first, last = "HGMMA.64x64x16.F32 R24, R88, gdesc[UR4], R24", "HGMMA.64x64x16.F32 R24, R92, gdesc[UR8], R24, gsb0"
    write, wait = "F2FP.F16.F32.PACK_AB R90, R3, R2", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    assert hazards.clobbered([first, last, write, wait]) == [write]
    assert hazards.clobbered([first, last, wait, write]) == []
    assert hazards.is_serialised([last, wait, last, wait]) and not hazards.is_serialised([first, last, wait])
    assert hazards.unguarded_arrivals("bar.sync 2, 128;\nwgmma.wait_group 0;\nmbarrier.arrive.shared::cta.b64") == 1
    assert hazards.unguarded_arrivals("wgmma.wait_group 0;\nbar.sync 2, 128;\nmbarrier.arrive.shared::cta.b64") == 0
    made = "".join(f"{name} = ttg.local_alloc : () -> !ttg.memdesc<2x1xi64, #shared>\n" for name in ("%a", "%a_1"))
    assert hazards.abandoned_barriers(made + "ttg.warp_specialize(%q, %a_1)", "") == ["%a"]
    assert hazards.abandoned_barriers(made, "st.shared.b32") == ["%a", "%a_1"]
