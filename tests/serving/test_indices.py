"""Attention to the keys that each query chooses."""

import pytest
import torch

import tilewise
from tests.support.caches import check_cached, filled_cache, paged
from tests.support.graphs import captured
from tests.support.memory import assert_same_bits
from tests.support.oracle import check_dense, results_of


def drawn(backend, *shape, keys):
    return torch.randint(-3, keys + 3, shape, dtype=torch.int32, device=backend.device)


def test_each_query_averages_the_values_that_it_names(backend):
    backend.require("indices")
    q, k, v = backend.qkv(4, 8, heads=1, dim=16)
    v = torch.arange(8, device=backend.device).to(v.dtype)[:, None].expand_as(v)
    indices = backend.indices([[1, 3, -1], [7, 7, 1], [-1, 8, -(2**31)], [2**31 - 1, 6, 0]])[None, None]
    out, lse = backend.attention(0 * q, k, v, indices=indices, return_lse=True)
    assert out[0, 0, :, 0].tolist() == [2, 5, 0, 3]
    torch.testing.assert_close(lse[0, 0].exp().cpu(), torch.tensor([2.0, 3, 0, 2]))


@pytest.mark.parametrize(("dim", "v_dim", "heads", "kv_heads"), [(64, 64, 6, 2), (576, 512, 3, 1), (24, 40, 130, 1)])
def test_gradients(backend, dim, v_dim, heads, kv_heads):
    backend.require("indices")
    queries = backend.size(3, 150)
    q, k, v = backend.qkv(queries, 200, batch=2, heads=heads, kv_heads=kv_heads, dim=dim, v_dim=v_dim)
    v = k[..., :v_dim] if dim > 512 else v
    check_dense(backend, q, k, v, indices=drawn(backend, 2, kv_heads, queries, 70, keys=200), through_lse=True)


def test_pages_that_no_index_names_may_hold_nan(backend):
    k_cache, v_cache = (filled_cache(backend, [96, 96], 96) for _ in range(2))
    k_cache[:, :, 16:64], v_cache[:, :, 16:64] = torch.nan, torch.nan
    indices = drawn(backend, 2, 2, 2, 40, keys=96)
    indices[(indices >= 16) & (indices < 64)] = -1
    *pools, table = paged(k_cache, v_cache, 16)
    check_cached(backend, backend.normal(2, 4, 2, 64), *pools, 96, block_table=table, indices=indices)


def test_pages_behind_the_window_may_hold_nan_though_an_index_names_them(backend):
    (k_cache, v_cache), q = (filled_cache(backend, [96], 96) for _ in range(2)), backend.normal(1, 4, 2, 64)
    options = {"indices": drawn(backend, 1, 2, 2, 80, keys=96), "window": (20, 0)}
    clean = check_cached(backend, q, k_cache, v_cache, 96, **options)
    k_cache[:, :, :74], v_cache[:, :, :74] = torch.nan, torch.nan
    assert_same_bits(backend.cached_attention(q, k_cache, v_cache, 96, **options), clean["out"])


def test_deterministic_gradients_repeat_or_are_refused(backend):
    backend.require("indices")
    qkv, indices = backend.qkv(5, 9), drawn(backend, 1, 2, 5, 30, keys=9)

    def gradients():
        return results_of(backend.attention, *qkv, qkv[0], indices=indices, deterministic=True)

    if backend.name == "torch":
        assert_same_bits(gradients(), gradients())
    else:
        with pytest.raises(ValueError, match="does not take deterministic"):
            gradients()


def test_compiled(device):
    q, k = torch.randn(1, 4, 5, 576, device=device), torch.randn(1, 1, 9, 576, device=device)
    indices = torch.randint(9, (1, 1, 5, 4), dtype=torch.int32, device=device)

    def attend(q, k):
        return tilewise.attention(q, k, k[..., :512], indices=indices)

    def gradients(call):
        leaves = [x.clone().requires_grad_() for x in (q, k)]
        return torch.autograd.grad(call(*leaves).square().sum(), leaves)

    torch.testing.assert_close(gradients(torch.compile(attend, fullgraph=True, backend="aot_eager")), gradients(attend))


@pytest.mark.gpu
def test_one_graph_serves_any_indices(backend):
    backend.require("indices")
    (q, k, v), indices = backend.qkv(3, 200), drawn(backend, 1, 2, 3, 70, keys=200)
    graph, out = captured(lambda: backend.attention(q, k, v, indices=indices))
    indices.copy_(drawn(backend, *indices.shape, keys=400))
    graph.replay()
    assert_same_bits(out, backend.attention(q, k, v, indices=indices))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"indices": torch.zeros(1, 2, 3, 4, dtype=torch.int64)}, "indices is torch.int64"),
        ({"indices": torch.zeros(1, 4, 3, 4, dtype=torch.int32)}, r"indices has shape \(1, 4, 3, 4\)"),
        ({"mask": torch.ones(3, 3, dtype=torch.bool)}, "indices and mask"),
        ({"dropout_p": 0.5}, "indices and dropout_p"),
    ],
)
def test_what_is_refused(options, words):
    q, k = torch.ones(1, 4, 3, 16), torch.ones(1, 2, 3, 16)
    with pytest.raises((TypeError, ValueError), match=words):
        tilewise.attention(q, k, k, **{"indices": torch.zeros(1, 2, 3, 4, dtype=torch.int32)} | options)
