"""torch.func transforms and forward-mode derivatives are refused, where a kernel would silently get them wrong."""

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
TRANSFORMS = {
    "vmap": lambda call, x: torch.vmap(call)(x[None]),
    "grad": lambda call, x: torch.func.grad(lambda x: call(x.detach()).sum())(x),
    "jvp": lambda call, x: torch.func.jvp(call, (x,), (x,)),
}


def _dual(x):
    return forward_ad.make_dual(x, torch.ones_like(x))


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_torch_func_is_refused(call, transform):
    with pytest.raises(RuntimeError, match=r"does not run under torch\.func"):
        transform(call, AUTOMATIC.normal(1, 2, 20, 64))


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


def test_transformed_upstream_gradients_are_refused(backend):
    q, k, v = backend.qkv(20)
    out = backend.attention(q.requires_grad_(), k, v)

    def gradient(d_out, **options):
        return torch.autograd.grad(out, q, d_out, retain_graph=True, **options)

    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        gradient(_dual(k))
    with pytest.raises(RuntimeError, match=r"does not run under torch\.func"):
        torch.vmap(gradient)(k[None])
    with pytest.raises(RuntimeError, match="one upstream gradient at a time"):
        gradient(k[None], is_grads_batched=True)


def _with_forward_ad(call, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(call(_dual(x))).tangent


@pytest.mark.parametrize("transform", [*TRANSFORMS.values(), _with_forward_ad], ids=[*TRANSFORMS, "dual"])
def test_compiling_does_not_hide_a_transform(transform):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: transform(CALLS["attention"], x), backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"does not run under torch\.func|no forward-mode derivative"):
        compiled(AUTOMATIC.normal(1, 2, 20, 64))


def test_a_function_compiled_earlier_refuses_a_dual_tensor():
    torch.compiler.reset()
    compiled, x = torch.compile(CALLS["attention"], backend="aot_eager"), AUTOMATIC.normal(1, 2, 20, 64)
    wanted = compiled(x)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        compiled(_dual(x))
    assert_same_bits(compiled(x), wanted)
