"""Checks FP8 attention and quantisation against float64."""

import torch

import tilewise
from tests.support.memory import dirty_allocator
from tests.support.oracle import compare
from tests.support.tolerance import FP8_SUM_EPS
from tilewise._kernels.shared.rotation import rotation_matrix, rotation_width
from tilewise._problem import FP8_DTYPES, SCALE_BLOCK

E4M3, E5M2 = FP8_DTYPES


def _by_token(scale, like):
    scale = torch.as_tensor(1.0 if scale is None else scale, device=like.device).double()
    if scale.ndim < 3:
        return scale[..., None, None]
    scale = scale.expand(-1, -1, -(-like.shape[2] // SCALE_BLOCK))
    return scale.repeat_interleave(SCALE_BLOCK, 2)[:, :, : like.shape[2], None]


def dequantized(x, scale=None):
    return x.double() * _by_token(scale, x)


def check_fp8(backend, q, k, v, *, q_scale=None, k_scale=None, v_scale=None, **options):
    """From the same FP8 values, the kernel must be as accurate as 16-bit attention."""
    dirty_allocator(q, k, v)
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    out, lse = backend.attention(q, k, v, **scales, **options, return_lse=True)
    dtype = torch.bfloat16 if v.dtype in FP8_DTYPES else v.dtype
    assert out.dtype == dtype, f"the output is {out.dtype}"
    wide = dequantized(q, q_scale), dequantized(k, k_scale), dequantized(v, v_scale)
    compare({"out": out, "lse": lse}, *wide, dtype=dtype, sum_eps=FP8_SUM_EPS, **options)
    return out


def check_quantize(x, *, dtype=E4M3, per="block", rotate=False):
    """Each scale maps its largest element to the dtype's largest, and each element is rounded to nearest."""
    dirty_allocator(x)
    quantized, scales = tilewise.quantize_fp8(x, dtype=dtype, per=per, rotate=rotate)
    assert (quantized.shape, quantized.dtype, scales.dtype) == (x.shape, dtype, torch.float32)
    exact, limits = x.double(), torch.finfo(dtype)
    if rotate:
        width = rotation_width(x.shape[3])
        exact = (exact.unflatten(3, (-1, width)) @ rotation_matrix(width, x.device).double()).flatten(3) / width**0.5
    # The rotation may run on tensor cores, with products of 11 bits.
    slack = 2.0**-10 if rotate else 2.0**-20
    largest = torch.stack([block.abs().amax((2, 3)) for block in exact.split(SCALE_BLOCK, 2)], 2)
    largest = largest if per == "block" else largest.amax(2)
    torch.testing.assert_close(scales.double(), largest / limits.max, rtol=2 * slack, atol=1e-30)
    half_step = limits.eps / 2 * torch.maximum(exact.abs(), limits.tiny * _by_token(scales, x))
    excess = (dequantized(quantized, scales) - exact).abs() - half_step - slack * _by_token(largest, x)
    assert (excess <= 0).all(), f"an element is {excess.max():.3g} further off than rounding allows"
