"""The dense call: shapes, dtypes and score options, forward and backward."""

import pytest
import torch

from tests.support.backends import AUTOMATIC, CPU, CUDA, Backend
from tests.support.caches import check_cached, filled_cache
from tests.support.memory import assert_same_bits
from tests.support.oracle import check_dense, check_packed, results_of
from tilewise._reference import largest_error, reference_attention


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 130), (17, 1), (128, 128), (129, 127), (65, 200), (200, 65)])
def test_lengths_round_tile_edges(backend, queries, keys, causal):
    check_dense(backend, *backend.qkv(queries, keys, heads=backend.size(1, 3)), causal=causal)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_more_tiles_than_the_gpu_has_multiprocessors(backend, dim, causal):
    backend.require("gpu")
    check_dense(backend, *backend.qkv(1100, 1300, batch=3, heads=8, kv_heads=4, dim=dim), causal=causal)


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 5, 1), (5, 0, 1), (0, 0, 1), (5, 5, 0)])
def test_empty_tensors(backend, queries, keys, batch):
    found = check_dense(backend, *backend.qkv(queries, keys, batch=batch), causal=True)
    assert (found["out"] == 0).all()
    assert found["lse"].isneginf().all()


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 64), (torch.float16, 128), (torch.float32, 64)], ids=str)
def test_dtypes(backend, dtype, dim):
    if dtype == torch.float32:
        backend.require("fp32")
    check_dense(backend, *backend.qkv(backend.size(70, 700), dim=dim, dtype=dtype), causal=True)


@pytest.mark.parametrize(("dim", "needs"), [(1, ["unaligned"]), (256, []), (512, ["head dim over 256"])], ids=str)
def test_smallest_and_largest_head_dims(backend, dim, needs):
    backend.require(*needs)
    check_dense(backend, *backend.qkv(40, 70, heads=1, dim=dim), causal=True)


@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 1), (6, 2)])
def test_grouped_heads(backend, heads, kv_heads):
    qkv = backend.qkv(backend.size(20, 300), batch=backend.size(1, 2), heads=heads, kv_heads=kv_heads)
    check_dense(backend, *qkv, causal=True, through_lse=True)


@pytest.mark.parametrize("queries", [1, 3, 16, 17])
def test_few_queries_without_a_gradient(backend, queries):
    qkv = backend.qkv(queries, backend.size(300, 5000), heads=4, kv_heads=2)
    check_dense(backend, *qkv, causal=True, backward=False)


@pytest.mark.parametrize("scale", [0.5, 0.0, -0.2])
def test_scale_of_any_sign(backend, scale):
    check_dense(backend, *backend.qkv(70, 150, heads=1), scale=scale, causal=True)


def test_output_is_the_same_with_and_without_statistics(backend):
    q, k, v = backend.qkv(70, 150)
    bare = backend.attention(q, k, v, causal=True)
    assert_same_bits(backend.attention(q, k, v, causal=True, return_lse=True)[0], bare)
    assert_same_bits(backend.attention(q.requires_grad_(), k, v, causal=True), bare)


def test_log_sum_exp_is_far_more_accurate_than_the_inputs(backend):
    q, k, v = backend.qkv(70, 150)
    lse = backend.attention(q, k, v, causal=True, return_lse=True)[1]
    assert largest_error(lse, reference_attention(q, k, v, causal=True)[1]) < 1e-4


def _score_options(backend, heads):
    return {
        "softcap": 3.0,
        "alibi_slopes": torch.rand(heads, device=backend.device) / 4,
        "sinks": 2 * backend.normal(heads, dtype=torch.float32),
    }


@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "sinks"])
def test_each_score_option(backend, name):
    option = {name: _score_options(backend, 2)[name]}
    check_dense(backend, *backend.qkv(*backend.size((70, 140), (300, 450))), **option, through_lse=True)


@pytest.mark.parametrize(("queries", "keys", "causal"), [(70, 140, False), (140, 70, True)])
def test_score_options_together(backend, queries, keys, causal):
    options = _score_options(backend, 2) | {"alibi_slopes": torch.rand(2, 2, device=backend.device) / 4}
    qkv = backend.qkv(queries, keys, batch=2, kv_heads=1)
    check_dense(backend, *qkv, **options, causal=causal, window=(50, 9), through_lse=True)


def test_a_sink_of_minus_infinity_is_no_sink(backend):
    q, k, v = backend.qkv(40, 20)
    d_out, sinks = torch.randn_like(q), torch.full((2,), -torch.inf, device=backend.device)
    found = results_of(backend.attention, q, k, v, d_out, causal=True, sinks=sinks)
    assert (found.pop("dsinks") == 0).all()
    torch.testing.assert_close(found, results_of(backend.attention, q, k, v, d_out, causal=True), atol=0.02, rtol=0.02)


@pytest.mark.parametrize("shape", [(2, 2, 40, 70), (2, 1, 1, 70), (40, 70), (2, 40, 1)], ids=str)
def test_mask_and_bias_broadcast(backend, shape):
    mask, bias = torch.rand(shape, device=backend.device) < 0.7, backend.normal(*shape)
    check_dense(backend, *backend.qkv(40, 70, batch=2, kv_heads=1), mask=mask, bias=bias, causal=len(shape) == 2)


