"""Real processes give what one call over the whole sequence gives in float64."""

import functools

import pytest
import torch

from tests.distributed.worker import CPU_CASES, EXTREME_CASES, GPU_CASES, extreme_inputs, same_document, whole_inputs
from tests.support.tolerance import assert_within_tolerance
from tests.support.workers import run_worker
from tilewise._reference import reference_attention
from tilewise._tools.judge import Judge

CPU_WORLDS = ["gloo cpu 2", "gloo cpu 4"]
# NCCL refuses two ranks on one GPU. gloo allows it, with the tensors passing through host memory.
GPU_WORLDS = ["nccl cuda 1", "gloo cuda 2"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """results(world, name) is each rank's result. A world's processes run once, for all of its cases."""

    @functools.cache
    def launch(kind):
        """Worlds that differ only in size share a launch, and so one import of torch."""
        sizes = [world.split()[2] for world in CPU_WORLDS + GPU_WORLDS if world.startswith(kind)]
        folder = tmp_path_factory.mktemp("ranks")
        backend, device = kind.split()
        done = run_worker(["-m", "tests.distributed.worker", str(folder), backend, device, *sizes], device)
        return folder, done.stderr

    def load(world, name):
        kind, size = world.rsplit(maxsplit=1)
        folder, errors = launch(kind)
        files = [folder / size / f"{name} {rank}.pt" for rank in range(int(size))]
        assert all(file.exists() for file in files), errors[-4000:]
        return [torch.load(file) for file in files]

    return load


@functools.cache
def judge_of(name, on_gpu):
    case = (GPU_CASES if on_gpu else CPU_CASES)[name]
    *tensors, sinks = whole_inputs(case)
    options = {option: value for option, value in case.options.items() if option != "deterministic"}
    return Judge(*tensors, **options, sinks=sinks, mask=case.offsets and same_document(case.offsets, case.keys))


def check(by_rank, name, on_gpu=False):
    dtype, judge = CPU_CASES[name].dtype, judge_of(name, on_gpu)
    for tensors in by_rank:
        assert {found.dtype for found in tensors} == {dtype}
        names = [result for result in judge.exact if result != "lse"]
        assert_within_tolerance(dict(zip(names, tensors, strict=True)), judge, dtype)


@pytest.mark.parametrize("name", CPU_CASES)
@pytest.mark.parametrize("world", CPU_WORLDS)
def test_output_and_gradients(results, world, name):
    check(results(world, name), name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GPU_CASES)
@pytest.mark.parametrize("world", GPU_WORLDS)
def test_output_and_gradients_on_one_gpu(results, world, name):
    check(results(world, name), name, on_gpu=True)


@pytest.mark.parametrize("world", [*CPU_WORLDS, *(pytest.param(world, marks=pytest.mark.gpu) for world in GPU_WORLDS)])
def test_each_rank_receives_from_the_one_before(results, world):
    received = results(world, "passed on")
    for rank, tensor in enumerate(received):
        assert (tensor == (rank - 1) % len(received) + 1).all()


@pytest.mark.parametrize("name", EXTREME_CASES)
@pytest.mark.parametrize("world", CPU_WORLDS)
def test_a_ring_at_huge_scores_and_with_steps_that_see_nothing(results, world, name):
    offsets, window = EXTREME_CASES[name]
    q, k, v = (x.double() for x in extreme_inputs())
    # These scores are finite in float64, and -inf in float32.
    seen = (q @ k.mT).float().isfinite() & (True if offsets is None else same_document(offsets, k.shape[2]))
    out, _ = reference_attention(q, k, v.requires_grad_(), scale=1.0, window=window, mask=seen)
    exact = [out.float(), torch.autograd.grad(out.sum(), v)[0].float()]
    for found in results(world, f"extreme {name}"):
        torch.testing.assert_close(found, exact)


def test_the_balanced_order(results):
    positions = [shard.tolist() for shard in results("gloo cpu 4", "positions")]
    assert positions == [[0, 1, 14, 15], [2, 3, 12, 13], [4, 5, 10, 11], [6, 7, 8, 9]]


def test_the_order_of_documents_and_its_padding(results):
    shards, wholes, gradients = zip(*results("gloo cpu 4", "numbers"), strict=True)
    assert [shard.tolist() for shard in shards] == [[1, 8, 9, 12], [2, 7, 10, 0], [3, 6, 13, 0], [4, 5, 11, 0]]
    for shard, whole, gradient in zip(shards, wholes, gradients, strict=True):
        assert whole.tolist() == list(range(1, 14))
        assert torch.equal(gradient, torch.isin(whole, shard).float())


def test_heads_that_the_ranks_cannot_share_are_refused_on_each(results):
    assert all("3 heads, which 2 ranks cannot share" in message for message in results("gloo cpu 2", "heads refused"))


def test_a_backend_is_refused_even_on_ranks_with_nothing_to_compute(results):
    assert all("backend='hopper' cannot run" in message for message in results("gloo cpu 4", "backend refused"))
