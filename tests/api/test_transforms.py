"""The transforms and derivatives that a kernel would silently get wrong are refused."""

import pytest
import torch
from torch.autograd import forward_ad

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.memory import assert_same_bits

CALLS = {
    "attention": lambda x: tilewise.attention(x, x, x),
    "sdpa": lambda x: tilewise.scaled_dot_product_attention(x, x, x),
    "varlen": lambda x: tilewise.varlen_attention(*[x[0].transpose(0, 1)] * 3, AUTOMATIC.indices([0, 20])),
    "cached": lambda x: tilewise.cached_attention(x, x, x, 20),
    "quantize": lambda x: tilewise.quantize_fp8(x)[1],
}


def _jvp(call, x):
    return torch.func.jvp(call, (x,), (x,))


def _dual(x):
    return forward_ad.make_dual(x, torch.ones_like(x))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_jvp_is_refused(call):
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        _jvp(call, AUTOMATIC.normal(1, 2, 20, 64))


def test_a_second_derivative_under_torch_func_is_refused():
    x, first = AUTOMATIC.normal(1, 2, 20, 64), torch.func.grad(lambda x: CALLS["attention"](x).sum())
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.func.grad(lambda x: first(x).sum())(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        first(x.requires_grad_()).sum().backward()


def test_vmap_does_not_hide_a_gradient_that_is_not_computed():
    x, learned = AUTOMATIC.normal(1, 2, 20, 64), AUTOMATIC.normal(3, 1, 2, 20, 64).requires_grad_()
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        torch.vmap(lambda y: tilewise.attention(x, x, x, alibi_slopes=y[0, :, 0, 0]))(learned)
    with pytest.raises(ValueError, match="q requires a gradient"):
        torch.vmap(CALLS["cached"])(learned)


def test_writes_to_a_cache_and_functionalize_are_refused():
    x, slots = AUTOMATIC.normal(1, 2, 20, 64), AUTOMATIC.indices([0])
    for write in (
        lambda y: tilewise.cached_attention(y, x, x, 0, k=y, v=y),
        lambda y: tilewise.write_cache(y[:, :, 0], None, x, None, slots),
    ):
        with pytest.raises(RuntimeError, match=r"writes to a cache, so it does not run under torch\.func"):
            torch.vmap(write)(x[None])
    with pytest.raises(RuntimeError, match="functionalize"):
        torch.func.functionalize(CALLS["attention"])(x)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_every_call_refuses_a_dual_tensor(call):
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        call(_dual(AUTOMATIC.normal(1, 2, 20, 64)))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks", "alibi_slopes"])
def test_any_input_with_a_tangent_is_refused(backend, name):
    inputs = dict(zip("qkv", backend.qkv(20), strict=True))
    inputs.setdefault(name, backend.normal(20 if name == "bias" else 2))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        backend.attention(**inputs | {name: _dual(inputs[name])})


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_a_refused_append_leaves_the_cache_as_it_was(backend, name):
    tokens, (_, *caches) = dict(zip("qkv", backend.qkv(1), strict=True)), backend.qkv(16)
    before = torch.cat(caches)
    with forward_ad.dual_level():
        tokens[name] = _dual(tokens[name])
        with pytest.raises(RuntimeError, match="no forward-mode derivative"):
            backend.cached_attention(tokens.pop("q"), *caches, 5, **tokens)
    assert_same_bits(torch.cat(caches), before)


def test_transformed_upstream_gradients(backend):
    q, k, v = backend.qkv(20)
    out = backend.attention(q.requires_grad_(), k, v, deterministic=True)

    def gradient(d_out, **options):
        return torch.autograd.grad(out, q, d_out, retain_graph=True, **options)[0]

    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        gradient(_dual(k))
    assert_same_bits(torch.vmap(gradient)(k[None])[0], gradient(k))
    assert_same_bits(gradient(k[None], is_grads_batched=True)[0], gradient(k))
    out = tilewise.flex_attention(q, k, v, lambda score, *at: 2 * score, backend="torch")
    with pytest.raises(RuntimeError, match="one upstream gradient at a time"):
        gradient(k[None], is_grads_batched=True)


def _with_forward_ad(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(_dual(x))).tangent


@pytest.mark.parametrize("transform", [_jvp, _with_forward_ad], ids=["jvp", "dual"])
def test_compiling_does_not_hide_forward_mode(transform):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: transform(CALLS["attention"], x), backend="aot_eager")
    with pytest.raises(RuntimeError, match="no forward-mode derivative"):
        compiled(AUTOMATIC.normal(1, 2, 20, 64))


def test_a_function_compiled_earlier_refuses_a_dual_tensor():
    torch.compiler.reset()
    compiled, x = torch.compile(CALLS["attention"], backend="aot_eager"), AUTOMATIC.normal(1, 2, 20, 64)
    wanted = compiled(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        compiled(_dual(x))
    assert_same_bits(compiled(x), wanted)
