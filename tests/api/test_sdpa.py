"""`scaled_dot_product_attention` against torch's own, run in float64."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from tests.support.oracle import compare, results_of
from tilewise import _dispatch, _ops
from tilewise import scaled_dot_product_attention as sdpa


def normal(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_like_torch(q, k, v, mask=None, *, ours=sdpa, tolerance=2e-5, **options):
    """Compares the output, and the gradients of q, k, v and a float mask."""
    d_out = None

    def results(call, dtype):
        nonlocal d_out
        leaves = [
            x.detach().to(dtype).requires_grad_() for x in (q, k, v, mask) if x is not None and x.is_floating_point()
        ]
        out = call(*leaves[:3], leaves[3] if len(leaves) == 4 else mask, **options)
        d_out = torch.randn_like(out) if d_out is None else d_out.to(dtype)
        return [x.double() for x in (out, *torch.autograd.grad(out, leaves, d_out))]

    found = results(ours, q.dtype)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(
            found, results(F.scaled_dot_product_attention, torch.float64), atol=tolerance, rtol=tolerance
        )


@pytest.fixture
def calls(monkeypatch):
    """The tensors of each call that reaches the operator."""
    seen, attend = [], _ops.attend
    monkeypatch.setattr(_ops, "attend", lambda tensors, options: seen.append(tensors) or attend(tensors, options))
    return seen


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (70, 300), (300, 70), (1, 200)])
def test_grouped_heads_with_a_top_left_diagonal(device, queries, keys, is_causal):
    shapes = (2, 4, queries, 64), (2, 2, keys, 64), (2, 2, keys, 64), (2, 4, queries, 64)
    q, k, v, d_out = normal(*shapes, device=device, dtype=torch.bfloat16)
    found = results_of(sdpa, q, k, v, d_out, is_causal=is_causal, scale=0.2, enable_gqa=True)
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril() if is_causal else None
    compare(found, q, k, v, d_out, mask=mask, scale=0.2)


@pytest.mark.parametrize(("queries", "keys", "rows"), [(2, 5, [1, 1.5]), (5, 2, [1, 1.5, 1.5, 1.5, 1.5])])
def test_causal_rows_average_the_first_keys(device, queries, keys, rows):
    q, k = normal((1, 1, queries, 64), (1, 1, keys, 64), device=device, dtype=torch.bfloat16)
    v = torch.arange(1, keys + 1).to(k)[:, None].repeat(1, 1, 1, 64)
    assert sdpa(q.zero_(), k, v, is_causal=True)[0, 0, :, 0].tolist() == rows


def test_a_row_with_no_key_gives_zeros(device):
    q, k, v, d_out = normal(*[(1, 1, 32, 64)] * 4, device=device, dtype=torch.bfloat16)
    mask = torch.zeros(1, 1, 32, 32, dtype=torch.bool, device=device)
    mask[..., :4, :4] = True
    found = results_of(sdpa, q, k, v, d_out, attn_mask=mask)
    compare(found, q, k, v, d_out, mask=mask)
    assert not any(result[:, :, 4:].any() for result in found.values())


@pytest.mark.parametrize(
    ("q", "k", "v", "enable_gqa"),
    [
        ((), (), (), False),
        ((3,), (3,), (3,), False),
        ((3,), (), (1,), False),
        ((6,), (2,), (2,), True),
        ((), (2, 3), (2, 3), False),
        ((2, 3), (1, 3), (2, 1), False),
        ((2, 1), (2, 3), (2, 3), False),
        ((2, 3), (2, 1), (2, 1), False),
        ((2, 6), (2, 2), (2, 3), True),
        ((2, 4), (1, 4), (2, 2), True),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4), False),
        ((2, 3, 4), (2, 1, 2), (3, 2), True),
        ((2, 1, 3, 2), (2, 1, 2), (2, 2, 3, 1), False),
        ((0, 3, 2), (0, 3, 2), (0, 3, 2), False),
    ],
)
def test_leading_dimensions(q, k, v, enable_gqa):
    assert_like_torch(*normal((*q, 5, 8), (*k, 7, 8), (*v, 7, 6)), is_causal=True, enable_gqa=enable_gqa)


@pytest.mark.parametrize("boolean", [True, False])
@pytest.mark.parametrize(
    ("leading", "mask"),
    [
        ((), (5, 7)),
        ((4,), (4, 1, 7)),
        ((2, 4), (5, 7)),
        ((2, 4), (2, 1, 1, 7)),
        ((2, 4), (4, 5, 1)),
        *(((2, 3, 4), (batch, 3 // rows, heads, 5, 7)) for batch in (1, 2) for rows in (1, 3) for heads in (1, 4)),
    ],
)
def test_masks_broadcast_without_growing(calls, leading, mask, boolean):
    grouped = (*leading[:-1], 2) if leading else ()
    q, k, v, mask = normal((*leading, 5, 8), (*grouped, 7, 8), (*grouped, 7, 8), mask)
    assert_like_torch(q, k, v, mask > 0 if boolean else mask, enable_gqa=bool(leading))
    given = [tensors.mask if boolean else tensors.bias for tensors in calls]
    assert len({x.untyped_storage().data_ptr() for x in given}) == 1
    assert given[0].untyped_storage().nbytes() == mask.numel() * given[0].element_size()


def test_an_expanded_mask_and_strided_inputs_are_not_copied(calls):
    q, k, v = (x.transpose(-2, -3) for x in normal(*[(2, 3, 5, 4, 8)] * 3))
    mask = (torch.rand(2, 1, 1, 5, 5) > 0.3).expand(2, 3, 4, 5, 5)
    torch.testing.assert_close(sdpa(q, k, v, mask[0, 0]), F.scaled_dot_product_attention(q, k, v, mask[0, 0]))
    torch.testing.assert_close(sdpa(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask))
    assert [x.data_ptr() for x in calls[0][:3]] == [x.data_ptr() for x in (q, k, v)]
    assert [tensors.mask.data_ptr() for tensors in calls] == [mask.data_ptr()] * 2


def test_a_mask_and_is_causal_both_apply():
    q, k, v, mask = normal((1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8), (5, 7))
    wanted = F.scaled_dot_product_attention(q, k, v, (mask > 0).tril())
    torch.testing.assert_close(sdpa(q, k, v, mask > 0, is_causal=True), wanted)


@pytest.mark.parametrize(("make", "diagonal"), [(causal_upper_left, 0), (causal_lower_right, 2)])
def test_causal_bias(make, diagonal):
    q, k, v = normal((1, 2, 5, 8), (1, 2, 7, 8), (1, 2, 7, 8))
    wanted = F.scaled_dot_product_attention(q, k, v, torch.ones(5, 7, dtype=torch.bool).tril(diagonal))
    torch.testing.assert_close(sdpa(q, k, v, make(5, 7)), wanted)
    with pytest.raises(ValueError, match="attn_mask is a causal bias for"):
        sdpa(q, k, v, make(5, 8))


def test_dropout_zeroes_some_weights_and_scales_the_rest():
    zeros = torch.zeros(64, 64)
    out = sdpa(zeros, zeros, torch.eye(64), None, 0.5)
    assert out.unique().tolist() == [0, 1 / 32]
    assert 0.45 < (out == 0).float().mean() < 0.55


def test_autocast_takes_float32_inputs_and_mask():
    q, k, v, mask = normal(*[(2, 5, 8)] * 3, (5, 5))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(
            sdpa(q, k, v, mask), F.scaled_dot_product_attention(q, k, v, mask), atol=0.03, rtol=0
        )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("dtype", "dim", "cause"), [(torch.float64, 8, "float64"), (torch.float32, 520, "over 512")])
def test_a_call_without_a_kernel_warns_once(device, dtype, dim, cause, compiled):
    _dispatch.warn_once.cache_clear()
    torch.compiler.reset()
    ours = torch.compile(sdpa, fullgraph=True, backend="aot_eager") if compiled else sdpa
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (5, 5 if compiled else 6):
            assert_like_torch(
                *normal(*[(1, 2, length, dim)] * 3, device=device, dtype=dtype), ours=ours, tolerance=1e-4
            )
    (message,) = (str(warning.message) for warning in caught if "tilewise" in str(warning.message))
    assert cause in message


@pytest.mark.parametrize(("leading", "mask"), [((2, 4), (2, 1)), ((4,), ()), ((2, 3, 4), (2, 1, 4))])
def test_compiles_to_one_graph_for_every_length(leading, mask):
    torch.compiler.reset()
    compiled = torch.compile(sdpa, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (queries, keys) in enumerate([(5, 7), (11, 9)]):
        q, k, v, noise = normal((*leading, queries, 8), *[(*leading, keys, 8)] * 2, (*mask, queries, keys))
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            found = compiled(q, k, v, noise > 0, is_causal=True)
        torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v, (noise > 0).tril()))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"query": torch.zeros(8)}, ValueError, "query has shape"),
        ({"key": None}, TypeError, "key is a NoneType"),
        ({"value": torch.zeros(2, 4, 6, 8)}, ValueError, "as many positions as value"),
        ({"key": torch.zeros(2, 2, 5, 8), "value": torch.zeros(2, 2, 5, 8)}, ValueError, "enable_gqa=True"),
        ({"key": torch.zeros(2, 3, 5, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"attn_mask": torch.ones(5, 5, dtype=torch.int64)}, TypeError, "attn_mask is torch.int64"),
        ({"attn_mask": torch.ones(3, 5, 5)}, ValueError, "attn_mask has shape"),
        ({"dropout_p": 2}, ValueError, "dropout_p"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        sdpa(**dict.fromkeys(("query", "key", "value"), torch.zeros(2, 4, 5, 8)) | change)


@pytest.mark.parametrize("batch", [(), (2,), (2, 2, 2)])
def test_the_output_is_contiguous_at_other_ranks_than_four(device, batch):
    x = torch.randn(20, *batch, 64, device=device).bfloat16().movedim(0, -2)
    out = sdpa(x, x, x)
    assert out.is_contiguous()
    assert torch.equal(out, sdpa(*[x.contiguous()] * 3))
