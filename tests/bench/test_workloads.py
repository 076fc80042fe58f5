from dataclasses import replace

import pytest

from tilewise._tools.bench import suites
from tilewise._tools.bench.contenders import CONTENDERS
from tilewise._tools.bench.workloads import Workload

SQUARE = Workload(4, 32, 32, 4096, 4096, 64, 64)


def test_flops_follow_the_convention():
    assert SQUARE.flops == 4 * 4 * 32 * 4096**2 * 64 / 2
    assert replace(SQUARE, causal=False).flops == 2 * SQUARE.flops
    assert replace(SQUARE, step="backward").flops == 2.5 * SQUARE.flops
    assert replace(SQUARE, batch=2, call="packed", lengths=(4096, 2048)).flops == SQUARE.flops * 1.25 / 4


@pytest.mark.parametrize(("queries", "window"), [(4096, 1024), (512, None), (512, 1024), (8192, None)])
def test_flops_count_the_scores_that_are_seen(queries, window):
    diagonals = range(4096 - queries, 4096)
    seen = sum(min(max(key + 1, 0), 4096 if window is None else window + 1) for key in diagonals)
    assert replace(SQUARE, queries=queries, window=window).flops == pytest.approx(4 * 4 * 32 * 64 * seen, rel=2e-3)


def test_the_uneven_batch_reads_the_bytes_of_the_even_one():
    (uneven,) = [case for case in suites.suite("decode", on_gpu=True) if case.workload.lengths]
    assert uneven.workload.cache_bytes() == uneven.versus.cache_bytes() == 32 * 4096 * 8 * 128 * 2 * 2
    assert uneven.workload.cache_bytes(fp8=True) * 2 == uneven.workload.cache_bytes()


@pytest.mark.parametrize("on_gpu", [True, False])
@pytest.mark.parametrize("name", suites.SUITES)
def test_a_suite_names_its_workloads_apart_and_refers_only_to_what_exists(name, on_gpu):
    cases = suites.suite(name, on_gpu)
    names = {str(case.workload) for case in cases}
    assert len(names) == len(cases) > 0
    assert {str(case.versus) for case in cases if case.versus} <= names
    assert {rival for case in cases for rival in case.rivals} <= CONTENDERS.keys()
