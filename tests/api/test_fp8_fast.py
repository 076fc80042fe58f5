"""Attention with both products in FP8: on a Hopper GPU, or without any GPU in the emulator."""

from unittest import mock

import pytest
import torch

import tilewise
from tests.support.backends import CPU_BACKENDS, CUDA, HAS_GPU, Backend, entered
from tests.support.caches import filled_cache, paged
from tests.support.fp8 import E4M3, E5M2, dequantized
from tests.support.fp8_fast import (
    check_fast,
    check_fast_cached,
    exact_in_e4m3,
    fast_cached_attention,
    quantized,
    relative_error,
)
from tests.support.memory import assert_same_bits
from tilewise._kernels import BuildError
from tilewise._kernels.shared.launch import Launch
from tilewise._reference import reference_attention

every_dim = pytest.mark.parametrize("dim", [64, 128, 256])
_ON_GPU = pytest.param(Backend("hopper", CUDA), id="hopper", marks=pytest.mark.hopper)
_EMULATED = pytest.param(CPU_BACKENDS.get("emulated"), id="emulated", marks=pytest.mark.simulated)


@pytest.fixture(params=[_ON_GPU if HAS_GPU else _EMULATED])
def hopper(request):
    yield from entered(request.param)


def _uneven(x):
    """Neighbouring blocks and heads differ in size, so that a scale from the wrong one shows."""
    sizes = 0.5 + torch.rand(*x.shape[:2], -(-x.shape[2] // 128), 1, device=x.device)
    return (x * sizes.repeat_interleave(128, 2)[:, :, : x.shape[2]]).to(x.dtype)


def _inputs(backend, queries, keys=None, **sizes):
    return quantized(*map(_uneven, backend.qkv(queries, keys, **sizes)))


@every_dim
@pytest.mark.parametrize(("queries", "keys", "causal"), [(200, 270, True), (1, 1200, False), (200, 70, True)])
def test_scaled_inputs(hopper, dim, queries, keys, causal):
    sizes = {"batch": hopper.size(1, 2), "heads": hopper.size(2, 4), "kv_heads": hopper.size(1, 2)}
    qkv, scales = _inputs(hopper, queries, keys, **sizes, dim=dim)
    check_fast(*qkv, **scales, causal=causal)


def test_many_tiles_give_the_same_bits_with_and_without_the_log_sum_exp(hopper):
    sizes = {"batch": 2, "heads": hopper.size(2, 24), "dim": 128}
    qkv, scales = _inputs(hopper, hopper.size(140, 2500), **sizes)
    out = check_fast(*qkv, **scales, causal=True)
    assert_same_bits(tilewise.attention(*qkv, **scales, causal=True, precision="fp8_fast"), out)


def test_options_that_change_scores(hopper):
    qkv, scales = _inputs(hopper, hopper.size(60, 200), 1700, dim=128)
    slopes, sinks = torch.tensor([[1e-3, 0.02], [3.0, -1.0]], device=hopper.device)
    options = {"window": (1200, 30), "softcap": 5.0, "alibi_slopes": slopes, "sinks": sinks, "chunk": 1660}
    check_fast(*qkv, **scales, **options, scale=-0.1)


def test_a_sink_beside_nearly_equal_scores(hopper):
    """All weights but the largest are rounded down by 6%."""
    q, k, v = (torch.zeros(1, 1, length, 32, device=hopper.device) for length in (1, 100, 100))
    q[..., 0], k[:, :, 0, 0], v[:] = 1, 1, 1
    options = {"scale": 0.01, "sinks": torch.tensor([7.0], device=hopper.device)}
    out = tilewise.attention(*(x.to(E4M3) for x in (q, k, v)), **options, precision="fp8_fast")
    assert relative_error(out, reference_attention(q, k, v, **options)[0]) < 0.01


def test_other_formats_and_odd_head_dims(hopper):
    q, k, v = hopper.qkv(70, 200, dim=96, v_dim=48)
    check_fast(q.to(E5M2), k.to(E4M3), v.to(E5M2), q_scale=0.5, k_scale=3.0)


def test_16_bit_inputs_are_quantised(hopper):
    qkv = hopper.qkv(60, 1300, dim=64, dtype=torch.float16)
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv)
    out = tilewise.attention(q, k, v, causal=True, precision="fp8_fast")
    (q8, q_scale), (k8, k_scale) = (tilewise.quantize_fp8(x, rotate=True) for x in (q, k))
    assert_same_bits(check_fast(q8, k8, v, q_scale=q_scale, k_scale=k_scale, causal=True, return_lse=False), out)
    assert relative_error(out, reference_attention(q, k, v, causal=True)[0]) < 0.07


@every_dim
@pytest.mark.parametrize("page_size", [None, 16])
def test_prefill_from_an_fp8_cache(hopper, dim, page_size):
    lengths = [hopper.size(1190 if dim == 128 else 150, 3000), 37]
    caches = [filled_cache(hopper, lengths, 3008, heads=1, dim=dim, dtype=E4M3) for _ in range(2)]
    options = {name: 0.5 + torch.rand(2, 1, device=hopper.device) for name in ("k_scale", "v_scale")}
    if page_size:
        *caches, options["block_table"] = paged(*caches, page_size)
    q = exact_in_e4m3(_uneven(hopper.normal(2, hopper.size(1, 4), hopper.size(70, 700), dim)))
    check_fast_cached(q, *caches, hopper.indices(lengths), **options)


def _engine_step(backend, counts):
    lengths = [90, 300, 10, 40]
    *caches, table = paged(*(filled_cache(backend, lengths, 320, heads=1, dtype=E4M3) for _ in range(2)), 32)
    options = {"q_offsets": backend.offsets(counts), "block_table": table, "window": (100, 0)}
    return backend.normal(sum(counts) + 9, 2, 64), (*caches, backend.indices(lengths)), options


def test_packed_chunks(hopper):
    q, arguments, options = _engine_step(hopper, [17, 140, 0, 40])
    check_fast_cached(exact_in_e4m3(q), *arguments, **options)


@pytest.mark.hopper
def test_a_packed_step_leaves_its_decodes_in_16_bits():
    q, arguments, options = _engine_step(Backend("hopper", CUDA), [1, 140, 0, 40])
    fast, plain = (call(q, *arguments, **options) for call in (fast_cached_attention, tilewise.cached_attention))
    assert relative_error(fast[:1], plain[:1].double()) < 0.01 < relative_error(fast, plain.double()) < 0.06


@every_dim
def test_error_does_not_grow_with_length(hopper, dim):
    """Values with a mean make a sum grow, and so lose the most in the tensor cores."""

    def error(keys):
        q, k, v = hopper.qkv(64, keys, heads=1, dim=32, v_dim=dim)
        qkv, scales = quantized(q, k, v + 1)
        out = tilewise.attention(*qkv, **scales, precision="fp8_fast")
        return relative_error(out, reference_attention(*map(dequantized, qkv, scales.values()))[0])

    short = error(2048)
    assert short < 0.03
    assert error(hopper.size(6144, 131_072)) < 1.3 * short


@pytest.mark.parametrize("key", [0, 4095])
def test_small_weights_beside_a_large_one_are_kept(hopper, key):
    """Weights under 2^-10 of the largest hold 79% of the sum, and all of the output."""
    q, k, v = (torch.zeros(1, 1, length, 32, device=hopper.device) for length in (1, 4096, 4096))
    q[..., 0], k[:, :, key, 0], v[:, :, torch.arange(4096) != key] = 1, 7, 1
    out = tilewise.attention(*(x.to(E4M3) for x in (q, k, v)), scale=1, precision="fp8_fast")
    assert relative_error(out, reference_attention(q, k, v, scale=1)[0]) < 0.02


def test_a_peak_silences_only_its_own_run_of_keys(hopper):
    """The last key, which the kernel meets first, weighs 2^14.4 of each other one."""
    keys = hopper.size(4096, 131_072)
    q, k, v = (torch.zeros(1, 1, length, 32, device=hopper.device) for length in (1, keys, keys))
    q[..., 0], k[:, :, -1, 0], v[:, :, :-1] = 1, 10, 1
    out = tilewise.attention(*(x.to(E4M3) for x in (q, k, v)), scale=1, precision="fp8_fast")
    least, most = (reference_attention(q, k[:, :, first:], v[:, :, first:], scale=1)[0] for first in (1024, 0))
    assert ((0.95 * least < out) & (out < 1.05 * most)).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_a_late_rise_that_8_bits_cannot_tell(hopper, sign):
    """The products are 1024 or -1024, and 6 more for the keys that the kernel meets last."""
    q, k = (torch.zeros(1, 1, length, 32, device=hopper.device) for length in (1, 512))
    q[..., 0], q[..., 1], k[..., 0], k[:, :, :128, 1] = 32, 1, 32 * sign, 6
    v = hopper.normal(1, 1, 512, 32).to(E4M3)
    out = tilewise.attention(q.to(E4M3), k.to(E4M3), v, scale=1, precision="fp8_fast")
    assert relative_error(out, reference_attention(q, k, v.float(), scale=1)[0]) < 0.03


@pytest.mark.parametrize("scale", [0.3, 30.0, 1.234567e9, -1.234567e9])
def test_scores_that_climb_or_are_huge(hopper, scale):
    """The products are whole numbers, with ties in different blocks, and they rise as the kernel goes."""
    q, k = (torch.zeros(1, 1, length, 32, device=hopper.device) for length in (60, 1500))
    q[..., 0], k[..., 0] = torch.randint_like(q[..., 0], -3, 4), torch.arange(1499, -1, -1, device=k.device) // 200
    v = hopper.normal(1, 1, 1500, 32).to(E4M3)
    out = tilewise.attention(q.to(E4M3), k.to(E4M3), v, scale=scale, precision="fp8_fast")
    exact = reference_attention(q, k, v.float(), scale=scale)[0]
    assert ((out - exact).norm(dim=3) < 0.08 * exact.norm(dim=3)).all()


def test_a_key_changes_no_row_that_cannot_see_it(hopper):
    """Row 37 shares a warp with rows that see the changed key, whose scores then pass any level."""
    (q, k, v), scales = _inputs(hopper, 60, 1300, heads=1)
    options = {"causal": True, "precision": "fp8_fast", **scales}
    before = tilewise.attention(q, k, v, **options)
    k.view(torch.uint8)[:, :, 1278] = 0x7E
    after = tilewise.attention(q, k, v, **options)
    assert_same_bits(after[:, :, :38], before[:, :, :38])
    assert not torch.equal(after[:, :, 38:48], before[:, :, 38:48])


def test_a_nan_query_spoils_only_its_own_row(hopper):
    (q, k, v), scales = _inputs(hopper, 60, 300, heads=1)
    q.view(torch.uint8)[:, :, 5, 0] = 0x7F
    spoilt = tilewise.attention(q, k, v, **scales, precision="fp8_fast")[0, 0].isnan()
    assert spoilt[5].all() and spoilt.any(1).sum() == 1


@pytest.mark.hopper
def test_compiled():
    def layer(q, k, v):
        return tilewise.attention(q, k, v, causal=True, precision="fp8_fast")

    qkv = Backend("hopper", CUDA).qkv(150, dim=64, dtype=torch.float16)
    assert_same_bits(torch.compile(layer, backend="aot_eager", fullgraph=True)(*qkv), layer(*qkv))


def test_no_other_kernel_stands_in_for_one_that_does_not_build(hopper):
    qkv = [x.to(E4M3) for x in hopper.qkv(23, 29)]
    with mock.patch.object(Launch, "_first_call", side_effect=BuildError), pytest.raises(BuildError):
        tilewise.attention(*qkv, precision="fp8_fast")


def _ones(*shape, dtype=E4M3):
    return torch.ones(shape, dtype=dtype)


def _by_message(value):
    return value if isinstance(value, str) else ""


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "runs only on the hopper backend, but the tensors are on cpu.*; leave precision unset"),
        ({"backend": "torch"}, "but backend is 'torch'; leave precision unset"),
        ({"mask": _ones(300, 300, dtype=torch.bool)}, "does not take mask"),
        ({"bias": _ones(300, 300, dtype=torch.float16)}, "does not take bias"),
        ({"dropout_p": 0.1}, "does not take dropout_p"),
        ({"v": _ones(1, 2, 300, 512)}, "takes head dims up to 256"),
        ({"v": _ones(1, 2, 300, 20)}, "a multiple of 8"),
        ({"v_scale": _ones(1, 2, 3, dtype=torch.float32)}, "quantise v with per='head'"),
        (dict.fromkeys("qkv", _ones(1, 2, 300, 16, dtype=torch.float16).requires_grad_()), "has no backward pass"),
    ],
    ids=_by_message,
)
def test_refusals_name_the_mode(changes, message):
    with pytest.raises(ValueError, match=f"precision='fp8_fast'.*{message}"):
        tilewise.attention(**dict.fromkeys("qkv", _ones(1, 2, 300, 16)) | changes, precision="fp8_fast")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": _ones(1, 2, 4, 16, dtype=torch.float32)}, "cast it to float16 or bfloat16"),
        ({"v_cache": _ones(1, 2, 12, 16, dtype=torch.float16)}, "needs an FP8 cache, but v_cache"),
        ({"k_scale": _ones(1, 2, 12, dtype=torch.float32)}, "does not take a k_scale for each token"),
        ({"block_table": _ones(1, 1, dtype=torch.int32)}, "needs pages of a multiple of 8"),
        ({"parents": _ones(1, 4, dtype=torch.int32)}, "does not take parents"),
        ({"splits": 2}, "takes splits only with q_offsets"),
    ],
    ids=_by_message,
)
def test_cached_refusals_name_the_mode(changes, message):
    call = {"q": _ones(1, 2, 4, 16, dtype=torch.float16), **dict.fromkeys(("k_cache", "v_cache"), _ones(1, 2, 12, 16))}
    with pytest.raises((ValueError, TypeError), match=f"precision='fp8_fast'.*{message}"):
        fast_cached_attention(**call | changes, cache_lengths=8)


def test_a_cache_takes_no_other_precision():
    cache = _ones(1, 2, 12, 16)
    with pytest.raises(ValueError, match="precision is 'fp8'; with a cache use 'fp8_fast'"):
        tilewise.cached_attention(cache.half(), cache, cache, 12, precision="fp8")
