"""NumPy scalars and tensors of no dimensions mean what the Python numbers mean."""

import numpy as np
import pytest
import torch

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.memory import assert_same_bits
from tests.support.oracle import compare, results_of

KINDS = {"NumPy": lambda x: np.float32(x) if isinstance(x, float) else np.array(x)[()], "tensor": torch.tensor}


def _dense(qkv, scalar):
    options = {"scale": scalar(0.25), "softcap": scalar(4.0), "dropout_p": scalar(0.5), "causal": scalar(True)}
    return tilewise.attention(*qkv, window=(scalar(3), scalar(0)), **options)


def _packed(qkv, scalar):
    q, k, v = (x[0].transpose(0, 1) for x in qkv)
    return tilewise.varlen_attention(q, k, v, AUTOMATIC.indices([0, 20]), scale=scalar(0.25), window=scalar([3, 1]))


def _cached(qkv, scalar):
    return tilewise.cached_attention(qkv[0][:, :, :1], *qkv[1:], scalar(9), splits=scalar(2), scale=scalar(0.25))


def _sdpa(qkv, scalar):
    return tilewise.scaled_dot_product_attention(*qkv, None, scalar(0.5), scalar(True), scale=scalar(0.25))


@pytest.mark.parametrize("scalar", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("call", [_dense, _packed, _cached, _sdpa])
def test_the_result_is_that_of_python_numbers(call, scalar):
    qkv, found = AUTOMATIC.qkv(20), []
    for kind in (scalar, lambda x: x):
        torch.manual_seed(1)
        found.append(call(qkv, kind))
    assert_same_bits(*found)


def test_a_numpy_float_as_an_fp8_scale():
    AUTOMATIC.require("fp8")
    q, k, v = AUTOMATIC.qkv(20, dim=128)
    q, k = q.to(torch.float8_e4m3fn), k.to(torch.float8_e4m3fn)
    assert_same_bits(*(tilewise.attention(q, k, v, q_scale=half) for half in (np.float32(0.5), 0.5)))


def test_a_compiled_call_follows_their_values():
    def call(q, k, v, scale, left):
        return tilewise.attention(q, k, v, scale=scale, window=(left, 0))

    torch.compiler.reset()
    compiled, qkv = torch.compile(call, backend="eager"), AUTOMATIC.qkv(20)
    for scale, left in ((0.25, 3), (0.5, 5)):
        assert_same_bits(compiled(*qkv, np.float32(scale), torch.tensor(left)), call(*qkv, scale, left))


@pytest.mark.parametrize("softcap", [1e30, 1e-30])
def test_an_extreme_softcap_that_float32_can_hold(backend, softcap):
    q, k, v = backend.qkv(20)
    found = results_of(backend.attention, q, k, v, None, None, softcap=softcap)
    compare(found, q, k, v, None, None, **({} if softcap > 1 else {"scale": 0.0}))
