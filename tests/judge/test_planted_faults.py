"""The judge rejects the slips that a tiled kernel makes, in one tile of a long causal sequence, in every result."""

import math

import pytest
import torch

from tests.support.oracle import compare, results_of
from tests.support.tolerance import assert_within_tolerance
from tilewise import attention
from tilewise._reference import reference_attention
from tilewise._tools.bench.checking import RESULT_NAMES, Truth
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.workloads import Workload

LENGTH = 4096
# The queries of the faulty tile, and the block of keys that it drops or doubles.
PLACES = {"early": (slice(128, 256), slice(64, 128)), "late": (slice(LENGTH - 128, LENGTH), slice(2048, 2112))}
FAULTS = ("dropped block", "doubled block", "one key too many", "one key too few", "wrong head")


def _tile_results(inputs, place, fault=None):
    """What one tile of queries adds to each result."""
    rows, block = PLACES[place]
    q, k, v = (x.double() for x in (inputs.q[:, :, rows], inputs.k, inputs.v))
    diagonal = rows.start + {"one key too many": 1, "one key too few": -1}.get(fault, 0)
    mask = torch.ones(q.shape[2], LENGTH, dtype=torch.bool, device=q.device).tril(diagonal)
    bias = q.new_zeros(LENGTH)
    bias[block] = {"dropped block": -math.inf, "doubled block": math.log(2)}.get(fault, 0)
    if fault == "wrong head":
        k, v = torch.randn_like(k), torch.randn_like(v)
    return results_of(reference_attention, q, k, v, inputs.d_out[:, :, rows], mask=mask, bias=bias)


def _planted(inputs, honest):
    """Each fault at each place in each result, with the other results left honest."""
    for place, (rows, _) in PLACES.items():
        right = _tile_results(inputs, place)
        for fault in FAULTS:
            wrong = _tile_results(inputs, place, fault)
            for name, result in honest.items():
                spoiled = result.double()
                spoiled[:, :, slice(None) if name in ("dk", "dv") else rows] += wrong[name] - right[name]
                yield (fault, place, name), honest | {name: spoiled.to(result.dtype)}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_the_tests_and_the_benchmark_reject_each_fault(dtype, device):
    inputs = Inputs(Workload(1, 1, 1, LENGTH, LENGTH, 64, 64, dtype=dtype, step="backward"), device)
    tensors = inputs.q, inputs.k, inputs.v, inputs.d_out
    honest, truth = results_of(attention, *tensors, causal=True), Truth(inputs)
    # At this length the benchmark samples every row, so its exact results serve both.
    (judge,) = truth._judges
    assert_within_tolerance(honest, judge, inputs.q.dtype)
    assert truth.judge([honest[name] for name in RESULT_NAMES]).fault is None

    for (*fault, name), found in _planted(inputs, honest):
        with pytest.raises(AssertionError, match=f"a row of {name} is off"):
            assert_within_tolerance({name: found[name]}, judge, inputs.q.dtype)
        verdict = truth.judge([found[name] for name in RESULT_NAMES])
        assert f"a row of {name} is off" in str(verdict.fault), fault


def _small_problem(dtype):
    q, k, v, d_out = torch.randn(4, 2, 2, 200, 32).to(dtype)
    options = {"causal": True, "bias": torch.randn(2, 200, 200).to(dtype), "sinks": torch.tensor([1.0, 3.0])}
    return (q, k, v, d_out), options, results_of(attention, q, k, v, d_out, return_lse=True, **options)


@pytest.mark.parametrize(("dtype", "slip"), [(torch.bfloat16, 0.1), (torch.float16, 0.015), (torch.float32, 1e-4)])
def test_one_row_of_any_result_is_held_to_its_own_size(dtype, slip):
    tensors, options, honest = _small_problem(dtype)
    compare(honest, *tensors, **options)
    places = dict.fromkeys(("out", "lse", "dq", "dk", "dv"), (1, 0, 150)) | {"dbias": (1, 150), "dsinks": (1,)}
    assert places.keys() == honest.keys()
    for name, place in places.items():
        spoiled = honest[name].clone()
        spoiled[place] *= 1 + slip
        with pytest.raises(AssertionError, match=rf"a row of {name} is off by [\d.]+ times") as failure:
            compare({name: spoiled}, *tensors, **options)
        assert f"at {list(place)}; rows over: 1" in str(failure.value)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["out", "lse"])
def test_one_number_that_is_not_finite_is_rejected(name, value):
    (*qkv, _), options, found = _small_problem(torch.bfloat16)
    found[name].view(-1)[77] = value
    with pytest.raises(AssertionError, match=f"a row of {name} is off by inf"):
        compare({name: found[name]}, *qkv, **options)


@pytest.mark.parametrize(("name", "value"), [("out", 1e-20), ("lse", -1e30)])
def test_a_row_without_keys_has_no_slack(name, value):
    q, (k, v) = torch.randn(1, 1, 9, 32).bfloat16(), torch.randn(2, 1, 1, 4, 32).bfloat16()
    found = results_of(attention, q, k, v, causal=True, return_lse=True)
    compare(found, q, k, v, causal=True)
    found[name][:, :, 0] = value
    with pytest.raises(AssertionError, match=f"a row of {name} is off"):
        compare(found, q, k, v, causal=True)


def test_16_bit_arithmetic_does_not_pass_for_float32():
    q, k, v = torch.randn(3, 1, 1, 200, 32).half().float()
    with pytest.raises(AssertionError, match="a row of out is off"):
        compare({"out": attention(q.half(), k.half(), v.half()).float()}, q, k, v)
