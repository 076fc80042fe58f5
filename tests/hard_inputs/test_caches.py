"""Caches with NaN in their spare slots, full caches, and empty splits."""

import pytest
import torch

from tests.support.caches import check_cached, filled_cache, paged
from tests.support.graphs import captured
from tests.support.memory import GuardBands, assert_same_bits
from tests.support.oracle import check_dense, compare


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(("lengths", "page_size"), [([32, 64, 96, 48], None), ([13], 4)], ids=["contiguous", "paged"])
def test_nan_in_slots_past_the_used_length(backend, lengths, page_size, queries):
    """https://github.com/Dao-AILab/flash-attention/issues/2374"""
    heads = backend.size(1, 8)
    q = backend.normal(len(lengths), heads, queries, 64)
    caches, options = [filled_cache(backend, lengths, 128, heads=heads) for _ in range(2)], {}
    if page_size:
        *caches, options["block_table"] = paged(*caches, page_size)
    found = check_cached(backend, q, *caches, backend.indices(lengths), **options)
    zeroed = [cache.nan_to_num() for cache in caches]
    assert_same_bits(found["out"], backend.cached_attention(q, *zeroed, backend.indices(lengths), **options))


def test_append_to_a_full_cache(backend):
    """https://github.com/Dao-AILab/flash-attention/issues/638"""
    bands = GuardBands()
    caches = [bands.place(backend.normal(1, 2, 16, 128), order=(0, 2, 1, 3)) for _ in range(2)]
    q, k, v = backend.qkv(4, dim=128)
    with pytest.raises(ValueError, match="cache_lengths is 16, with 4 new tokens"):
        backend.cached_attention(q, *caches, 16, k=k, v=v)
    assert backend.cached_attention(q, *caches, backend.indices([16]), k=k, v=v).isfinite().all()
    bands.assert_intact()


def test_one_key_past_a_tile_edge_for_any_split_count(backend):
    """https://github.com/Dao-AILab/flash-attention/issues/1076"""
    q, k, v = (GuardBands().place(torch.rand_like(x)) for x in backend.qkv(1, 257, heads=1, dim=32))
    check_dense(backend, q, k, v)
    for splits in (None, 1, 2, 3, 64):
        check_cached(backend, q, k, v, 257, splits=splits)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [16, None])
def test_decode_graph_replayed_with_padding_rows_of_length_zero(backend, page_size):
    """https://github.com/flashinfer-ai/flashinfer/issues/2883"""
    replayed = [5, 17, 300, 4096, 1, 0, 0, 0]
    q, lengths = backend.normal(8, 8, 1, 64), backend.indices([1] * 8)
    caches, options = [filled_cache(backend, replayed, 4096) for _ in range(2)], {}
    if page_size:
        *caches, table = paged(*caches, page_size)
        used = page_size * torch.arange(256, device=backend.device) < backend.indices(replayed)[:, None]
        options["block_table"] = table * used
    graph, out = captured(lambda: backend.cached_attention(q, *caches, lengths, **options))
    lengths.copy_(backend.indices(replayed))
    graph.replay()
    assert_same_bits(out, check_cached(backend, q, *caches, lengths, **options)["out"])
    assert (out[5:] == 0).all()


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("page_size", [16, None])
@pytest.mark.parametrize("sight", [{"window": (80, 0)}, {"chunk": 100}], ids=["window", "chunk"])
def test_slots_that_every_query_has_left_behind(backend, sight, page_size, queries):
    """https://github.com/vllm-project/vllm/pull/30887"""
    q, options = backend.normal(1, backend.size(2, 8), queries, 128), dict(sight)
    first_seen = 300 - queries - 80 if "window" in sight else (300 - queries) // 100 * 100
    dead = first_seen - first_seen % (page_size or 1)
    caches = [filled_cache(backend, [300], 320, heads=backend.size(1, 2), dim=128) for _ in range(2)]
    live = [cache[:, :, :300].clone() for cache in caches]
    for cache in caches:
        cache[:, :, :dead] = torch.nan
    if page_size:
        *caches, options["block_table"] = paged(*caches, page_size)
        options["block_table"][:, : dead // page_size] = 0
    out = backend.cached_attention(q, *caches, backend.indices([300]), **options)
    compare({"out": out}, q, *live, causal=True, **sight)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("new_tokens", [1, 2, 40])
def test_tokens_past_the_capacity_leave_those_that_fit_alone(backend, new_tokens, packed):
    capacity = max(new_tokens, 2)
    caches = [torch.zeros(1, 1, capacity, 64, dtype=backend.half, device=backend.device) for _ in range(2)]
    zeros = caches[0].new_zeros(1, 1, new_tokens, 64)
    q, k, v = zeros, zeros, zeros + torch.arange(1, new_tokens + 1, device=backend.device)[:, None]
    options = {"q_offsets": backend.offsets([new_tokens])} if packed else {}
    if packed:
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    out = backend.cached_attention(q, *caches, backend.indices([capacity - 1]), k=k, v=v, **options)
    torch.testing.assert_close(out, torch.full_like(out, 1 / capacity))
