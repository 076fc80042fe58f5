"""Attention with both products in FP8."""

import itertools

import pytest
import torch

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.fp8 import E4M3, E5M2
from tests.support.fp8_fast import assert_close_to_exact, check_fast, quantized, relative_error, rounded_by_head
from tests.support.memory import assert_same_bits, dirty_allocator
from tilewise._reference import reference_attention

on_hopper = pytest.mark.hopper
every_dim = pytest.mark.parametrize("dim", [64, 128, 256])


def _uneven(x):
    """Neighbouring blocks and heads differ in size, so that a scale from the wrong one shows."""
    sizes = 0.5 + torch.rand(*x.shape[:2], -(-x.shape[2] // 128), 1, device=x.device)
    return (x * sizes.repeat_interleave(128, 2)[:, :, : x.shape[2]]).to(x.dtype)


def _inputs(queries, keys=None, **sizes):
    return quantized(*map(_uneven, AUTOMATIC.qkv(queries, keys, **sizes)))


@on_hopper
@every_dim
@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(300, 300, True), (130, 2317, False), (1, 400, True), (400, 70, True)]
)
def test_scaled_inputs(dim, queries, keys, causal):
    qkv, scales = _inputs(queries, keys, batch=2, heads=4, kv_heads=2, dim=dim)
    check_fast(*qkv, **scales, causal=causal)


@on_hopper
def test_many_tiles_give_the_same_bits_with_and_without_the_log_sum_exp():
    qkv, scales = _inputs(AUTOMATIC.size(1300, 2500), heads=AUTOMATIC.size(1, 24), dim=128)
    out = check_fast(*qkv, **scales, causal=True)
    assert_same_bits(tilewise.attention(*qkv, **scales, causal=True, precision="fp8_fast"), out)


@on_hopper
def test_options_that_change_scores():
    qkv, scales = _inputs(200, 1700, dim=128)
    slopes, sinks = torch.tensor([[1e-3, 0.02], [3.0, -1.0]], device=AUTOMATIC.device)
    options = {"window": (1200, 30), "softcap": 5.0, "alibi_slopes": slopes, "sinks": sinks, "chunk": 1600}
    check_fast(*qkv, **scales, **options, scale=-0.1)


@on_hopper
def test_other_formats_and_odd_head_dims():
    q, k, v = AUTOMATIC.qkv(150, 1200, dim=96, v_dim=48)
    check_fast(q.to(E5M2), k.to(E4M3), v.to(E5M2), q_scale=0.5, k_scale=3.0)


@on_hopper
def test_16_bit_inputs_are_quantised():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in AUTOMATIC.qkv(1200, dim=64, dtype=torch.float16))
    out = tilewise.attention(q, k, v, causal=True, precision="fp8_fast")
    (q8, q_scale), (k8, k_scale) = (tilewise.quantize_fp8(x, rotate=True) for x in (q, k))
    assert_same_bits(check_fast(q8, k8, v, q_scale=q_scale, k_scale=k_scale, causal=True, return_lse=False), out)
    assert relative_error(out, reference_attention(q, k, v, causal=True)[0]) < 0.06


@on_hopper
@every_dim
def test_packed_sequences(dim):
    q_offsets, k_offsets = [3, 203, 203, 204, 340, 400], [5, 1400, 1450, 1578, 1578, 1707]
    q, k, v = AUTOMATIC.packed_qkv(410, 1720, heads=4, kv_heads=2, dim=dim)
    v[:5], v[1707:], v[1400:1450], v[1450:1578] = torch.nan, torch.nan, torch.inf, v[1450:1578] / 1024
    dirty_allocator(q, k, v)
    offsets = map(AUTOMATIC.indices, (q_offsets, k_offsets))
    out, lse = tilewise.varlen_attention(q, k, v, *offsets, causal=True, precision="fp8_fast", return_lse=True)
    assert not out[:3].any() and not out[204:340].any() and not out[400:].any()
    q, k, v, out = (x.transpose(0, 1)[None] for x in (q, k, v, out))
    q, k = rounded_by_head(q, rotate=True), rounded_by_head(k, rotate=True)
    for rows, keys in zip(*(itertools.pairwise(x) for x in (q_offsets, k_offsets)), strict=True):
        if rows[0] < rows[1] and keys[0] < keys[1]:
            rows, keys = slice(*rows), slice(*keys)
            own = q[:, :, rows], k[:, :, keys], rounded_by_head(v[:, :, keys])
            assert_close_to_exact(out[:, :, rows], lse[None, :, rows], *own, causal=True)


