"""`explain` takes the arguments of each attention call, and changes nothing."""

import pytest
import torch

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.memory import assert_same_bits
from tilewise import _dispatch


@pytest.fixture
def problems(monkeypatch):
    """Each problem that a backend is chosen for."""
    seen, choose = [], _dispatch.choose
    monkeypatch.setattr(_dispatch, "_plans", {})
    monkeypatch.setattr(_dispatch, "choose", lambda problem, *rest: seen.append(problem) or choose(problem, *rest))
    return seen


def test_dense_by_position_or_by_name(problems):
    q, k, v = AUTOMATIC.qkv(20)
    assert tilewise.explain(q, k, v, causal=True) == tilewise.explain(q=q, k=k, v=v, causal=True)
    tilewise.attention(q, k, v, causal=True)
    assert problems[0] == problems[-1]


def test_packed_draws_no_seed(problems):
    qkv, options = AUTOMATIC.packed_qkv(20), {"q_offsets": AUTOMATIC.offsets([5, 15]), "dropout_p": 0.5}
    torch.manual_seed(1)
    wanted = tilewise.varlen_attention(*qkv, **options)
    torch.manual_seed(1)
    tilewise.explain(*qkv, **options)
    assert problems[0] == problems[-1]
    assert_same_bits(tilewise.varlen_attention(*qkv, **options), wanted)


def test_cached_writes_nothing(problems):
    (q, k, v), (_, *caches) = AUTOMATIC.qkv(1), AUTOMATIC.qkv(16)
    before = torch.cat(caches)
    tilewise.explain(q, *caches, cache_lengths=5, k=k, v=v)
    assert_same_bits(torch.cat(caches), before)
    with pytest.raises(ValueError, match="but q and k_cache need"):
        tilewise.explain(q, *caches, cache_lengths=5, k=k[:, :1], v=v)
    tilewise.cached_attention(q, *caches, 5, k=k, v=v)
    assert problems[0] == problems[-1]


def test_arguments_that_the_call_does_not_take():
    qkv = AUTOMATIC.qkv(20)
    for name in ("is_causal", "draw_seed"):
        with pytest.raises(TypeError, match=f"explain takes the arguments of attention here: .*'{name}'"):
            tilewise.explain(*qkv, **{name: True})
    with pytest.raises(TypeError, match="by name"):
        tilewise.explain(*qkv, 5)
