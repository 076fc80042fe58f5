import pytest

from tests.profile.made_up import DETAILS, TENSOR, raw_page, summary
from tilewise._tools.profile import counters, verdict


def test_a_calls_kernels_are_summed_and_weighted_by_time():
    page = raw_page((None, {}), (11, {}), (11, {"gpu__time_duration.sum": 3e6, TENSOR: 10}), (1, {}))
    kernels = counters.parse_kernels(page)
    assert [kernel.job for kernel in kernels] == [None, 11, 11, 1]
    found = counters.summarise(kernels[1:3])
    assert (found["ms"], found["hbm_read"], found["l2_bytes"]) == (4, 24e6, 64e6)
    assert found["busy"]["tensor"] == 25
    assert (found["longest"], found["occupancy_limit"], found["stalls"]) == ("attend_2", ["registers"], {"gmma": 75})


def test_a_metric_that_the_gpu_lacks_is_missing_and_not_zero():
    found = counters.summarise(counters.parse_kernels(raw_page((0, {TENSOR: "n/a", "dram__bytes_read.sum": ""}))))
    assert found["busy"]["tensor"] is found["hbm_read"] is counters.added(found, "hbm_read", "hbm_written") is None


def test_advice_leaves_out_notes():
    advice = {"rule": "TheoreticalOccupancy", "text": "Few warps, limited by registers."}
    assert counters.parse_advice(DETAILS) == {0: [advice]}
    assert counters.parse_advice(DETAILS + '"1","attend","Occupancy",') == {0: [advice], 1: []}


@pytest.mark.parametrize(
    ("changed", "bound", "words"),
    [
        ({}, "tensor cores", "75% of their time waiting for the tensor cores"),
        ({"busy": {"hbm": 90, "tensor": 5}}, "HBM", "fuse its steps"),
        ({"busy": {"fma": 5}, "programs": 16}, "too few programs", "16 programs for 132 SMs"),
        ({"busy": {"fma": 30}}, "latency", "No unit is near its peak"),
        ({"busy": {"shared": 90}, "bank_conflicts": 800}, "bank conflicts", "80% of shared memory's cycles"),
        ({"spill_read": 1e9}, "tensor cores", "registers spill"),
        ({"busy": {"fma": None}}, "unknown", "no utilisation"),
    ],
)
def test_the_bound_in_words(changed, bound, words):
    found = verdict.judge(summary(**changed))
    assert found.bound == bound
    assert words in " ".join(found.sentences)


def test_the_same_advice_means_different_things_for_different_bounds():
    assert verdict.meaning_of("TheoreticalOccupancy", summary()).startswith("Leave it")
    assert verdict.meaning_of("TheoreticalOccupancy", summary(busy={"fma": 30})).startswith("Worth trying")
