"""Joining attention over disjoint keys."""

import pytest
import torch

import tilewise
from tests.support.memory import assert_same_bits
from tests.support.oracle import compare, results_of
from tilewise._reference import reference_attention


def test_parts_give_the_whole_and_its_gradients(backend):
    q, k, v = backend.qkv(30, 150, kv_heads=1)
    d_out, d_lse = torch.randn_like(q), backend.normal(1, 2, 30, dtype=torch.float32)

    def in_parts(q, k, v, sinks):
        early = backend.attention(q, k[:, :, :70], v[:, :, :70], sinks=sinks, return_lse=True)
        none = backend.attention(q, k[:, :, :0], v[:, :, :0], return_lse=True)
        middle = backend.attention(q, k[:, :, 70:120], v[:, :, 70:120], return_lse=True)
        late = backend.attention(q, k[:, :, 120:], v[:, :, 120:], causal=True, return_lse=True)
        return tilewise.merge_attention([early, none, middle, late])

    sinks = backend.normal(2, dtype=torch.float32)
    compare(results_of(in_parts, q, k, v, d_out, d_lse, sinks=sinks), q, k, v, d_out, d_lse, causal=True, sinks=sinks)


def test_packed_parts():
    q, k, v = (torch.randn(1, 3, 10, 8, dtype=torch.float64) for _ in range(3))
    parts = [reference_attention(q, k[:, :, keys], v[:, :, keys]) for keys in (slice(4), slice(4, 10))]
    out, lse = tilewise.merge_attention([(out[0].transpose(0, 1), lse[0]) for out, lse in parts])
    torch.testing.assert_close((out.transpose(0, 1)[None], lse[None]), reference_attention(q, k, v))


def test_rows_that_no_part_saw_stay_zero_with_finite_gradients():
    out, lse = torch.zeros(1, 1, 2, 4, requires_grad=True), torch.full((1, 1, 2), -torch.inf, requires_grad=True)
    merged, merged_lse = tilewise.merge_attention([(out, lse), (out, lse)])
    assert (merged == 0).all()
    assert merged_lse.isneginf().all()
    upstream = torch.ones_like(merged), torch.ones_like(merged_lse)
    assert all((gradient == 0).all() for gradient in torch.autograd.grad((merged, merged_lse), (out, lse), upstream))


@pytest.mark.parametrize("no_keys", [-torch.inf, torch.inf])
@pytest.mark.parametrize("packed", [False, True])
def test_a_part_that_saw_no_key_in_a_row_is_not_read_there(no_keys, packed):
    out, lse = (torch.randn(3, 2, 4), torch.randn(2, 3)) if packed else (torch.randn(1, 2, 3, 4), torch.randn(1, 2, 3))
    leaves = [x.requires_grad_() for x in (torch.full_like(out, torch.nan), torch.full_like(lse, no_keys), out, lse)]
    merged = tilewise.merge_attention([leaves[:2], leaves[2:]])
    torch.testing.assert_close(merged, (out, lse), rtol=0, atol=0)
    gradients = torch.autograd.grad(merged[0].sum() + merged[1].sum(), leaves)
    torch.testing.assert_close(
        gradients, [torch.full_like(x, wanted) for x, wanted in zip(leaves, (0, 0, 1, 1), strict=True)]
    )
    alone, alone_lse = tilewise.merge_attention([leaves[:2]])
    assert (alone == 0).all()
    assert alone_lse.isneginf().all()


@pytest.mark.parametrize("level", [0.0, 1e9, -1e9])
def test_equal_parts_weigh_the_same_at_any_level(level):
    lse = torch.full((1, 1, 1), level)
    merged, _ = tilewise.merge_attention([(torch.full((1, 1, 1, 2), value), lse) for value in (1.0, 3.0)])
    assert (merged == 2).all()


def test_one_part_is_returned_as_it_is():
    out, lse = torch.randn(2, 3, 5, 8).bfloat16(), torch.randn(2, 3, 5)
    for found, wanted in zip(tilewise.merge_attention([(out, lse)]), (out, lse), strict=True):
        assert_same_bits(found, wanted)
