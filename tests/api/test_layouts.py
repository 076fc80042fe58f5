"""Strided views are read in place, and results keep their memory order."""

import gc

import pytest
import torch

from tests.support.memory import GuardBands
from tests.support.oracle import check_dense, results_of

ORDERS = {"heads first": (0, 1, 2, 3), "tokens first": (0, 2, 1, 3), "batch inside tokens": (2, 0, 1, 3)}
# The allocator rounds a request up, and a kernel may keep a few counters.
SLACK_BYTES = 8 << 10


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_results_keep_the_inputs_memory_order(backend, order):
    bands = GuardBands()
    qkv = backend.qkv(35, 50, batch=2)
    found = check_dense(backend, *(bands.place(x, order=order, padding=(1, 1, 3, 16)) for x in qkv), causal=True)
    bands.assert_intact()
    for name in ("out", "dq", "dk", "dv"):
        assert found[name].permute(order).is_contiguous(), name


def test_slices_of_a_fused_buffer(backend):
    fused = backend.normal(2, backend.size(40, 300), 3, 2, 64)
    check_dense(backend, *(x.transpose(1, 2) for x in fused.unbind(2)), causal=True)


def test_keys_shared_across_the_batch_by_a_zero_stride(backend):
    backend.require("unaligned")
    _, k, v = backend.qkv(40)
    check_dense(backend, backend.normal(3, 2, 40, 64), k.expand(3, -1, -1, -1), v.expand(3, -1, -1, -1))


def test_head_dim_that_is_not_innermost(backend):
    backend.require("unaligned")
    check_dense(backend, *(x.mT.contiguous().mT for x in backend.qkv(40, 70)), causal=True)


def _peak_bytes(step):
    """The most that a warm `step` asks the allocator for at once, and what it returns."""
    # Kept to the end. Autograd's thread may let go of them late, which would pass for a lower peak.
    _earlier_results = step()
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    results = step()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before, results


def test_prefill_on_strided_views_allocates_only_its_results(backend):
    backend.require("gpu")
    q, k, v = (x.transpose(1, 2) for x in backend.normal(2, 4096, 3, 4, 64).unbind(2))
    peak, (out, lse) = _peak_bytes(lambda: backend.attention(q, k, v, causal=True, return_lse=True))
    assert out.nbytes <= peak <= out.nbytes + lse.nbytes + SLACK_BYTES


def test_broadcast_mask_and_bias_are_not_expanded(backend):
    backend.require("gpu")
    q, k, v = backend.qkv(2048, batch=2)
    mask, bias = torch.rand(2, 1, 1, 2048, device=backend.device) < 0.9, backend.normal(2, 1, 1, 2048)
    peak, (out, lse) = _peak_bytes(lambda: backend.attention(q, k, v, mask=mask, bias=bias, return_lse=True))
    # The Hopper kernel keeps a bit for each pair, which the heads share.
    pair_bits = 2 * 2048 * 2048 // 8 if backend.name == "hopper" else 0
    assert out.nbytes <= peak <= out.nbytes + lse.nbytes + pair_bits + SLACK_BYTES


@pytest.mark.parametrize("deterministic", [False, True])
def test_training_memory_is_linear_in_length(backend, deterministic):
    backend.require("gpu")

    def peak_at(length):
        q, k, v = backend.qkv(length)
        return _peak_bytes(lambda: results_of(backend.attention, q, k, v, q, causal=True, deterministic=deterministic))[
            0
        ]

    assert peak_at(40_960) <= 10.5 * peak_at(4096)
