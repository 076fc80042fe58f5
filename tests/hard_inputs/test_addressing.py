"""Awkward strides, alignments, head dims and devices."""

import pytest
import torch

from tests.support.memory import GuardBands, assert_same_bits
from tests.support.oracle import check_dense, compare, results_of


@pytest.mark.parametrize("layout", ["heads first", "sequence first", "dim not innermost", "unaligned", "from a sum"])
def test_upstream_gradient_of_any_layout(backend, layout):
    """https://github.com/Dao-AILab/flash-attention/issues/355"""
    q, k, v = (backend.normal(2, 32, heads, 128, dtype=torch.float16).transpose(1, 2) for heads in (4, 1, 1))
    values = backend.normal(*q.shape, dtype=q.dtype)
    d_out = {
        "heads first": values,
        "sequence first": GuardBands().place(values, order=(2, 0, 1, 3)),
        "dim not innermost": GuardBands().place(values, order=(0, 1, 3, 2)),
        "unaligned": GuardBands().place(values, misalign=1),
        "from a sum": q.new_ones(()).expand(q.shape),
    }[layout]
    check_dense(backend, q, k, v, d_out=d_out, causal=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_first_element_off_a_16_byte_boundary(backend, dtype):
    """https://github.com/pytorch/pytorch/issues/183484"""
    backend.require("unaligned")
    aligned = backend.qkv(64, batch=backend.size(1, 2), heads=backend.size(1, 4), dtype=dtype)
    check_dense(backend, *aligned)
    check_dense(backend, *(GuardBands().place(x, misalign=shift) for shift, x in enumerate(aligned, 1)))


@pytest.mark.parametrize(("qk_dim", "v_dim"), [(30, 30), (80, 80), (96, 96), (192, 128), (128, 512)])
def test_head_dims_that_need_padding_or_differ(backend, qk_dim, v_dim):
    """https://github.com/sgl-project/sglang/pull/1281"""
    backend.require(*["unaligned"] * (qk_dim == 30), *["head dim over 256"] * (v_dim == 512))
    torch.compiler.reset()
    compiled = torch.compile(backend.attention, backend="aot_eager", fullgraph=True)
    for queries in (1, 65):
        qkv = backend.qkv(queries, 65, heads=backend.size(1, 2), dim=qk_dim, v_dim=v_dim)
        qkv = [GuardBands().place(x, padding=(0, 0, 0, -x.shape[3] % 128)) for x in qkv]
        found = check_dense(backend, *qkv, backward=queries > 1)
    assert_same_bits(compiled(*qkv), found["out"])


def test_loss_through_the_log_sum_exp_alone(backend):
    """https://github.com/Dao-AILab/flash-attention/issues/1137"""
    q, k, v = (x.requires_grad_() for x in backend.qkv(33, dtype=torch.float16))
    lse = backend.attention(q, k, v, causal=True, return_lse=True)[1]
    lse.sum().backward()
    compare({"dq": q.grad, "dk": k.grad}, q, k, v, torch.zeros_like(q), torch.ones_like(lse), causal=True)
    assert q.grad.any()
    assert k.grad.any()
    assert (v.grad == 0).all()


def _attend_to_ones(backend, device):
    fused = torch.ones(4, 16, 3, 32, 64, dtype=torch.float16, device=device)
    q, k, v = (x.transpose(1, 2) for x in fused.unbind(2))
    found = results_of(backend.attention, q, k, v, q, scale=1.0)
    for name in ("out", "dv"):
        assert found[name].device == fused.device
        assert (found[name] == 1).all(), name


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_gpu_other_than_the_current_one(backend):
    """https://github.com/Dao-AILab/flash-attention/issues/54"""
    _attend_to_ones(backend, "cuda:0")
    _attend_to_ones(backend, "cuda:1")


@pytest.mark.gpu
def test_tensors_made_on_a_side_stream(backend):
    """The one-GPU relative of https://github.com/Dao-AILab/flash-attention/issues/54"""
    _attend_to_ones(backend, backend.device)
    with torch.cuda.stream(torch.cuda.Stream()):
        # A launch on any other stream would run before the inputs are written.
        torch.cuda._sleep(100_000_000)
        _attend_to_ones(backend, backend.device)
