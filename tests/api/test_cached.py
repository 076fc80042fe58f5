"""Attention against a key-value cache."""

import pytest
import torch

from tests.support.backends import AUTOMATIC, Backend
from tests.support.caches import check_cached, filled_cache, paged, rotary_tables
from tests.support.fp8 import E4M3, E5M2
from tests.support.memory import GuardBands, assert_same_bits
from tests.support.oracle import compare

INT32_MAX = 2**31 - 1
DECODE_AND_PREFILL = pytest.mark.parametrize("queries", [1, 40])


def _caches(backend, lengths, capacity, **options):
    return [filled_cache(backend, lengths, capacity, **{"heads": 1} | options) for _ in range(2)]


def _new_tokens(backend, queries, batch):
    q, k, v = backend.qkv(queries, batch=batch, kv_heads=1)
    return q, {"k": k, "v": v}


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries", [1, 5, 70])
def test_a_length_for_each_sequence(backend, queries, causal):
    lengths = backend.size([0, 3, 200], [0, 3, 200, 128, 2049, 3000])
    q = backend.normal(len(lengths), backend.size(2, 6), queries, 64)
    caches = _caches(backend, lengths, max(lengths), heads=backend.size(1, 2))
    check_cached(backend, q, *caches, backend.indices(lengths), causal=causal)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("lengths", [[0, 100], 60], ids=["tensor", "int"])
def test_append(backend, lengths, queries):
    q, new = _new_tokens(backend, queries, 2)
    each = lengths if isinstance(lengths, list) else [lengths] * 2
    given = backend.indices(lengths) if isinstance(lengths, list) else lengths
    check_cached(backend, q, *_caches(backend, each, 100 + queries), given, **new)
    assert torch.as_tensor(given).tolist() == lengths


def test_more_new_keys_than_queries(backend):
    q, k, v = backend.qkv(2, 30, kv_heads=1)
    check_cached(backend, q, *_caches(backend, [9], 64), backend.indices([9]), k=k, v=v)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("page_size", [1, 3, 16, 128])
def test_paged(backend, page_size, queries):
    q, new = _new_tokens(backend, queries, 2)
    *pools, table = paged(*_caches(backend, [15, 250], 384), page_size)
    check_cached(backend, q, *pools, backend.indices([15, 250]), block_table=table, **new)


@pytest.mark.parametrize(("interleaved", "pairs"), [(False, 32), (True, 32), (False, 12)])
def test_rotary(backend, interleaved, pairs):
    q, new = _new_tokens(backend, 3, 2)
    rotary, original = rotary_tables(64, pairs, backend.device), q.clone()
    caches = _caches(backend, [0, 50], 64)
    check_cached(backend, q, *caches, backend.indices([0, 50]), **new, rotary=rotary, rotary_interleaved=interleaved)
    assert_same_bits(q, original, "q")


@DECODE_AND_PREFILL
def test_chosen_rows_with_left_padding(backend, queries):
    q, new = _new_tokens(backend, queries, 2)
    caches = _caches(backend, [150, 0, 0, 20], 200, left_padding=[131, 0, 0, 20])
    rows, padding = backend.indices([3, 0]), backend.indices([20, 131])
    check_cached(backend, q, *caches, backend.indices([20, 150]), cache_rows=rows, left_padding=padding, **new)


@pytest.mark.parametrize("page_size", [None, 128])
def test_packed_batch_that_mixes_prefill_and_decode(backend, page_size):
    counts, lengths = [1, 140, 0, 3], [200, 10, 50, 0]
    q, k, v = backend.packed_qkv(sum(counts), kv_heads=1)
    caches, options = _caches(backend, lengths, 256), {"rotary": rotary_tables(256, 32, backend.device)}
    if page_size:
        *caches, options["block_table"] = paged(*caches, page_size)
    check_cached(backend, q, *caches, backend.indices(lengths), k=k, v=v, q_offsets=backend.offsets(counts), **options)


@DECODE_AND_PREFILL
def test_score_options_together(backend, queries):
    check_cached(
        backend,
        backend.normal(3, 2, queries, 64),
        *_caches(backend, [0, 30, 300], 300),
        backend.indices([0, 30, 300]),
        window=(70, 0),
        softcap=3.0,
        alibi_slopes=torch.rand(3, 2, device=backend.device) / 4,
        sinks=backend.normal(2, dtype=torch.float32),
        splits=3,
    )


@pytest.mark.parametrize(("queries", "splits"), [(2, 2), (1, 18), (3, 2)], ids=["more rows", "more parts", "too many"])
def test_parts_that_the_last_of_them_may_merge(queries, splits):
    """It takes four rows of 16 parts at a time, and leaves more than two such rounds to a second kernel."""
    backend = Backend("triton", AUTOMATIC.device)
    lengths = [128 * splits - 5, 3]
    q, caches = backend.normal(2, 3, queries, 64), _caches(backend, lengths, 128 * splits)
    check_cached(backend, q, *caches, backend.indices(lengths), sinks=backend.normal(3), splits=splits)


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [1, 32, 33, 257])
def test_batches_round_the_sizes_of_a_cohort(backend, sequences):
    lengths = [900 >> index % 11 for index in range(sequences)]
    check_cached(
        backend, backend.normal(sequences, 2, 1, 64), *_caches(backend, lengths, 900), backend.indices(lengths)
    )


