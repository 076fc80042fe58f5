"""Packed batches."""

import functools

import pytest
import torch

from tests.support.memory import GuardBands, assert_same_bits
from tests.support.oracle import check_packed, results_of

INT32_MAX = 2**31 - 1


@pytest.mark.parametrize("causal", [False, True])
def test_uneven_lengths(backend, causal):
    lengths = backend.size([1, 130, 0, 17], [1, 130, 0, 17, 1000, 128, 0, 0, 64, 513])
    qkv = backend.packed_qkv(sum(lengths), kv_heads=1)
    check_packed(backend, *qkv, backend.offsets(lengths), causal=causal, through_lse=True)


@pytest.mark.parametrize("window", [None, (20, 5)], ids=str)
def test_keys_with_offsets_of_their_own(backend, window):
    queries, keys = [140, 3, 20, 0], [30, 150, 0, 9]
    qkv = backend.packed_qkv(sum(queries), sum(keys), heads=backend.size(1, 4))
    check_packed(backend, *qkv, backend.offsets(queries), backend.offsets(keys), causal=window is None, window=window)


def test_score_options_together(backend):
    queries, keys = [40, 0, 70, 5], [90, 4, 30, 0]
    check_packed(
        backend,
        *backend.packed_qkv(sum(queries), sum(keys), kv_heads=1),
        backend.offsets(queries),
        backend.offsets(keys),
        window=(33, 2),
        softcap=3.0,
        alibi_slopes=torch.rand(4, 2, device=backend.device) / 4,
        sinks=backend.normal(2, dtype=torch.float32),
        through_lse=True,
    )


@pytest.mark.parametrize("offsets", [[0], [0, 0], [7, 20, 33]], ids=str)
def test_tokens_in_no_sequence_get_zeros(backend, offsets):
    check_packed(backend, *backend.packed_qkv(40, heads=1), backend.indices(offsets))


def test_offsets_may_be_a_strided_view(backend):
    check_packed(backend, *backend.packed_qkv(40, heads=1), backend.indices([0, -9, 15, -9, 40])[::2])


@pytest.mark.parametrize("causal", [False, True])
def test_nan_in_the_neighbours_stays_there(backend, causal):
    inputs = [*backend.packed_qkv(150, heads=1), backend.normal(150, 1, 64)]
    call = functools.partial(backend.varlen_attention, q_offsets=backend.indices([0, 37, 107, 150]), causal=causal)
    clean = results_of(call, *inputs, deterministic=True)
    for x in inputs:
        x[:37], x[107:] = torch.nan, torch.nan
    for name, found in results_of(call, *inputs, deterministic=True).items():
        assert_same_bits(found[37:107], clean[name][37:107], name)


@pytest.mark.parametrize(
    "wrong", [[0, 50, 9000], [-300, 20, 60], [60, 20, 0], [0, INT32_MAX, -INT32_MAX - 1], [9000, 9100, 9200]], ids=str
)
@pytest.mark.parametrize("side", ["q", "k"])
def test_wrong_offsets_stay_inside_the_tensors(backend, side, wrong):
    bands = GuardBands()
    q, k, v = (bands.place(x) for x in backend.packed_qkv(60, heads=1))
    offsets = {"q_offsets": [0, 25, 60], "k_offsets": [0, 25, 60], f"{side}_offsets": wrong}
    offsets = {name: bands.place(backend.indices(values)) for name, values in offsets.items()}
    d_out = bands.place(torch.randn_like(q))
    found = results_of(backend.varlen_attention, q, k, v, d_out, **offsets)
    bands.assert_intact()
    # A read from a guard band would bring NaN. Offsets that fall may leave rows unwritten, which hides that.
    if wrong == sorted(wrong):
        assert not any(result.isnan().any() for result in found.values())
