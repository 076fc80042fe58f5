"""Scores that break a careless online softmax: huge, tied, or far from the running maximum."""

import pytest
import torch

from tests.support.memory import assert_same_bits
from tests.support.oracle import check_dense, check_packed, results_of

# fp16 weights overflow 11 above the maximum that they are taken against, and fp32 sums 88 above it.
HEIGHTS = [8, 13, 40, 86, 100, 4000]


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request, backend):
    if request.param == torch.bfloat16 and backend.simulated:
        pytest.skip("simulated kernels have no bfloat16")
    return request.param


def test_one_key_with_a_huge_score(backend):
    """https://github.com/pytorch/pytorch/issues/121558"""
    x = torch.full((1, 1, 1, 64), 60000 if backend.simulated else 133120, dtype=backend.half, device=backend.device)
    assert_same_bits(backend.attention(x, x, x), x)
    found = results_of(backend.attention, x, x, x, torch.ones_like(x))
    assert_same_bits(found["out"], x)
    assert (found["dv"] == 1).all()


def _huge(backend, queries, keys, dtype, size):
    """Small integers times a power of two: their products are exact in any order, and many tie for the maximum."""
    _, _, v = backend.qkv(queries, keys, heads=1, dtype=dtype)
    q, k = (size * torch.randint(-1, 2, (1, 1, n, 64), device=backend.device).to(dtype) for n in (queries, keys))
    return q, k, v, backend.normal(1, 1, queries, 64, dtype=dtype) / 256


@pytest.mark.parametrize("size", [2**8, 2**15])
@pytest.mark.parametrize("causal", [False, True])
def test_huge_scores_with_ties_over_many_blocks(backend, dtype, causal, size):
    q, k, v, d_out = _huge(backend, backend.size(70, 300), backend.size(400, 3000), dtype, size)
    check_dense(backend, q, k, v, d_out=d_out, scale=0.3, causal=causal, plain=False)


@pytest.mark.parametrize("sign", [1, -1])
def test_every_score_huge_and_equal(backend, dtype, sign):
    q, k, v, d_out = _huge(backend, 40, backend.size(400, 3000), dtype, 2**15)
    check_dense(backend, q.fill_(2**15), k.fill_(sign * 2**12), v, d_out=d_out, scale=0.3, plain=False)


@pytest.mark.parametrize("queries", [1, 4])
def test_huge_scores_across_key_splits(backend, queries):
    q, k, v, _ = _huge(backend, queries, backend.size(640, 9000), backend.half, 2**15)
    # Each key comes again in the other half, so the winners lie in different splits.
    k[:, :, k.shape[2] // 2 :] = k[:, :, : k.shape[2] // 2]
    check_dense(backend, q, k, v, scale=0.3, backward=False, plain=False)


def test_huge_scores_under_a_softcap(backend):
    q, k, v, _ = _huge(backend, 70, 400, backend.half, 2**15)
    check_dense(backend, q, k, v, softcap=100.0, backward=False, plain=False)


def _with_a_spare_channel(backend, queries, keys, dtype, rows):
    """Channel 0 of k is added to the scores of `rows`, and to no others."""
    q, k, v = backend.qkv(queries, keys, heads=backend.size(1, 4), dtype=dtype)
    q[..., 0], k[..., 0] = 0, 0
    q[:, :, rows, 0] = 8
    return q, k, v


@pytest.mark.parametrize("height", HEIGHTS)
def test_spike_in_an_early_block_changes_only_its_rows(backend, dtype, height):
    """The Hopper kernel walks the keys from last to first, and redoes the rows that overflow its early maximum."""
    queries, keys = backend.size((70, 400), (700, 2000))
    spiked = torch.arange(queries, device=backend.device) % 37 == 5
    q, k, v = _with_a_spare_channel(backend, queries, keys, dtype, spiked)
    calm = results_of(backend.attention, q, k, v, causal=True, return_lse=True)
    k[:, :, 3, 0] = height
    # Large values can overflow the output's sum while the row's sum is still finite.
    found = check_dense(backend, q, k, v * 64, causal=True, backward=False, plain=False)
    assert_same_bits(found["lse"][:, :, ~spiked], calm["lse"][:, :, ~spiked], "lse")
    found = check_dense(backend, q, k, v, causal=True, backward=height == 100, plain=False)
    assert_same_bits(found["out"][:, :, ~spiked], calm["out"][:, :, ~spiked], "out")


def test_spikes_in_every_tile_of_a_full_gpu(backend):
    backend.require("gpu")
    q, k, v = backend.qkv(1500, batch=2, heads=12, dim=128)
    q[..., 0], k[..., 0] = 0, 0
    q[:, :, ::50, 0], k[:, :, 3, 0] = 12, 150
    check_dense(backend, q, k, v, causal=True, backward=False, plain=False)


def test_spike_in_a_packed_sequence(backend):
    q, k, v = (x[0].transpose(0, 1) for x in _with_a_spare_channel(backend, 90, 600, backend.half, slice(0, None, 7)))
    k[205, :, 0] = 200
    offsets = backend.offsets([20, 70]), backend.offsets([200, 400])
    check_packed(backend, q, k, v, *offsets, backward=False, plain=False)


PROFILES = {
    "rising slowly": lambda position: 30 * position,
    "rising fast": lambda position: 1500 * position,
    "falling slowly": lambda position: -30 * position,
    "falling fast": lambda position: -1500 * position,
    "last blocks far below": lambda position: -300.0 * (position > 0.3),
    "all far below zero": lambda position: 0 * position - 1000,
}


@pytest.mark.parametrize("profile", PROFILES.values(), ids=PROFILES)
def test_scores_that_drift_over_the_keys(backend, dtype, profile):
    queries, keys = backend.size((40, 520), (300, 3000))
    q, k, v = _with_a_spare_channel(backend, queries, keys, dtype, slice(None))
    k[..., 0] = profile(torch.linspace(0, 1, keys, device=backend.device))
    check_dense(backend, q, k, v, causal=True, plain=False)


@pytest.mark.parametrize(("scale", "level"), [(0.0, 0), (1e-38, 0), (1e-20, 0), (-0.1, 0), (0.125, 700), (0.125, -720)])
def test_gradients_of_unmasked_blocks(backend, scale, level):
    """There the Hopper backward divides the log-sum-exp by the scale, if that is finite and it is under 2^10."""
    q, k, v = _with_a_spare_channel(backend, 256, 256, backend.half, slice(None))
    k[..., 0] = level
    check_dense(backend, q, k, v, scale=scale, plain=False)


def test_steep_alibi_far_from_the_last_block(backend):
    """Without a causal mask, an early row's last keys score hundreds below those on its diagonal."""
    slopes = torch.ones(1, device=backend.device)
    check_dense(backend, *backend.qkv(backend.size(300, 1500), heads=1), alibi_slopes=slopes, backward=False)


@pytest.mark.parametrize("sink", [-200.0, 200.0])
def test_sink_far_from_every_score(backend, sink):
    sinks = torch.full((1,), sink, device=backend.device)
    check_dense(backend, *backend.qkv(150, 140, heads=1), sinks=sinks, causal=True)
