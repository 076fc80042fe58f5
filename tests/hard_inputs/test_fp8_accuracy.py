"""Inputs on which FP8 sums and FP8 weights go wrong."""

import pytest
import torch

from tests.support.caches import check_cached, paged
from tests.support.fp8 import E4M3, check_fp8
from tilewise._reference import reference_attention


@pytest.mark.parametrize("long", [False, True])
def test_long_sums_do_not_drift(backend, long):
    """https://github.com/vllm-project/vllm/issues/23813"""
    backend.require("fp8")
    q, k, v = backend.qkv(128, 131_072 if long else 1024, heads=1, dim=128)
    out = backend.attention(q.zero_().to(E4M3), k.to(E4M3), v.fill_(1.5).to(E4M3))
    assert (out == 1.5).all()


@pytest.mark.parametrize("key", [0, 4000, 8191])
def test_small_weights_beside_a_large_one_are_kept(backend, key):
    """Weights under 2^-10 of the largest would round to zero in e4m3, yet here they hold 88% of the sum."""
    backend.require("fp8")
    q, k, v = (x.zero_() for x in backend.qkv(128, 8192, heads=1, dim=128))
    q[..., 0], k[:, :, key, 0] = 1, 7
    out = check_fp8(backend, q.to(E4M3), k.to(E4M3), v.fill_(1).to(E4M3), scale=1.0)
    assert (out - 1).abs().max() <= torch.finfo(out.dtype).eps


@pytest.mark.parametrize("length", [127, 128, 129, 130])
@pytest.mark.parametrize("at_the_end", [False, True])
def test_weights_do_not_overflow_at_a_tile_edge(backend, length, at_the_end):
    """https://github.com/Dao-AILab/flash-attention/issues/2577"""
    backend.require("fp8")
    q, k, v = backend.qkv(1, 256, heads=6, kv_heads=1, dim=128)
    k /= 8
    q[..., 0], k[..., 0] = 128**0.5, 0
    k[:, :, length - 1 if at_the_end else 0, 0] = 2.75
    k, v = k.to(E4M3), v.to(E4M3)
    *pools, table = paged(k, v, 128)
    out = check_cached(backend, q, *pools, length, block_table=table)["out"]
    exact = reference_attention(q, k[:, :, :length], v[:, :, :length])[0]
    assert torch.cosine_similarity(out.double(), exact, 3).min() > 0.99
