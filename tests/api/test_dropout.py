"""Dropout: the mask that every pass shares, and how random it is."""

import pytest
import torch

from tests.support.memory import assert_same_bits
from tests.support.oracle import check_dense, check_packed, next_dropout_factors, results_of


@pytest.mark.parametrize("dropout_p", [0.1, 0.9])
def test_dense(backend, dropout_p):
    backend.require("dropout")
    qkv = backend.qkv(*backend.size((40, 140), (300, 450)), batch=2, kv_heads=1)
    check_dense(backend, *qkv, dropout_p=dropout_p, causal=True, through_lse=True)


def test_packed(backend):
    backend.require("dropout")
    offsets = backend.offsets([30, 0, 70]), backend.offsets([50, 5, 135])
    check_packed(backend, *backend.packed_qkv(100, 190), *offsets, dropout_p=0.3)


def test_one_query_without_a_gradient(backend):
    backend.require("dropout")
    check_dense(backend, *backend.qkv(1, 300, kv_heads=1), dropout_p=0.3, backward=False)


def test_dropping_everything_gives_zeros(backend):
    backend.require("dropout")
    q, k, v = backend.qkv(20)
    for name, result in results_of(backend.attention, q, k, v, q, dropout_p=1.0).items():
        assert (result == 0).all(), name


def test_follows_torchs_generator(backend):
    backend.require("dropout")
    qkv = backend.qkv(20)
    torch.manual_seed(1)
    first, second = (backend.attention(*qkv, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(1)
    assert_same_bits(backend.attention(*qkv, dropout_p=0.5), first)
    assert not torch.equal(first, second)


def _standardized_mask(dropout_p, size=1024):
    """Independent draws would have mean 0 and variance 1."""
    dropped = next_dropout_factors(dropout_p, torch.arange(size)[:, None], torch.arange(size)) == 0
    return (dropped.double() - dropout_p) / (dropout_p * (1 - dropout_p)) ** 0.5


def _deviations(samples):
    return samples.sum().abs().item() / samples.numel() ** 0.5


@pytest.mark.parametrize("dropout_p", [0.01, 0.1, 0.5, 0.9])
def test_share_dropped_overall_and_along_each_axis(dropout_p):
    mask = _standardized_mask(dropout_p)
    assert _deviations(mask) < 5
    for axis in (0, 1):
        # The variance of 1024 sums is known to within 4.4%.
        assert 0.78 < (mask.sum(axis) / 32).square().mean() < 1.22


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_weights_are_dropped_independently(dropout_p):
    mask = _standardized_mask(dropout_p)
    others = [mask.roll(shift, axis) for shift in (1, 2, 8, 128) for axis in (0, 1)]
    # The four corners of a rectangle would give away a mask that is only a row's bits xor a key's.
    corners = mask.roll(1, 0) * mask.roll(1, 1) * mask.roll((1, 1), (0, 1))
    torch.manual_seed(1)
    for other in (*others, corners, mask.T.tril(-1), _standardized_mask(dropout_p)):
        assert _deviations(mask * other) < 5


def test_no_two_rows_share_a_pattern():
    mask = _standardized_mask(0.5)
    # Among half a million pairs, chance reaches 5 deviations.
    assert ((mask @ mask.T).tril(-1).abs() / 32).max() < 6.5


def test_rows_past_32_bits_get_masks_of_their_own():
    factors = next_dropout_factors(0.5, torch.tensor([[5], [5 + 2**32]]), torch.arange(4096))
    assert 0.45 < (factors[0] == factors[1]).double().mean() < 0.55