@pytest.mark.parametrize("keys", [49, 70, 150], ids=["one tile", "sequences apart", "too many keys for that"])
def test_gradient_of_a_bias_that_many_windows_share(backend, keys):
    q, k, v = backend.qkv(49, keys, batch=backend.size(3, 300), dim=32)
    check_dense(backend, q, k, v, bias=backend.normal(1, 2, 49, keys))


@pytest.mark.parametrize("shared", [False, True])
def test_options_of_windows_that_fit_one_tile(shared):
    """Enough windows that a program takes several, and the last program fewer."""
    backend = Backend("triton", AUTOMATIC.device)
    windows = backend.size(9, 601) if shared else 2
    q, k, v = backend.qkv(20, 33, batch=windows, dim=24, v_dim=40)
    bias = backend.normal(2, 33, 20).mT if shared else backend.normal(windows, 2, 20, 33)
    check_dense(backend, q, k, v, bias=bias, causal=True, dropout_p=0.2, through_lse=True, **_score_options(backend, 2))


def test_padding_mask_that_hides_whole_blocks(backend):
    keys = torch.arange(400, device=backend.device)
    mask = torch.stack([keys < 100, keys >= 290, (keys < 3) | (keys > 390), keys < 0])[:, None, None]
    check_dense(backend, *backend.qkv(30, 400, batch=4, heads=1), mask=mask)


@pytest.mark.parametrize("lowest", [False, True], ids=["minus infinity", "lowest finite"])
def test_bias_that_stands_in_for_a_mask(backend, lowest):
    bias = backend.normal(1, 2, 40, 200)
    bias[..., :150] = torch.finfo(bias.dtype).min if lowest else -torch.inf
    if not lowest:
        bias[:, :, 7] = -torch.inf
    check_dense(backend, *backend.qkv(40, 200), bias=bias)


@pytest.mark.parametrize("window", [None, (100, 0)], ids=str)
@pytest.mark.parametrize("first_changed", [1, 77, 128, 199])
def test_future_keys_change_no_earlier_row(backend, first_changed, window):
    q, k, v = backend.qkv(backend.size(200, 1000), heads=1)
    before = backend.attention(q, k, v, causal=True, window=window, return_lse=True)
    # So large that later rows of the same tile overflow an optimistic maximum.
    k[:, :, first_changed:] *= 200
    v[:, :, first_changed:] *= -200
    after = backend.attention(q, k, v, causal=True, window=window, return_lse=True)
    for found, wanted in zip(after, before, strict=True):
        assert_same_bits(found[:, :, :first_changed], wanted[:, :, :first_changed])
    assert not torch.equal(after[0], before[0])


@pytest.mark.gpu
def test_float32_follows_the_tf32_setting(monkeypatch):
    backend = Backend("triton", CUDA)
    q, k, v = backend.qkv(300, dtype=torch.float32)
    exact = reference_attention(q, k, v)[0]
    errors = []
    for precision in ("ieee", "tf32", "ieee"):
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors.append(largest_error(backend.attention(q, k, v), exact))
    assert errors[0] == errors[2]
    check_dense(backend, q, k, v, backward=False)
    assert 10 * errors[0] < errors[1] < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 20])
def test_float32_roundings_do_not_pile_up_over_a_long_row(queries):
    """Even weights on values near 2. Added one by one, 1024 of them end up about 3e-6 off."""
    backend = Backend("triton", CUDA)
    q, k, v = backend.qkv(queries, 1024, dtype=torch.float32)
    q, v = q / 8, v + 2
    assert largest_error(backend.attention(q, k, v), reference_attention(q, k, v)[0]) < 1.6e-6


def test_float64_gradients_agree_with_finite_differences():
    backend = Backend("torch", CPU)
    q, k, v = backend.qkv(3, 5, kv_heads=1, dim=3, dtype=torch.float64)
    inputs = [x.requires_grad_() for x in (q, k, v, torch.randn(3, 5).double(), torch.randn(2).double())]

    def call(q, k, v, bias, sinks):
        return backend.attention(q, k, v, bias=bias, sinks=sinks, softcap=2.0, causal=True, return_lse=True)

    assert torch.autograd.gradcheck(call, inputs)


def test_torch_backend_over_several_tiles(device):
    backend = Backend("torch", device)
    qkv = backend.qkv(600, 1100, kv_heads=1, dim=16, dtype=torch.float32)
    bias = backend.normal(600, 1100, dtype=torch.float32)
    check_dense(backend, *qkv, window=(700, 30), bias=bias, dropout_p=0.1, **_score_options(backend, 2))


@pytest.mark.gpu
def test_torch_backend_runs_ragged_calls_on_the_gpu():
    backend = Backend("torch", CUDA)
    check_packed(backend, *backend.packed_qkv(100), backend.offsets([30, 0, 70]), causal=True)
    q, k, v = backend.qkv(2, batch=2)
    caches = (filled_cache(backend, [5, 40], 64) for _ in range(2))
    check_cached(backend, q, *caches, backend.indices([5, 40]), k=k, v=v)
