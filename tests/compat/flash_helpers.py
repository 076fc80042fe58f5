"""Inputs and float64 results in flash-attn's layouts."""

import itertools

import torch

from tests.support.oracle import compare
from tilewise._reference import reference_attention


def normal(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def int32(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def exact(q, k, v, **options):
    """One sequence, as (seq, heads, dim)."""
    return reference_attention(*(x.transpose(0, 1)[None] for x in (q, k, v)), **options)[0][0].transpose(0, 1)


def compare_batched(found, *tensors, **options):
    """`compare` for results, q, k, v and any upstream gradient, in (batch, seq, heads, dim)."""
    found = {name: x if name == "lse" else x.transpose(1, 2) for name, x in found.items()}
    compare(found, *(x.transpose(1, 2) for x in tensors), **options)


def spans(offsets):
    return [slice(*ends) for ends in itertools.pairwise(offsets.tolist())]


def tables(positions, pairs):
    angles = torch.rand(positions, pairs) * 6
    return angles.cos(), angles.sin()


def turned(x, cos, sin, positions, interleaved):
    """Rotary embedding of (seq, heads, dim), as a product of complex numbers."""
    pairs = cos.shape[1]
    first = torch.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    product = torch.complex(x[..., first], x[..., second]) * torch.complex(cos, sin)[list(positions), None]
    out = x.clone()
    out[..., first], out[..., second] = product.real, product.imag
    return out


def assert_close(found, wanted, tolerance=1e-5):
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance, check_dtype=False)
