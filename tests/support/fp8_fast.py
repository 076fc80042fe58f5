"""Checks `precision="fp8_fast"` against float64, from the same FP8 values."""

import functools
from types import SimpleNamespace

import torch

import tilewise
from tests.support.caches import check_cached
from tests.support.fp8 import E4M3, dequantized
from tests.support.memory import dirty_allocator
from tilewise._reference import reference_weights

# e4m3 moves a weight by 2.7% on average, and a linear exponential by 1.8% more.
_WEIGHT_ERROR = 0.03
# The tensor cores cut off each addend of a sum, by up to 2^-13 of that sum. They add the weights of a run of keys.
_CUT, _RUN = 2.0**-13, 1024
_OUTPUT_ERROR = 2.0**-8


def quantized(q, k, v):
    tensors, scales = zip(*map(tilewise.quantize_fp8, (q, k)), tilewise.quantize_fp8(v, per="head"), strict=True)
    return tensors, dict(zip(("q_scale", "k_scale", "v_scale"), scales, strict=True))


def exact_in_e4m3(q):
    """Each row's largest element becomes 448 times a power of two, so that a scale for each row rounds nothing."""
    largest = q.float().abs().amax(-1, keepdim=True) / 448
    return ((q / largest).to(E4M3).float() * largest.log2().round().exp2()).to(q.dtype)


def compare_fast(found, q, k, v, **options):
    """Each row may be off by what independent roundings of its weights add up to, and by what its sums lose."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    weights, exact_lse = reference_weights(q, k, **options)
    exact = weights @ v
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else abs(options["scale"])
    score_errors = 4 * _CUT * scale * (q.abs() @ k.abs().mT)
    variances = weights.square() * (_WEIGHT_ERROR**2 + score_errors.square())
    typical = (variances @ v.square() + variances.sum(3, keepdim=True) * exact.square()).sum(3).sqrt()
    addends = (weights > 0).sum(3).clamp(max=_RUN)
    lost = (_OUTPUT_ERROR + _CUT / 4 * addends) * exact.norm(dim=3) + 1e-6
    excess = ((found["out"].double() - exact).norm(dim=3) - lost).clamp(min=0)
    assert (excess <= 3 * typical).all(), f"a row is {(excess / (typical + 1e-9)).max():.3g} typical errors off"
    whole = excess.norm() / (typical.norm() + 1e-9)
    assert whole <= 1 + 2 / max(excess.numel(), 1) ** 0.5, f"the whole is {whole:.3g} typical errors off"
    if "lse" in found:
        difference = (found["lse"] - exact_lse).masked_fill(found["lse"] == exact_lse, 0).abs()
        allowed = 1e-4 + 2 * (weights * score_errors).sum(3)
        assert (difference <= allowed).all(), f"a log-sum-exp is {(difference / allowed).max():.3g} times too far off"


def check_fast(q, k, v, *, q_scale=None, k_scale=None, v_scale=None, return_lse=True, **options):
    dirty_allocator(q, k, v)
    scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
    returned = tilewise.attention(q, k, v, **scales, **options, return_lse=return_lse, precision="fp8_fast")
    found = dict(zip(("out", "lse"), returned, strict=True)) if return_lse else {"out": returned}
    assert found["out"].dtype == (torch.bfloat16 if v.element_size() == 1 else v.dtype)
    if v.element_size() > 1:
        v, v_scale = tilewise.quantize_fp8(v, per="head")
    compare_fast(found, dequantized(q, q_scale), dequantized(k, k_scale), dequantized(v, v_scale), **options)
    return found["out"]


fast_cached_attention = functools.partial(tilewise.cached_attention, precision="fp8_fast")


def check_fast_cached(*arguments, **options):
    """q must be `exact_in_e4m3`."""
    fast = SimpleNamespace(cached_attention=fast_cached_attention)
    return check_cached(fast, *arguments, compare=compare_fast, **options)


def relative_error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()
