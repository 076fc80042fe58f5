"""Writes by slot, and FP8 scales for each token."""

import pytest
import torch

import tilewise
from tests.support.backends import AUTOMATIC, HAS_GPU
from tests.support.caches import check_cached
from tests.support.fp8 import E4M3, E5M2
from tests.support.graphs import captured
from tests.support.memory import GuardBands, assert_same_bits, bits, poisoned
from tilewise import _dispatch
from tilewise._kernels import table
from tilewise._kernels.portable import write

PAGES, HEADS, PAGE_SIZE = 5, 3, 4
SLOTS = [7, -1, 0, 19, 20, -(2**31), 2**31 - 1, 8]
WRITTEN = {0: (1, 3), 2: (0, 0), 3: (4, 3), 7: (2, 0)}


def tokens_and_caches(dtype, cache_dtype, device, dims=(24, 40)):
    tokens = [torch.randn(len(SLOTS), HEADS, dim, device=device).to(dtype) for dim in dims]
    return tokens, [poisoned((PAGES, HEADS, PAGE_SIZE, dim), cache_dtype, device) for dim in dims]


def stored(rows, cache):
    """What a cache of NaN holds once these rows are written to it."""
    wanted = poisoned(cache.shape, cache.dtype, cache.device)
    for token, (page, offset) in WRITTEN.items():
        bits(wanted)[page, :, offset] = bits(rows[token].to(cache.dtype))
    return wanted


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("by_kernel", [False, True])
def test_only_the_slots_that_exist_are_written(device, monkeypatch, index_dtype, by_kernel):
    if by_kernel:
        monkeypatch.setattr(table, "write_planner", lambda writes: write.plan_write)
        monkeypatch.setattr(_dispatch, "_plans", {})
    device, bands = device if by_kernel else "cpu", GuardBands()
    tokens, caches = tokens_and_caches(torch.float16, torch.float16, device)
    caches = (
        bands.place(caches[0], order=(0, 2, 1, 3), padding=(1, 0, 1, 8)),
        bands.place(caches[1], order=(3, 2, 1, 0)),
    )
    slots = torch.tensor(SLOTS, dtype=index_dtype, device=device).repeat_interleave(2)[::2]
    version = caches[0]._version
    tilewise.write_cache(*tokens, *caches, slots)
    assert caches[0]._version > version
    for rows, cache in zip(tokens, caches, strict=True):
        assert_same_bits(cache, stored(rows, cache))
    bands.assert_intact(*caches)


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_scales_for_each_head_are_divided_by_and_the_rest_saturates(device, dtype):
    AUTOMATIC.require("fp8 cache")
    (k, v), caches = tokens_and_caches(torch.bfloat16, dtype, device)
    scales, limit = torch.tensor([0.5, 3.0, 1e-6], device=device), torch.finfo(dtype).max
    tilewise.write_cache(k, v, *caches, AUTOMATIC.indices(SLOTS), k_scale=scales, v_scale=0.25)
    assert_same_bits(caches[0], stored((k.float() / scales[:, None]).clamp(-limit, limit), caches[0]))
    assert_same_bits(caches[1], stored(4 * v, caches[1]))


def test_scales_for_each_token_are_written(device):
    AUTOMATIC.require("fp8 cache")
    (k, _), (cache, _) = tokens_and_caches(torch.bfloat16, E4M3, device, (576, 1))
    k[0], k[2], scales = k[0] * 1e20, 0, poisoned((PAGES, HEADS, PAGE_SIZE), torch.float32, device)
    tilewise.write_cache(k, None, cache, None, AUTOMATIC.indices(SLOTS), k_scale=scales)
    assert scales.isfinite().sum() == len(WRITTEN) * HEADS
    for token, (page, offset) in WRITTEN.items():
        row, found = k[token].float(), cache[page, :, offset].float()
        assert found.abs().amax(1).tolist() == [0 if token == 2 else 448] * HEADS
        torch.testing.assert_close(found * scales[page, :, offset, None], row, rtol=1 / 15, atol=1e-5 * row.abs().max())


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("size", [1e-4, 300])
def test_attention_reads_scales_for_each_token(backend, queries, size):
    backend.require("fp8 cache")
    k, v = (torch.randn(150, 2, 64, device=backend.device) * torch.rand(150, 2, 1, device=backend.device) for _ in "kv")
    caches = [poisoned((12, 2, 16, 64), E4M3, backend.device) for _ in "kv"]
    scales = {f"{name}_scale": poisoned((12, 2, 16), torch.float32, backend.device) for name in "kv"}
    block_table = torch.randperm(12, device=backend.device).int()[None]
    slots = (block_table[0, :, None] * 16 + torch.arange(16, device=backend.device)).flatten()[:150]
    tilewise.write_cache(k, v * size, *caches, slots, **scales)
    check_cached(backend, backend.normal(1, 8, queries, 64), *caches, 150, block_table=block_table, **scales)


