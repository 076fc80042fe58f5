"""Dropout: the mask that every pass shares, and how random it is."""

import pytest
import torch

from tests.support.memory import assert_same_bits
from tests.support.oracle import check_dense, check_packed, next_dropout_factors, results_of
from tilewise._kernels.shared.dropout_mask import FIXED_BITS, every_place


@pytest.mark.parametrize("dropout_p", [0.1, 0.9])
def test_dense(backend, dropout_p):
    qkv = backend.qkv(*backend.size((40, 140), (300, 450)), batch=2, kv_heads=1)
    check_dense(backend, *qkv, dropout_p=dropout_p, causal=True, through_lse=True)


def test_packed(backend):
    offsets = backend.offsets([30, 0, 70]), backend.offsets([50, 5, 135])
    check_packed(backend, *backend.packed_qkv(100, 190), *offsets, dropout_p=0.3)


def test_one_query_without_a_gradient(backend):
    check_dense(backend, *backend.qkv(1, 300, kv_heads=1), dropout_p=0.3, backward=False)


def test_dropping_everything_gives_zeros(backend):
    q, k, v = backend.qkv(20)
    for name, result in results_of(backend.attention, q, k, v, q, dropout_p=1.0).items():
        assert (result == 0).all(), name


def test_follows_torchs_generator(backend):
    qkv = backend.qkv(20)
    torch.manual_seed(1)
    first, second = (backend.attention(*qkv, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(1)
    assert_same_bits(backend.attention(*qkv, dropout_p=0.5), first)
    assert not torch.equal(first, second)


def _standardized_mask(dropout_p, size=1024):
    """Independent draws would have mean 0 and variance 1."""
    dropped = next_dropout_factors(dropout_p, *every_place(1, 1, size, size, device="cpu"))[0, 0] == 0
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


def _worst_pair(dropped, dropout_p):
    """The largest correlation of two rows, in standard deviations."""
    mask = (dropped.float() - dropout_p) / (dropout_p * (1 - dropout_p)) ** 0.5
    return (mask @ mask.T).tril(-1).abs().max() / mask.shape[1] ** 0.5


def test_each_head_of_each_sequence_has_a_mask_of_its_own():
    dropped = next_dropout_factors(0.5, *every_place(16, 16, 64, 64, device="cpu")) == 0
    assert _worst_pair(dropped.view(256, -1), 0.5) < 5.5


@pytest.mark.parametrize("dropout_p", [0.1, 0.5])
def test_weights_that_share_their_seeded_factors_are_independent(dropout_p):
    """These 256 differ only in the fixed factors, so no seed could hide a poor choice of those."""
    together = torch.tensor([position for position in range(64) if position & ~FIXED_BITS == 0])
    sequences, heads = every_place(256, 128, device="cpu")
    dropped = next_dropout_factors(dropout_p, sequences, heads, together[:, None], together) == 0
    assert _worst_pair(dropped.view(-1, 256).T, dropout_p) < 5.5
