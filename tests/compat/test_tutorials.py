"""The tutorial entry points, each in its own layout."""

import pytest
import torch

from tests.support.oracle import compare
from tilewise._reference import reference_attention
from tilewise.compat import tutorials


def dense(x):
    return x.transpose(0, 1)[None]


@pytest.mark.parametrize("options", [{}, {"causal": False, "sm_scale": 0.2}])
def test_custom_attention_forward_is_causal_by_default(device, options):
    q, k, v = torch.randn(3, 2, 2, 150, 64, device=device).bfloat16()
    out = tutorials.custom_attention_forward(q, k, v, **options)
    compare({"out": out}, q, k, v, causal=not options, scale=options.get("sm_scale"))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("leading", [(), (3,), (2, 3)])
def test_flash_attention_triton_takes_three_ranks(device, leading, causal):
    qkv = torch.randn(3, *leading, 150, 64, device=device).bfloat16()
    out = tutorials.flash_attention_triton(*qkv, causal=causal)
    assert out.shape == qkv[0].shape
    compare({"out": out.reshape(1, -1, 150, 64)}, *qkv.view(3, 1, -1, 150, 64), causal=causal)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
def test_the_three_versions_put_the_sequence_first(device, version):
    qkv = torch.randn(3, 70, 2, 16, device=device).half()
    out = getattr(tutorials, f"call_flash_attention_{version}")(*qkv, is_causal=True)
    assert out.dtype == torch.float16
    compare({"out": dense(out)}, *map(dense, qkv), causal=True)


def test_fp8_at_head_dim_16(device):
    if device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    qkv = torch.randn(3, 200, 2, 16, device=device).half()
    out = dense(tutorials.call_flash_attention_v3(*qkv, use_fp8=True))
    exact, _ = reference_attention(*map(dense, qkv))
    assert out.dtype == torch.float16
    # e4m3 keeps three bits of fraction, so an error as small as float16's would mean that FP8 did not run.
    assert 0.005 < (out - exact).norm() / exact.norm() < 0.08


def test_decoding_in_float32(device):
    q, (k, v) = torch.randn(1, 4, 1, 64, device=device), torch.randn(2, 1, 4, 1500, 64, device=device)
    compare({"out": tutorials.call_flash_decoding(q, k, v)}, q, k, v)


def test_what_the_write_ups_leave_undefined_is_refused():
    short, long = torch.zeros(1, 1, 2, 8), torch.zeros(1, 1, 5, 8)
    with pytest.raises(ValueError, match="causal is set for 2 queries and 5 keys"):
        tutorials.custom_attention_forward(short, long, long)
    with pytest.raises(ValueError, match="q holds 2 queries"):
        tutorials.call_flash_decoding(short, long, long)
    with pytest.raises(ValueError, match="have 3, 4 and 4 dimensions"):
        tutorials.flash_attention_triton(short[0], long, long)


def test_autocast_leaves_16_bit_inputs_alone():
    q = torch.zeros(1, 1, 1, 16, dtype=torch.bfloat16)
    v = q + 1e5
    with torch.autocast("cpu", torch.float16):
        outs = [
            tutorials.custom_attention_forward(q, q, v, sm_scale=torch.tensor(0.5)),
            tutorials.flash_attention_triton(q, q, v),
            tutorials.flash_attention_triton(q[0], q[0], v[0])[None],
            tutorials.call_flash_attention_v3(q[0], q[0], v[0])[None],
            tutorials.call_flash_decoding(q, q, v),
        ]
    torch.testing.assert_close(outs, [v] * 5, atol=0, rtol=0)


@pytest.mark.parametrize(("version", "options"), [("v1", {}), ("v3", {"use_fp8": True})])
def test_the_forward_only_calls_refuse_a_gradient_when_it_is_taken(device, version, options):
    if options and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")
    call, qkv = getattr(tutorials, f"call_flash_attention_{version}"), torch.randn(3, 70, 2, 16, device=device).half()
    wanted = call(*qkv, is_causal=not options, **options)
    out = call(*qkv.requires_grad_(), is_causal=not options, **options)
    assert torch.equal(out, wanted)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()
