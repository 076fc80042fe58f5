"""A tree of drafts in one call."""

import random

import pytest
import torch

import tilewise
from tests.support.caches import check_cached, filled_cache, paged, paths_of, rotary_tables
from tests.support.graphs import captured
from tests.support.memory import assert_same_bits


def random_tree(drafts, seed=0):
    choices = random.Random(seed)
    return [choices.randint(max(draft - 5, -1), draft - 1) for draft in range(drafts)]


def test_a_window_is_measured_from_a_drafts_depth(backend):
    """https://github.com/sgl-project/sglang/pull/39287"""
    q, k, v = backend.qkv(7, 207, heads=1, dim=16, dtype=torch.float16)
    v = torch.arange(207, device=backend.device).half()[:, None].expand_as(v).contiguous()
    out = backend.cached_attention(0 * q, k, v, 207, parents=backend.indices([[-1, 0, 0, 0, 1, 1, 4]]), window=(4, 0))
    wanted = torch.tensor([198, 199, 199.2, 199.4, 200.4, 200.6, 202]).half()
    assert out[0, 0, :, 0].tolist() == wanted.tolist()


def test_each_draft_matches_plain_decoding_along_its_path(backend):
    parents, (q, k, v) = random_tree(70), backend.qkv(70, dim=32)
    caches = [filled_cache(backend, [200], 272, dim=32) for _ in range(2)]
    tables = tuple(table.bfloat16().float() for table in rotary_tables(272, 16, backend.device))
    options = {"window": (30, 0), "alibi_slopes": torch.tensor([0.1, 0.02], device=backend.device), "rotary": tables}
    tree = check_cached(backend, q, *caches, 200, k=k, v=v, parents=backend.indices([parents]), **options)["out"]
    for path in paths_of(parents)[::9]:
        new = {"k": k[:, :, path], "v": v[:, :, path]}
        chain = tilewise.cached_attention(q[:, :, path], *caches, 200, **new, **options, backend="torch")
        torch.testing.assert_close(tree[:, :, path[-1]], chain[:, :, -1], atol=0.02, rtol=0.02)


def test_a_first_draft_at_the_end_of_a_block_is_hidden_from_other_roots(backend):
    caches = [filled_cache(backend, [130], 160) for _ in range(2)]
    check_cached(backend, backend.normal(1, 2, 3, 64), *caches, 130, parents=backend.indices([[-1, -1, 1]]))


def test_with_fewer_keys_than_drafts_a_draft_before_the_sequence_sees_nothing(backend):
    q, k, v = backend.qkv(6, 2)
    out = backend.cached_attention(q, k, v, 2, parents=backend.indices([[-1, 0, 1, 2, 3, -1]]), chunk=2)
    assert_same_bits(out[:, :, 4], v[:, :, 0])
    assert not out[:, :, [0, 1, 2, 3, 5]].any()


def test_a_parent_that_is_no_earlier_draft_makes_a_root(backend):
    q, k, v = backend.qkv(5, 40)
    wrong, right = ([[0, 2**31 - 1, 1, 4, -(2**31)]], [[-1, -1, 1, -1, -1]])
    assert_same_bits(*(backend.cached_attention(q, k, v, 40, parents=backend.indices(x)) for x in (wrong, right)))


def test_pages_behind_the_window_may_hold_nan(backend):
    k_cache, v_cache = (filled_cache(backend, [90], 96) for _ in range(2))
    q, options = backend.normal(1, 4, 6, 64), {"parents": backend.indices([random_tree(6)]), "window": (20, 0)}
    clean = check_cached(backend, q, k_cache, v_cache, 90, **options)["out"]
    k_cache[:, :, :64], v_cache[:, :, :64] = torch.nan, torch.nan
    *pools, table = paged(k_cache, v_cache, 16)
    torch.testing.assert_close(backend.cached_attention(q, *pools, 90, block_table=table, **options), clean)


@pytest.mark.gpu
def test_one_graph_serves_any_tree(backend):
    (q, k, v), parents, lengths = backend.qkv(32, 500), backend.indices([random_tree(32)]), backend.indices([500])
    graph, out = captured(lambda: backend.cached_attention(q, k, v, lengths, parents=parents))
    parents.copy_(backend.indices([random_tree(32, seed=1)]))
    lengths.fill_(333)
    graph.replay()
    assert_same_bits(out, backend.cached_attention(q, k, v, lengths, parents=parents))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"causal": False}, "parents says which"),
        ({"parents": torch.zeros(2, 4, dtype=torch.int32)}, r"parents has shape \(2, 4\)"),
        ({"k": torch.zeros(2, 1, 2, 16), "v": torch.zeros(2, 1, 2, 16)}, "parents needs a new key for each query"),
    ],
)
def test_what_is_refused(options, words):
    q, cache = torch.ones(2, 1, 3, 16), torch.ones(2, 1, 8, 16)
    with pytest.raises(ValueError, match=words):
        tilewise.cached_attention(q, cache, cache, 4, **{"parents": torch.zeros(2, 3, dtype=torch.int32)} | options)
    assert (cache == 1).all()
