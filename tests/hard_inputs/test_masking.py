"""Diagonals, windows, and rows or whole tiles that see no key."""

import pytest
import torch

from tests.support.oracle import check_dense, check_packed, compare, results_of
from tilewise import _dispatch, _ops
from tilewise._kernels.shared import listing
from tilewise._problem import Options, Tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_mask_with_rows_that_are_all_false(backend, dtype):
    """https://github.com/pytorch/pytorch/issues/103963"""
    backend.require(*["fp32"] * (dtype == torch.float32))
    mask = torch.zeros(1, 1, 8, 8, dtype=torch.bool, device=backend.device)
    mask[..., :4, :4] = True
    found = check_dense(backend, *backend.qkv(8, heads=1, dim=8, dtype=dtype), mask=mask)
    for name in ("out", "dq", "dk", "dv"):
        assert (found[name][:, :, 4:] == 0).all(), name


@pytest.mark.parametrize(
    ("queries", "keys", "bottom_right", "top_left"),
    [(2, 5, [2.5, 3], [1, 1.5]), (5, 2, [0, 0, 0, 1, 1.5], [1, 1.5, 1.5, 1.5, 1.5])],
)
def test_causal_corner_of_a_non_square_problem(backend, queries, keys, bottom_right, top_left):
    """https://github.com/Dao-AILab/flash-attention/issues/282"""
    q, k, v = backend.qkv(queries, keys, heads=1, dtype=torch.float16)
    q.zero_()
    v[:] = torch.arange(1, keys + 1, device=backend.device)[:, None]
    assert backend.attention(q, k, v, causal=True)[0, 0].T.tolist() == [bottom_right] * 64
    # The corner that torch's `is_causal` means.
    out, _ = _ops.attend(Tensors(q, k, v), Options(causal=True, top_left=True, backend=backend.name))
    assert out[0, 0].T.tolist() == [top_left] * 64


@pytest.mark.parametrize(("queries", "keys"), [(150, 290), (290, 150)])
def test_top_left_diagonal_over_several_blocks(backend, queries, keys):
    q, k, v = (x.requires_grad_() for x in backend.qkv(queries, keys, heads=1))
    out, _ = _ops.attend(Tensors(q, k, v), Options(causal=True, top_left=True, backend=backend.name, stat_planes=3))
    d_out = torch.randn_like(out)
    found = dict(zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, (q, k, v), d_out)), strict=True))
    compare(found, q, k, v, d_out, mask=torch.ones(queries, keys, dtype=torch.bool, device=backend.device).tril())


def test_backward_is_not_causal_when_the_forward_is_not(backend):
    """https://github.com/triton-lang/triton/issues/4541"""
    q, k, v = backend.qkv(128, dtype=torch.float16)
    d_out = torch.randn_like(q)
    d_out[:, :, 1:] = 0
    assert check_dense(backend, q, k, v, d_out=d_out, scale=0.5)["dv"][:, :, 1:].any()


@pytest.mark.parametrize("shift", [-129, -1, 1, 63, 191])
def test_diagonal_that_is_not_on_a_block_edge(backend, shift):
    queries = backend.size(140, 777)
    check_dense(backend, *backend.qkv(queries, queries + shift, heads=1), causal=True)


@pytest.mark.parametrize(
    "window", [(0, 0), (1, 0), (127, 0), (129, 65), (None, 70), (5, None), (2**40, 2**40)], ids=str
)
@pytest.mark.parametrize("more_keys", [False, True])
def test_window_that_is_not_on_a_block_edge(backend, window, more_keys):
    short, long = backend.size((135, 270), (700, 1111))
    check_dense(backend, *backend.qkv(*((short, long) if more_keys else (long, short)), heads=1), window=window)


def test_tiles_with_no_keys(backend):
    """A loader that always fills one block of keys would wait for ever here."""
    queries = backend.size(450, 5000)
    found = check_dense(backend, *backend.qkv(queries, 10, heads=backend.size(1, 16)), causal=True, through_lse=True)
    assert (found["out"][:, :, :-10] == 0).all()
    assert (found["dq"][:, :, :-10] == 0).all()


def test_keys_that_no_query_sees(backend):
    found = check_dense(backend, *backend.qkv(20, backend.size(450, 5000), heads=backend.size(1, 16)), window=(10, 0))
    assert (found["dk"][:, :, :-30] == 0).all()
    assert (found["dv"][:, :, :-30] == 0).all()


def test_packed_tiles_with_no_keys_between_tiles_with_some(backend):
    queries, keys = ([200, 30, 140] * backend.size(1, 20), [0, 40, 0] * backend.size(1, 20))
    qkv = backend.packed_qkv(sum(queries), sum(keys), heads=backend.size(1, 8))
    check_packed(backend, *qkv, backend.offsets(queries), backend.offsets(keys))


@pytest.mark.parametrize("mirrored", [False, True], ids=["no queries", "no keys"])
def test_packed_sequence_with_one_side_empty(backend, mirrored):
    """https://github.com/Dao-AILab/flash-attention/issues/2562"""
    offsets = [[0, 0, 30, 48, 48], [0, 50, 90, 110, 160]][:: -1 if mirrored else 1]
    qkv = backend.packed_qkv(offsets[0][-1], offsets[1][-1], heads=backend.size(2, 4), kv_heads=1, dim=256)
    found = check_packed(backend, *qkv, *map(backend.indices, offsets))
    for name in ("out", "dq") if mirrored else ("dk", "dv"):
        assert (found[name][:50] == 0).all(), name
        assert (found[name][110:] == 0).all(), name


def test_packed_tensors_longer_than_the_last_offset(backend):
    """https://github.com/Dao-AILab/flash-attention/pull/2324"""
    found = check_packed(backend, *backend.packed_qkv(50), backend.indices([0, 16, 48]))
    for name in ("out", "dq", "dk", "dv"):
        assert (found[name][48:] == 0).all(), name


@pytest.mark.parametrize("by_row", [False, True])
def test_hopper_reads_no_block_that_a_mask_hides(backend, by_row):
    if backend.name != "hopper":
        pytest.skip("the other backends pass over hidden blocks only at the ends")
    q, k, v = backend.qkv(200, 600, heads=1, dim=128)
    mask = torch.rand(200 if by_row else 1, 600, device=backend.device) < 0.9
    mask[:, 128:384] = False
    poisoned = [x.clone().index_fill_(2, torch.arange(128, 384, device=backend.device), torch.nan) for x in (k, v)]
    d_out = backend.normal(*q.shape)
    compare(results_of(backend.attention, q, *poisoned, d_out, mask=mask), q, k, v, d_out, mask=mask)


def test_a_mask_too_large_for_bits(backend, monkeypatch):
    monkeypatch.setattr(listing, "_has_room_for_bits", lambda words, q: False)
    monkeypatch.setattr(_dispatch, "_plans", {})
    mask = torch.rand(150, 300, device=backend.device) < 0.7
    mask[:, :128] = True
    check_dense(backend, *backend.qkv(150, 300, heads=1, dim=128), mask=mask, causal=True)
