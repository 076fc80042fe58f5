"""What must stay the same from call to call: gradients, dropout masks and compiled kernels."""

import functools
import importlib

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.graphs import captured
from tests.support.memory import assert_same_bits
from tests.support.oracle import results_of


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_deterministic_gradients_repeat(backend, grouped, packed):
    """https://github.com/Dao-AILab/flash-attention/issues/414"""
    length, heads = backend.size((20, 2), (1024, 8))
    sizes = {"heads": heads, "kv_heads": max(heads // 4, 1) if grouped else heads, "dim": 128}
    if packed:
        q, k, v = backend.packed_qkv(2 * length, **sizes)
        call = functools.partial(backend.varlen_attention, q_offsets=backend.offsets([length - 9, length + 9]))
    else:
        (q, k, v), call = backend.qkv(length, batch=2, **sizes), backend.attention
    step = functools.partial(results_of, call, q, k, v, torch.randn_like(q), causal=True, deterministic=True)
    first = step()
    for _ in range(backend.size(1, 20)):
        assert_same_bits(step(), first)


def _mask_revealing_step(backend, wrap=lambda layer: layer):
    """With equal scores and the identity as values and upstream gradient, the output and dv both show the mask."""
    identity = torch.eye(64, dtype=backend.half, device=backend.device)[None, None]
    zeros = torch.zeros_like(identity)
    layer = wrap(lambda q, k, v: backend.attention(q, k, v, dropout_p=0.5))
    return functools.partial(results_of, layer, zeros, zeros, identity, identity)


def _assert_one_mask_in_both_passes(found):
    assert found["out"].unique().tolist() == [0, 1 / 32]
    assert torch.equal(found["dv"], found["out"].mT)


@pytest.mark.gpu
def test_dropout_under_a_cuda_graph(backend):
    """https://github.com/Dao-AILab/flash-attention/pull/166"""
    step = _mask_revealing_step(backend)
    graph, found = captured(step)
    outputs = []
    for _ in range(2):
        graph.replay()
        _assert_one_mask_in_both_passes(found)
        outputs.append(found["out"].clone())
    assert not torch.equal(*outputs)


WRAPPERS = {
    "checkpoint": lambda layer: functools.partial(checkpoint, layer, use_reentrant=False),
    "compile": functools.partial(torch.compile, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_dropout_when_wrapped(backend, wrap):
    """https://github.com/Dao-AILab/flash-attention/pull/166"""
    torch.manual_seed(1)
    plain = _mask_revealing_step(backend)()
    wrapped = _mask_revealing_step(backend, wrap)
    torch.manual_seed(1)
    found = wrapped()
    _assert_one_mask_in_both_passes(found)
    assert_same_bits(found, plain)
    assert not torch.equal(wrapped()["out"], found["out"])


def _variant_counts(step, lengths):
    compiled = importlib.import_module("tilewise._kernels.shared.launch").compiled_kernels
    counts = []
    for length in lengths:
        step(length)
        counts.append(len(compiled))
    return counts


@pytest.mark.gpu
def test_no_new_kernel_for_a_new_training_length(backend):
    """https://github.com/facebookresearch/xformers/issues/1037"""

    def step(length):
        q, k, v = (backend.normal(1, length, 4, 64).transpose(1, 2) for _ in range(3))
        results_of(backend.attention, q, k, v, q, causal=length % 2 == 0)

    counts = _variant_counts(step, range(100, 3100, 15))
    assert 0 < counts[0] == counts[-1]


@pytest.mark.gpu
def test_no_new_kernel_as_a_cache_grows(backend):
    """https://github.com/facebookresearch/xformers/issues/1037"""
    q, k, v = backend.qkv(1, 3400, heads=4)

    def step(length):
        backend.cached_attention(q, k, v, length, k=q, v=q)
        backend.attention(q, k[:, :, :length], v[:, :, :length])

    counts = _variant_counts(step, range(1, 3400, 17))
    # Once the keys are many enough to be split, a second kernel joins the parts.
    assert 0 < counts[0] <= counts[-1] <= counts[0] + 2
    assert counts[len(counts) // 2] == counts[-1]
