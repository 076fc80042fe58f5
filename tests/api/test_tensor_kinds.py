"""Tensors that are more than plain memory give what plain ones give, in every argument, forward and backward."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.caches import rotary_tables
from tests.support.memory import assert_same_bits
from tilewise import _dispatch


class _Tagged(torch.Tensor):
    pass


KINDS = {
    "asynchronous": AsyncCollectiveTensor,
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "subclass": lambda x: x.as_subclass(_Tagged),
    "negated": lambda x: x if x.dtype == torch.bool else torch._neg_view(-x),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@pytest.fixture(autouse=True)
def _only_plain_memory_reaches_a_plan(monkeypatch):
    """The `torch` backend would take any tensor, but a kernel reads from the address and nothing else."""
    signature = _dispatch._signature

    def checked(tensors):
        for x in tensors:
            assert x is None or x.numel() == 0 or (x.data_ptr() and not x.is_neg())
        return signature(tensors)

    monkeypatch.setattr(_dispatch, "_signature", checked)


def _plain(results):
    return [torch.empty(x.shape, dtype=x.dtype, device=x.device).copy_(x).as_subclass(torch.Tensor) for x in results]


def _same(found, wanted):
    for pair in zip(_plain(found), _plain(wanted), strict=True):
        assert_same_bits(*pair)


def _check_each_argument(run, tensors, kind, skip=()):
    wanted = run(**{name: x.clone() for name, x in tensors.items()})
    for odd in tensors.keys() - set(skip):
        _same(run(**{name: kind(x.clone()) if name == odd else x.clone() for name, x in tensors.items()}), wanted)


def _training(call):
    def run(d_out, d_lse, **tensors):
        learned = [tensors[name].requires_grad_() for name in ("q", "k", "v", "sinks")]
        out, lse = call(**tensors, deterministic=True, return_lse=True)
        return out, lse, *torch.autograd.grad((out, lse), learned, (d_out, d_lse))

    return run


def _floats(*shape):
    return AUTOMATIC.normal(*shape, dtype=torch.float32)


@each_kind
def test_dense(kind):
    q, k, v = AUTOMATIC.qkv(20)
    tensors = {"q": q, "k": k, "v": v, "bias": AUTOMATIC.normal(20, 20), "mask": _floats(20, 20) > -1}
    tensors |= {
        "sinks": _floats(2),
        "alibi_slopes": _floats(2),
        "d_out": torch.randn_like(q),
        "d_lse": _floats(1, 2, 20),
    }
    _check_each_argument(_training(tilewise.attention), tensors, kind)


@each_kind
def test_packed(kind):
    q, k, v = AUTOMATIC.packed_qkv(20)
    tensors = {"q": q, "k": k, "v": v, "q_offsets": AUTOMATIC.offsets([8, 12]), "k_offsets": AUTOMATIC.offsets([5, 15])}
    tensors |= {"sinks": _floats(2), "d_out": torch.randn_like(q), "d_lse": _floats(2, 20)}
    _check_each_argument(_training(tilewise.varlen_attention), tensors, kind)


def _cached_tensors():
    tensors = dict(zip(("q", "k", "v", "k_cache", "v_cache"), AUTOMATIC.qkv(1) + AUTOMATIC.qkv(16)[1:], strict=True))
    return tensors | {"cache_lengths": AUTOMATIC.indices([5])}


@each_kind
def test_cached(kind):
    def run(cos, sin, **tensors):
        return tilewise.cached_attention(**tensors, rotary=(cos, sin)), tensors["k_cache"], tensors["v_cache"]

    cos, sin = rotary_tables(16, 32, AUTOMATIC.device)
    tensors = _cached_tensors() | {"cos": cos, "sin": sin, "block_table": AUTOMATIC.indices([[0]])}
    tensors |= {"cache_rows": AUTOMATIC.indices([0]), "left_padding": AUTOMATIC.indices([1])}
    _check_each_argument(run, tensors, kind, skip=("k_cache", "v_cache") if kind is KINDS["negated"] else ())


@each_kind
def test_sdpa_and_quantising(kind):
    AUTOMATIC.require("fp8")

    def run(q, k, v):
        return tilewise.scaled_dot_product_attention(q, k, v), tilewise.quantize_fp8(v)[0].float()

    _check_each_argument(run, dict(zip("qkv", AUTOMATIC.qkv(20), strict=True)), kind)


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_a_negated_cache_is_not_written(name):
    tensors = _cached_tensors()
    negated = KINDS["negated"](tensors[name])
    with pytest.raises(ValueError, match=f"{name} is lazily negated"):
        tilewise.cached_attention(**tensors | {name: negated})
    assert_same_bits(
        tilewise.cached_attention(**tensors | {name: negated.resolve_neg()}), tilewise.cached_attention(**tensors)
    )


def test_sparse_and_empty_upstream_gradients():
    q, k, v = AUTOMATIC.qkv(20)
    out = tilewise.attention(q.requires_grad_(), k, v, deterministic=True)
    rows = torch.zeros(1, 2, 1, 64, dtype=torch.long, device=q.device)
    losses = [out.gather(2, rows, sparse_grad=sparse).sum() for sparse in (True, False)]
    assert_same_bits(*(torch.autograd.grad(loss, q, retain_graph=True)[0] for loss in losses))
    assert not torch.autograd.grad(out.sgn().sum(), q)[0].any()


@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
def test_autograd_notices_an_append(backend, name):
    (q, k, v), (_, k_cache, v_cache) = backend.qkv(1), backend.qkv(16)
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    loss = (caches[name] * torch.ones_like(k_cache, requires_grad=True)).sum()
    backend.cached_attention(q, k_cache, v_cache, 5, k=k, v=v)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_append_in_inference_mode():
    with torch.inference_mode():
        tensors = _cached_tensors()
        tilewise.cached_attention(**tensors)
    assert_same_bits(tensors["v_cache"][:, :, 5:6], tensors["v"])
