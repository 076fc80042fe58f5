"""`out=` on each forward call."""

import pytest
import torch

import tilewise
from tests.support.memory import GuardBands, assert_same_bits, poisoned


def call_of(backend, name):
    """A function of q and options, and its q."""
    q, k, v = backend.qkv(40, batch=2)
    if name == "dense":
        return lambda q, **options: backend.attention(q, k, v, causal=True, **options), q
    if name == "cached":
        return lambda q, **options: backend.cached_attention(q, k, v, 0, k=k.clone(), v=v.clone(), **options), q
    q, k, v = backend.packed_qkv(40)
    return lambda q, **options: backend.varlen_attention(q, k, v, backend.offsets([9, 30]), **options), q


@pytest.mark.parametrize("name", ["dense", "packed", "cached"])
def test_any_out_is_filled_and_returned(backend, name, monkeypatch):
    (call, q), bands = call_of(backend, name), GuardBands()
    wanted, blank = call(q, return_lse=True), poisoned(q.shape, q.dtype, q.device)
    strided = bands.place(blank, order=list(reversed(range(q.ndim))), misalign=1)
    own = q.clone()
    for queries, out in ((q, strided), (own, own)):
        returned, lse = call(queries, out=out, return_lse=True)
        assert returned is out
        assert_same_bits({"out": out, "lse": lse}, dict(zip(("out", "lse"), wanted, strict=True)))
    bands.assert_intact(strided)

    # One that lies as the output would is written by the kernel, and autograd learns of it.
    if backend.name != "torch" and not backend.simulated:
        monkeypatch.setattr(torch.Tensor, "copy_", None)
    version = blank._version
    assert_same_bits(call(q, out=blank), wanted[0])
    assert blank._version > version


def test_compiled(device):
    q, k, v = torch.randn(3, 1, 2, 9, 16, device=device)
    out = torch.empty_like(q)
    torch.compile(lambda out: tilewise.attention(q, k, v, out=out), fullgraph=True, backend="aot_eager")(out)
    assert_same_bits(out, tilewise.attention(q, k, v))


@pytest.mark.parametrize(
    ("out", "words"),
    [
        (torch.zeros(1, 2, 3, 8), r"out has shape \(1, 2, 3, 8\)"),
        (torch.zeros(1, 2, 3, 16).half(), "out is torch.float16"),
        (torch.zeros(16).expand(1, 2, 3, 16), "out is an expanded view"),
        (torch.zeros(1, 2, 3, 16, requires_grad=True), "a call with out has no backward pass, but out"),
    ],
)
def test_a_bad_out_leaves_the_cache_alone(out, words):
    q, cache = torch.ones(1, 2, 3, 16), torch.zeros(1, 2, 8, 16)
    with pytest.raises((TypeError, ValueError), match=words):
        tilewise.cached_attention(q, cache, cache, 0, k=q, v=q, out=out)
    assert not cache.any()


def test_gradients_are_refused():
    q = torch.ones(1, 2, 3, 16, requires_grad=True)
    with pytest.raises(ValueError, match="a call with out has no backward pass, but q"):
        tilewise.attention(q, q, q, out=torch.empty(1, 2, 3, 16))
