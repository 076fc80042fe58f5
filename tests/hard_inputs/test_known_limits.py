"""The remedies that docs/limits.md gives for two kinds of rounding error."""

import pytest
import torch

import tilewise
from tests.support.oracle import results_of
from tilewise._reference import reference_attention


def test_centred_keys_keep_dq_from_being_swamped(backend):
    """https://github.com/Dao-AILab/flash-attention/issues/1046"""
    (q, k, v), d_out = backend.qkv(256, dim=128), backend.normal(1, 2, 256, 128)
    q[..., :4], k[..., :4] = 0, 100
    v += 4
    exact = results_of(reference_attention, q.double(), k.double(), v.double(), d_out)["dq"]
    found = results_of(lambda q, k, v: backend.attention(q, k - k.mean(2, keepdim=True), v), q, k, v, d_out)["dq"]
    assert (found - exact).abs().max() < 0.03 * exact.abs().max()


@pytest.mark.gpu
def test_merged_parts_keep_a_very_long_row_from_drifting(backend):
    q, k, v = backend.qkv(256, 1 << 21, heads=1, dtype=torch.float16)
    v.fill_(1)
    parts = [
        backend.attention(q, *kv, return_lse=True) for kv in zip(k.split(1 << 16, 2), v.split(1 << 16, 2), strict=True)
    ]
    assert (tilewise.merge_attention(parts)[0] - 1).abs().max() <= 2**-10