@on_hopper
@every_dim
@pytest.mark.parametrize("mean", [0.0, 1.0])
def test_error_does_not_grow_with_length(dim, mean):
    """Values with a mean make a sum grow, and so lose the most in the tensor cores."""

    def error(keys):
        q, k, v = AUTOMATIC.qkv(64, keys, heads=1, dim=dim)
        qkv, scales = quantized(q, k, v + mean)
        out = tilewise.attention(*qkv, **scales, return_lse=True, precision="fp8_fast")[0]
        return relative_error(out, tilewise.attention(*qkv, **scales).double())

    short = error(2048)
    assert short < 0.035
    assert error(AUTOMATIC.size(16_384, 131_072)) < 1.3 * short


@on_hopper
@pytest.mark.parametrize("key", [0, 4000, 8191])
def test_small_weights_beside_a_large_one_are_kept(key):
    """Weights under 2^-10 of the largest hold 88% of the sum, and all of the output."""
    (q, k, v), scales = _inputs(64, 8192, heads=1, dim=128)
    q, k, v = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k, v))
    q[..., 0], k[:, :, key, 0], v[:, :, torch.arange(8192) != key] = 1, 7, 1
    ones = {name: torch.ones_like(scale) for name, scale in scales.items()}
    out, _ = tilewise.attention(*(x.to(E4M3) for x in (q, k, v)), **ones, scale=1, return_lse=True, precision="fp8_fast")
    assert relative_error(out, reference_attention(q, k, v, scale=1)[0]) < 0.04


@on_hopper
@pytest.mark.parametrize("scale", [0.3, 30.0, 1.234567e9, -1.234567e9])
def test_scores_that_climb_or_are_huge(scale):
    """The products are whole numbers, with ties in different blocks, and they rise as the kernel goes."""
    (q, k, v), scales = _inputs(70, 1500, heads=1, dim=128)
    q, k = (torch.zeros_like(x, dtype=torch.float32) for x in (q, k))
    q[..., 0], k[..., 0] = torch.randint_like(q[..., 0], -3, 4), torch.arange(1499, -1, -1, device=k.device) // 200
    scales |= {name: torch.ones_like(scales[name]) for name in ("q_scale", "k_scale")}
    check_fast(q.to(E4M3), k.to(E4M3), v, **scales, scale=scale)


@on_hopper
def test_compiled():
    def layer(q, k, v):
        return tilewise.attention(q, k, v, causal=True, precision="fp8_fast")

    qkv = AUTOMATIC.qkv(150, dim=64, dtype=torch.float16)
    assert_same_bits(torch.compile(layer, backend="aot_eager", fullgraph=True)(*qkv), layer(*qkv))


def _ones(*shape, dtype=E4M3):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "runs only on the hopper backend, but the tensors are on cpu.*; leave precision unset"),
        ({"backend": "torch"}, "but backend is 'torch'; leave precision unset"),
        ({"mask": _ones(300, 300, dtype=torch.bool)}, "does not take mask"),
        ({"bias": _ones(300, 300, dtype=torch.float16)}, "does not take bias"),
        ({"dropout_p": 0.1}, "does not take dropout_p"),
        ({"v": _ones(1, 2, 300, 512)}, "takes up to 256"),
        ({"v_scale": _ones(1, 2, 3, dtype=torch.float32)}, "quantise v with per='head'"),
        (dict.fromkeys("qkv", _ones(1, 2, 300, 16, dtype=torch.float16).requires_grad_()), "has no backward pass"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_mode(changes, message):
    with pytest.raises(ValueError, match=f"precision='fp8_fast'.*{message}"):
        tilewise.attention(**dict.fromkeys("qkv", _ones(1, 2, 300, 16)) | changes, precision="fp8_fast")


@pytest.mark.parametrize(
    ("precision", "message"), [("fp8", "packed batches take 'fp8_fast'"), ("fp8_fast", "; leave precision unset")]
)
def test_packed_refusals(precision, message):
    q, offsets = _ones(8, 2, 16, dtype=torch.float16), torch.tensor([0, 8], dtype=torch.int32)
    with pytest.raises(ValueError, match=message):
        tilewise.varlen_attention(q, q, q, offsets, precision=precision)