def test_float32(backend):
    backend.require("fp32")
    q, k, v = backend.qkv(2, batch=2, kv_heads=1, dtype=torch.float32)
    caches = _caches(backend, [7, 300], 320, dtype=torch.float32)
    check_cached(backend, q, *caches, backend.indices([7, 300]), k=k, v=v)


@pytest.mark.parametrize(("dtype", "queries"), [(E4M3, 1), (E4M3, 40), (E5M2, 1)], ids=str)
def test_fp8_cache(backend, dtype, queries):
    backend.require("fp8")
    q, k, v = backend.qkv(queries, batch=2, heads=4, kv_heads=2)
    # Past what the cache can hold, so it must saturate.
    v[0, 0, 0, 0] = 60000
    caches = _caches(backend, [9, 300], 384, heads=2, dtype=dtype)
    k_scale, v_scale = (0.5 + torch.rand(shape, device=backend.device) / 2 for shape in ((2,), (2, 2)))
    check_cached(backend, q, *caches, backend.indices([9, 300]), k=k, v=v, k_scale=k_scale, v_scale=v_scale)


def test_chunks_then_single_steps_equal_one_causal_pass(backend):
    q, k, v = backend.qkv(70, kv_heads=1)
    caches, outputs = _caches(backend, [0], 70), []
    for start, stop in ((0, 40), (40, 64), (64, 68), (68, 69), (69, 70)):
        step = [x[:, :, start:stop] for x in (q, k, v)]
        outputs.append(backend.cached_attention(step[0], *caches, start, k=step[1], v=step[2]))
    compare({"out": torch.cat(outputs, 2)}, q, k, v, causal=True)


def test_batch_invariant_decode(backend):
    lengths = backend.size([500, 3, 640], [5000, 3, 8192, *range(100, 6200, 100)])
    q = backend.normal(len(lengths), 4, 1, 64)
    caches, lengths = _caches(backend, lengths, max(lengths)), backend.indices(lengths)

    def first_of(count):
        inputs = (x[:count] for x in (q, *caches, lengths))
        return backend.cached_attention(*inputs, batch_invariant=True)[0]

    alone = first_of(1)
    compare({"out": alone[None]}, q[:1], *(cache[:1, :, : lengths[0]] for cache in caches))
    assert_same_bits(first_of(2), alone)
    assert_same_bits(first_of(len(lengths)), alone)


def test_batch_invariant_beside_a_prefill(backend):
    lengths = backend.size([500, 20], [5000, 20])
    q, caches = backend.normal(101, 2, 64), _caches(backend, lengths, lengths[0])

    def first_of(counts):
        tokens, given = q[: sum(counts)], backend.indices(lengths[: len(counts)])
        return backend.cached_attention(tokens, *caches, given, q_offsets=backend.offsets(counts), batch_invariant=True)

    assert_same_bits(first_of([1, 100])[0], first_of([1])[0])


@DECODE_AND_PREFILL
def test_append_past_the_capacity_keeps_to_the_sequence(backend, queries):
    q, new = _new_tokens(backend, queries, 3)
    check_cached(backend, q, *_caches(backend, [64, 50, 2], 64), backend.indices([64, 50, 2]), **new)


@DECODE_AND_PREFILL
@pytest.mark.parametrize("wrong", [-1, 4, 5, INT32_MAX, -INT32_MAX - 1])
@pytest.mark.parametrize("name", ["block_table", "cache_rows", "cache_lengths", "left_padding"])
def test_wrong_indices_stay_inside_the_cache(backend, name, wrong, queries):
    bands = GuardBands()
    q, new = _new_tokens(backend, queries, 2)
    caches = [bands.place(backend.normal(4, 1, 128, 64)) for _ in range(2)]
    indices = {"cache_lengths": [30, 30]}
    if name == "block_table":
        indices[name] = [[wrong, wrong], [2, 3]]
    else:
        indices |= {"cache_rows": [0, 2], "left_padding": [0, 0]}
        indices[name][0] = 40 * wrong if name == "cache_lengths" and wrong in (4, 5) else wrong
    indices = {name: bands.place(backend.indices(values)) for name, values in indices.items()}
    before = [cache[2].clone() for cache in caches]
    out = backend.cached_attention(q, *caches, **indices, **new)
    bands.assert_intact(*caches)
    assert out.isfinite().all()
    k, v = (torch.cat([old[None, :, :30], new[name][1:]], 2) for old, name in zip(before, "kv", strict=True))
    compare({"out": out[1:]}, q[1:], k, v, causal=True)
