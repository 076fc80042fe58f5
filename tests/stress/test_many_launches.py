"""Thousands of mixed calls back to back, with nothing waiting for the GPU in between."""

import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.backends import AUTOMATIC, CUDA, HAS_GPU, Backend
from tests.support.caches import filled_cache, paged
from tests.support.fp8 import E4M3
from tests.support.memory import bits
from tests.support.oracle import results_of

CALLS = 10_000 if HAS_GPU else 200
# Queries, keys, batch, heads and key heads: from one tile to several for each processor, and tiles with no keys.
SHAPES = [(17, 1, 1, 1, 1), (130, 77, 3, 4, 2), (700, 40, 1, 6, 6), (197, 197, 16, 12, 12), (1500, 1700, 2, 16, 4)]

# A kernel that hangs blocks in the driver, where no signal reaches Python.
pytestmark = pytest.mark.timeout(300, method="thread")


def _dense_steps(backend, shape):
    queries, keys, batch, heads, kv_heads = shape
    for dim in (64, 128):
        q, k, v = backend.qkv(queries, keys, batch=batch, heads=heads, kv_heads=kv_heads, dim=dim)
        call = functools.partial(results_of, backend.attention, q, k, v, return_lse=True)
        yield call
        yield functools.partial(call, q, causal=True, deterministic=True)
        yield functools.partial(_with_summed_gradients, call, q)


def _with_summed_gradients(call, d_out):
    """Without `deterministic`, only the forward pass is promised to repeat."""
    return {name if name in ("out", "lse") else f"about {name}": x for name, x in call(d_out).items()}


def _ragged_steps(backend):
    lengths = backend.size([1, 30, 0, 17], [1, 130, 0, 17, 1000, 128, 513])
    q, k, v = backend.packed_qkv(sum(lengths), heads=4, kv_heads=2)
    options = {"q_offsets": backend.offsets(lengths), "causal": True, "deterministic": True}
    yield functools.partial(results_of, backend.varlen_attention, q, k, v, q, **options)

    used = [4 * length for length in lengths]
    *pools, table = paged(*(filled_cache(backend, used, backend.size(128, 4096)) for _ in range(2)), 128)
    cache = {"cache_lengths": backend.indices(used), "block_table": table}
    for queries in (1, 40):
        q = backend.normal(len(used), 4, queries, 64)
        yield functools.partial(results_of, backend.cached_attention, q, *pools, **cache)


def _decoding_steps(backend):
    """The last part to end merges them all. Two steps of one size take turns in the same memory for their parts."""
    for _ in range(2):
        q, k, v = backend.qkv(1, backend.size(100, 5000), heads=32, kv_heads=8, dim=128)
        yield functools.partial(results_of, backend.cached_attention, q, k, v, cache_lengths=k.shape[2] - 9)


def _latent_steps(backend):
    """With many pieces for each processor."""
    queries = backend.size(2, 600)
    q, cache, _ = backend.qkv(queries, 2000, heads=backend.size(2, 16), kv_heads=1, dim=576)
    options = {"cache_lengths": 2000, "indices": backend.indices(torch.randint(2000, (1, 1, queries, 300)))}
    for keys in (cache, cache.to(E4M3))[: 1 + backend.takes("fp8 cache")]:
        yield functools.partial(results_of, backend.cached_attention, q, keys, keys[..., :512], **options)


def _steps():
    """Hopper and portable kernels take turns, where there are both."""
    backends = [AUTOMATIC, Backend("triton", CUDA)] if HAS_GPU else [AUTOMATIC]
    shapes = SHAPES if HAS_GPU else SHAPES[:2]
    steps = [step for backend in backends for shape in shapes for step in _dense_steps(backend, shape)]
    steps += _decoding_steps(AUTOMATIC)
    return steps + [step for backend in backends for step in _ragged_steps(backend)] + [*_latent_steps(AUTOMATIC)]


def _differs(name, found, wanted):
    """A flag on the device, so that looking at a result does not wait for it."""
    if name.startswith("about"):
        return ~((found - wanted).abs().max() <= 4 * torch.finfo(wanted.dtype).eps * wanted.abs().max())
    return (bits(found) != bits(wanted)).any()


def _changed_repeats(steps, firsts, streams, calls, seed):
    """For each step whose results changed, how many did."""
    choices, counts = random.Random(seed), []
    for stream in streams:
        with torch.cuda.stream(stream):
            counts.append(torch.zeros(len(steps), dtype=torch.int32, device=AUTOMATIC.device))
    for _ in range(calls // 50):
        burst = [(choices.randrange(len(steps)), choices.randrange(len(streams))) for _ in range(50)]
        results = []
        _hold_back(streams)
        for index, lane in burst:
            with torch.cuda.stream(streams[lane]):
                results.append(steps[index]())
        for (index, lane), found in zip(burst, results, strict=True):
            with torch.cuda.stream(streams[lane]):
                for name, wanted in firsts[index].items():
                    counts[lane][index].add_(_differs(name, found[name], wanted))
    if HAS_GPU:
        torch.cuda.synchronize()
    return {index: count for index, count in enumerate(sum(counts).tolist()) if count}


def _hold_back(streams):
    """The host is slower than these kernels. Only a queue that fills behind a wait runs them back to back."""
    for stream in filter(None, streams):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(40_000_000)


@pytest.mark.parametrize("threads", [1, 2])
def test_every_repeat_is_bit_identical_on_two_streams(threads):
    steps = _steps()
    firsts = [step() for step in steps]
    assert all(first["out"].isfinite().all() for first in firsts)
    streams, start = [torch.cuda.Stream() if HAS_GPU else None for _ in range(2)], threading.Barrier(threads)

    def run(seed):
        start.wait()
        return _changed_repeats(steps, firsts, streams, CALLS // threads, seed)

    with ThreadPoolExecutor(threads) as pool:
        assert list(pool.map(run, range(threads))) == [{}] * threads


@pytest.mark.parametrize("precision", [None, pytest.param("fp8_fast", marks=pytest.mark.hopper)])
def test_a_kernel_that_starts_early_waits_for_its_inputs(precision):
    """Each call's output is the next one's q. Its few long tiles leave processors free for the next to start on."""
    q, k, v = AUTOMATIC.qkv(256, AUTOMATIC.size(64, 16384), dim=128)

    def chain(between_calls):
        outs = [q]
        for _ in range(6):
            outs.append(AUTOMATIC.attention(outs[-1], k, v, scale=4.0, precision=precision))
            between_calls()
        return outs

    one_by_one = chain(torch.get_device_module(AUTOMATIC.device).synchronize)
    _hold_back([torch.cuda.current_stream() if HAS_GPU else None])
    assert torch.equal(torch.stack(chain(lambda: None)), torch.stack(one_by_one))