def test_an_append_cannot_write_scales_for_each_token():
    q, cache, scales = torch.ones(1, 1, 1, 16), torch.zeros(1, 1, 4, 16).to(E4M3), torch.ones(1, 1, 4)
    with pytest.raises(
        ValueError, match=r"v_scale has a scale for each token; write k and v with tilewise\.write_cache"
    ):
        tilewise.cached_attention(q, cache, cache, 0, k=q, v=q, v_scale=scales)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled_into_views_of_one_pool(device, compiler):
    AUTOMATIC.require("fp8 cache")
    k, v = torch.randn(2, len(SLOTS), HEADS, 16, device=device)
    slots = AUTOMATIC.indices(SLOTS)

    def filled(call):
        pool = torch.zeros(2, PAGES, PAGE_SIZE, HEADS, 32, device=device).to(E4M3)
        scales = torch.zeros(2, 2, PAGES, HEADS, PAGE_SIZE, device=device)
        for layer in (1, 0):
            k_cache, v_cache = pool[layer].transpose(1, 2).split(16, 3)
            call(k + layer, v, k_cache, v_cache, slots, k_scale=scales[layer, 0], v_scale=scales[layer, 1])
        return pool.float(), scales

    torch.compiler.reset()
    found = filled(torch.compile(tilewise.write_cache, fullgraph=True, backend=compiler))
    torch.testing.assert_close(found, filled(tilewise.write_cache))
    assert found[1].count_nonzero() == 4 * len(WRITTEN) * HEADS


def test_an_engines_padding(backend):
    """Eight sequences, of which five have no keys, a slot of -1 and a stale block table."""
    q, k, v = backend.packed_qkv(8, heads=4, kv_heads=2)
    caches = [backend.normal(24, 2, 16, 64) for _ in "kv"]
    block_table, offsets = torch.randperm(24, device=backend.device).int().view(8, 3), backend.offsets([1] * 8)
    lengths = backend.indices([40, 1, 17, 5, 5, 5, 5, 5])
    slots = block_table.gather(1, (lengths[:, None].long() - 1) // 16)[:, 0] * 16 + (lengths - 1) % 16

    def step(n, caches):
        tilewise.write_cache(k[:n], v[:n], *caches, slots[:n])
        options = {"q_offsets": offsets[: n + 1], "block_table": block_table[:n], "batch_invariant": True}
        return backend.cached_attention(q[:n], *caches, lengths[:n], **options)

    graph, out = captured(lambda: step(8, caches)) if HAS_GPU else (None, None)
    lengths[3:], slots[3:] = 0, -1
    k.neg_()
    unpadded = [cache.clone() for cache in caches]
    out = step(8, caches) if graph is None else graph.replay() or out
    assert_same_bits(out[:3], step(3, unpadded))
    assert_same_bits(dict(enumerate(caches)), dict(enumerate(unpadded)))
    assert not out[3:].any()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"slots": torch.zeros(3, dtype=torch.int32)}, r"k has shape \(2, 1, 16\), but slots and k_cache need"),
        ({"v": torch.ones(2, 1, 8)}, r"v has shape \(2, 1, 8\)"),
        ({"v": None}, "v is a NoneType"),
        ({"v_cache": torch.zeros(3, 1, 4, 16)}, "only their last dimensions may differ"),
        ({"v_scale": 2.0}, "v_scale is given, but v_cache is torch.float32"),
    ],
)
def test_a_bad_write_changes_nothing(changes, words):
    k, cache = torch.ones(2, 1, 16), torch.zeros(2, 1, 4, 16)
    with pytest.raises((TypeError, ValueError), match=words):
        tilewise.write_cache(**{"k": k, "v": k, "k_cache": cache, "v_cache": cache, "slots": torch.arange(2)} | changes)
    assert not cache.any()
