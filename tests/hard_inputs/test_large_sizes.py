"""Offsets past 32 bits, grids past 65,535, and a million keys."""

import contextlib

import pytest
import torch
from filelock import FileLock

from tests.support.caches import check_cached
from tests.support.memory import assert_same_bits
from tests.support.oracle import check_dense, check_packed, compare, results_of


@pytest.fixture(autouse=True)
def _few_at_a_time(request, tmp_path_factory):
    """Each of these holds up to 10 GB, so among parallel workers only three run at once."""
    worker = getattr(request.config, "workerinput", {}).get("workerid")
    if worker is None:
        turn = contextlib.nullcontext()
    else:
        turn = FileLock(tmp_path_factory.getbasetemp().parent / f"large-{int(worker.removeprefix('gw')) % 3}.lock")
    with turn:
        yield
        torch.cuda.empty_cache()


def _untouched(backend, elements):
    """On the CPU, pages that are never written take no memory."""
    try:
        return torch.empty(elements, dtype=torch.float16, device=backend.device)
    except RuntimeError as error:
        pytest.skip(f"no room for {elements} elements: {error}")


@pytest.mark.parametrize("packed", [False, True])
def test_token_index_times_stride_passes_32_bits(backend, packed):
    """https://github.com/thu-ml/SageAttention/issues/386"""
    tokens, stride = backend.size((144, 2**24), (2304, 2**20))
    buffer = _untouched(backend, tokens * stride).view(tokens, 1, stride)
    buffer[..., :192] = backend.normal(tokens, 1, 192)
    qkv = buffer[..., :192].split(64, 2)
    if packed:
        check_packed(backend, *qkv, backend.indices([0, 2**31 // stride, tokens]))
    else:
        q, k, v = (x.transpose(0, 1)[None] for x in qkv)
        check_dense(backend, q, k, v)
        check_dense(backend, q[:, :, -1:], k, v, backward=False)


@pytest.mark.parametrize("paged", [False, True])
def test_cache_row_times_stride_passes_32_bits(backend, paged):
    """https://github.com/Dao-AILab/flash-attention/issues/772"""
    buffer = _untouched(backend, 2**32 + 2048)
    caches = [buffer.as_strided((5, 1, 16, 64), (2**30, 64, 64, 1), start).zero_() for start in (0, 1024)]
    q, k, v = backend.qkv(3, batch=4, heads=1, dtype=torch.float16)
    rows = backend.indices([1, 2, 3, 4])
    check_cached(backend, q, *caches, 0, k=k, v=v, **{"block_table": rows[:, None]} if paged else {"cache_rows": rows})
    for cache, tokens in zip(caches, (k, v), strict=True):
        assert_same_bits(cache[1:, :, :3], tokens)
        assert not cache[0].any()


@pytest.mark.gpu
def test_output_of_more_than_2_to_the_31_elements(backend):
    q = torch.empty(33, 64, 8192, 128, dtype=backend.half, device=backend.device).normal_()
    _, k, v = backend.qkv(1, 100, batch=33, heads=1, dim=128)
    out, lse = backend.attention(q, k, v, return_lse=True)
    for part in ((slice(0, 1), slice(0, 1)), (slice(32, 33), slice(63, 64))):
        compare({"out": out[part], "lse": lse[part]}, q[part], k[part[0]], v[part[0]])


@pytest.mark.parametrize("call", ["heads", "batch", "packed", "decode"])
def test_more_than_65535_heads_or_sequences(backend, call):
    """https://github.com/pytorch/pytorch/issues/142228"""
    if backend.simulated:
        pytest.skip("too many programs to simulate")
    count = backend.size(4096, 65_536)
    if call == "heads":
        dtype = torch.float32 if backend.takes("fp32") else torch.float16
        check_dense(backend, *backend.qkv(10, heads=count, dim=16, dtype=dtype))
    elif call == "batch":
        check_dense(backend, *backend.qkv(4, batch=count, heads=1, dim=16, dtype=torch.float16))
    elif call == "packed":
        lengths = [16] * backend.size(count, 80_000)
        qkv = backend.packed_qkv(sum(lengths), heads=1, dim=16, dtype=torch.float16)
        check_packed(backend, *qkv, backend.offsets(lengths))
    else:
        splits = 2
        qkv = backend.qkv(1, 20, batch=count, heads=1, dim=16, dtype=torch.float16)
        check_cached(backend, *qkv, backend.indices(torch.randint(21, (count,))), splits=splits)


@pytest.mark.gpu
def test_one_million_keys_for_a_few_queries(backend):
    q, k, v = backend.qkv(32, 1_000_003, heads=1)
    # Sharp weights make each row depend on a few keys, wherever they lie.
    check_dense(backend, 4 * q, k, v, causal=True)
    check_dense(backend, 4 * q[:, :, :1], k, v, backward=False)


@pytest.mark.gpu
def test_one_million_causal_tokens(backend):
    q, k, v = backend.qkv(1_000_003, heads=1)
    found = results_of(backend.attention, q.mul_(4), k, v, causal=True, return_lse=True)
    for row in (0, 65_536, 524_289, 1_000_002):
        one, seen = slice(row, row + 1), slice(row + 1)
        compare({name: x[:, :, one] for name, x in found.items()}, q[:, :, one], k[:, :, seen], v[:, :, seen])
