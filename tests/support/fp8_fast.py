"""Checks `precision="fp8_fast"` against float64, from the same FP8 values."""

import torch

import tilewise
from tests.support.fp8 import dequantized
from tests.support.memory import dirty_allocator
from tilewise._reference import reference_weights

# e4m3 moves a weight by up to 2^-4 of itself, and by 2.7% on average.
_WEIGHT_ERROR = 0.027
# A score is a sum of 13 bits.
_LSE_ERROR = 0.01


def quantized(q, k, v, per="block"):
    pairs = [tilewise.quantize_fp8(q, per=per), tilewise.quantize_fp8(k, per=per), tilewise.quantize_fp8(v, per="head")]
    tensors, scales = zip(*pairs, strict=True)
    return tensors, dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))


def rounded_by_head(x, **options):
    return dequantized(*tilewise.quantize_fp8(x, per="head", **options))


def assert_close_to_exact(out, lse, q, k, v, **options):
    """Each row may be off by what independent roundings of its weights, and the output's own, add up to."""
    weights, exact_lse = reference_weights(q, k, **options)
    v = v.repeat_interleave(q.shape[1] // v.shape[1], 1)
    exact = weights @ v
    typical = _WEIGHT_ERROR * ((weights.square() @ v.square()).sum(3) + exact.square().sum(3) / 16).sqrt()
    error = (out.double() - exact).norm(dim=3)
    assert (error <= 3 * typical + 1e-6).all(), f"a row is {(error / (typical + 1e-6)).max():.3g} typical errors off"
    assert error.norm() <= 1.15 * typical.norm(), f"the whole is {error.norm() / typical.norm():.3g} typical errors off"
    if lse is not None:
        torch.testing.assert_close(lse.double(), exact_lse, rtol=_LSE_ERROR / 10, atol=_LSE_ERROR)


def check_fast(q, k, v, *, q_scale=None, k_scale=None, v_scale=None, return_lse=True, **options):
    dirty_allocator(q, k, v)
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    found = tilewise.attention(q, k, v, **scales, **options, return_lse=return_lse, precision="fp8_fast")
    out, lse = found if return_lse else (found, None)
    wide_v = dequantized(v, v_scale) if v.element_size() == 1 else rounded_by_head(v)
    assert out.dtype == (torch.bfloat16 if v.element_size() == 1 else v.dtype)
    assert_close_to_exact(out, lse, dequantized(q, q_scale), dequantized(k, k_scale), wide_v, **options)
    return out


def relative_error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()
