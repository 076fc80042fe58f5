"""FP8 attention, quantisation, and the accuracy claimed for them."""

import pytest
import torch

import tilewise
from tests.support.fp8 import E4M3, E5M2, check_fp8, check_quantize, dequantized
from tilewise._reference import reference_attention


def _quantized(qkv, **options):
    tensors, scales = zip(*(tilewise.quantize_fp8(x, **options) for x in qkv), strict=True)
    return tensors, dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))


def _uneven(x):
    """Neighbouring blocks and heads differ in size, so that a scale from the wrong one shows."""
    sizes = 0.5 + torch.rand(*x.shape[:2], -(-x.shape[2] // 128), 1, device=x.device)
    return (x * sizes.repeat_interleave(128, 2)[:, :, : x.shape[2]]).to(x.dtype)


@pytest.mark.parametrize(("queries", "keys", "causal"), [(300, 300, True), (130, 517, False), (1, 400, True)])
@pytest.mark.parametrize("per", ["block", "head"])
def test_scaled_inputs(backend, per, queries, keys, causal):
    backend.require("fp8")
    qkv, scales = _quantized(map(_uneven, backend.qkv(queries, keys, batch=2, heads=4, kv_heads=2, dim=128)), per=per)
    check_fp8(backend, *qkv, **scales, causal=causal)


@pytest.mark.parametrize(("dtype", "dim"), [(E5M2, 128), (E4M3, 16)], ids=str)
def test_other_format_and_smallest_head_dim(backend, dtype, dim):
    backend.require("fp8")
    qkv, scales = _quantized(backend.qkv(200, dim=dim), dtype=dtype)
    check_fp8(backend, *qkv, **scales, causal=True)


def test_scales_as_numbers_with_16_bit_values(backend):
    backend.require("fp8")
    q, k, v = backend.qkv(150, dim=128)
    check_fp8(backend, q.to(E4M3), k.to(E4M3), v, q_scale=0.5, k_scale=3.0)


@pytest.mark.parametrize(
    "options", [{}, {"per": "head"}, {"rotate": True}, {"dtype": E5M2, "per": "head", "rotate": True}], ids=str
)
def test_quantize(device, options):
    x = torch.randn(2, 300, 3, 128, device=device).bfloat16().transpose(1, 2)
    x[0, 0, :128] = 0
    check_quantize(_uneven(x), **options)


@pytest.mark.parametrize("dim", [16, 96])
def test_rotation_keeps_products(device, dim):
    q, k = (torch.randn(1, 1, 200, dim, device=device).bfloat16() for _ in range(2))
    turned_q, turned_k = (dequantized(*tilewise.quantize_fp8(x, rotate=True)) for x in (q, k))
    exact = q.double() @ k.double().mT
    # e4m3 rounds by 2.7% of an element on average, and a product has two.
    assert (turned_q @ turned_k.mT - exact).norm() < 0.05 * exact.norm()


def test_quantize_nothing(device):
    quantized, scales = tilewise.quantize_fp8(torch.zeros(2, 3, 0, 16, device=device))
    assert (quantized.shape, scales.shape) == ((2, 3, 0, 16), (2, 3, 0))


def _rmse(found, exact):
    return (found.double() - exact).square().mean().sqrt().item()


def test_outliers_cost_half_as_much_as_with_one_scale(backend):
    backend.require("fp8")
    qkv = backend.qkv(2048, heads=4, dim=128)
    qkv = [x + 10 * torch.randn_like(x) * (torch.rand(x.shape, device=x.device) < 0.001) for x in qkv]
    exact = reference_attention(*qkv)[0]
    scales = [x.abs().max().float() / torch.finfo(E4M3).max for x in qkv]
    one_scale = reference_attention(*(dequantized((x / s).to(E4M3), s) for x, s in zip(qkv, scales, strict=True)))[0]
    assert 2 * _rmse(backend.attention(*qkv, precision="fp8"), exact) <= _rmse(one_scale, exact)


def test_error_does_not_grow_with_length(backend):
    backend.require("fp8")

    def relative_error(keys):
        q, k, v = backend.qkv(128, keys, heads=1, dim=128)
        exact = reference_attention(q, k, v)[0]
        return _rmse(backend.attention(q, k, v, precision="fp8"), exact) / exact.square().mean().sqrt()

    short = relative_error(1024)
    assert short < 0.06
    assert relative_error(backend.size(16_384, 131_072)) < 1.2 * short
