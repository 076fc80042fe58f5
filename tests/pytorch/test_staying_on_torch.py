"""A program that works without `replace_sdpa` works inside it, and is told once when a call stays on torch."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jvp, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.oracle import compare, results_of
from tilewise.compat import _sdpa_kernels


@pytest.fixture(autouse=True)
def _nothing_warned_yet(monkeypatch):
    monkeypatch.setattr(_sdpa_kernels, "_warned", set())


def attend(x, **options):
    return sdpa(x, x.flip(-2), x, is_causal=True, **options)


def loss(x):
    return attend(x).square().sum()


def dual(x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(x, x.flip(-1)))).tangent


def penalty(x):
    bias = x[0, 0, :, :5].clone().requires_grad_()
    out = sdpa(x.requires_grad_(), x, x, bias) + attend(x)
    gradients = torch.autograd.grad(out.square().sum(), (x, bias), create_graph=True)
    return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), (x, bias))


def penalty_through_vmap(x):
    (gradient,) = torch.autograd.grad(vmap(loss)(x.requires_grad_()[None]).sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


def dual_upstream(x):
    out = attend(x.requires_grad_())
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(out, x, forward_ad.make_dual(torch.ones_like(out), out.detach()))
        return forward_ad.unpack_dual(gradient).tangent


def meta_learning(x):
    return torch.autograd.grad(grad(loss)(x.requires_grad_()).square().sum(), x)


def strided_nested(x):
    nested = torch.nested.nested_tensor([x[0], x[0, :, :3]])
    return sdpa(nested, nested, nested).unbind()


def in_place(x):
    out = attend(x.requires_grad_().transpose(1, 2))
    return torch.autograd.grad(out.mul_(2).view(-1).square().sum(), x)


def jvp_under_autocast(x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return jvp(attend, (x,), (x,))


STAYING = {
    "jvp": (lambda x: jvp(attend, (x,), (x,)), "forward-mode"),
    "jvp under autocast": (jvp_under_autocast, "forward-mode"),
    "dual tensors": (dual, "forward-mode"),
    "hessian": (hessian(loss), "forward-mode"),
    "grad of grad": (grad(lambda x: grad(loss)(x).square().sum()), "second derivative"),
    "backward through grad": (meta_learning, "second derivative"),
    "double backward": (penalty, "second derivative"),
    "double backward through vmap": (penalty_through_vmap, "second derivative"),
    "a dual upstream gradient": (dual_upstream, "second derivative"),
    "functionalize": (functionalize(attend), "functionalize"),
    "strided nested tensors": (strided_nested, "nested tensor"),
    "no head dim": (lambda x: sdpa(x[..., :0], x[..., :0], x, scale=1.0), "head dim 0"),
}
TAKEN = {
    "vmap": lambda x: vmap(attend)(torch.stack([x, -x])),
    "per-sample gradients": lambda x: vmap(grad(loss))(torch.stack([x, -x])),
    "a vectorised jacobian": lambda x: torch.autograd.functional.jacobian(loss, x, vectorize=True),
    "a view of the output, changed in place": in_place,
    "the same under grad": grad(lambda x: attend(x.transpose(1, 2)).mul_(2).view(-1).square().sum()),
}


def warnings_with_the_same_results(program):
    x = AUTOMATIC.normal(1, 2, 5, 8, dtype=torch.float32)
    with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        wanted = program(x.clone())
        with tilewise.replace_sdpa():
            for _ in range(2):
                torch.testing.assert_close(program(x.clone()), wanted, rtol=1e-4, atol=1e-3)
    return [str(warning.message) for warning in caught if "replace_sdpa" in str(warning.message)]


@pytest.mark.parametrize(("program", "cause"), STAYING.values(), ids=STAYING)
def test_what_tilewise_cannot_take_warns_once(program, cause):
    (warning,) = warnings_with_the_same_results(program)
    assert cause in warning


@pytest.mark.parametrize("program", TAKEN.values(), ids=TAKEN)
def test_what_tilewise_takes_does_not_warn(runs, program):
    assert warnings_with_the_same_results(program) == []
    assert len(runs) == 2


def test_a_backward_pass_on_torch_drops_the_same_weights():
    """With v the identity, the output is the weights that were kept."""
    q, k, d_out = AUTOMATIC.normal(3, 1, 2, 16, 16, dtype=torch.float32)
    qkv = [x.requires_grad_() for x in (q, k, torch.eye(16, device=q.device).repeat(1, 2, 1, 1))]
    with tilewise.replace_sdpa(), sdpa_kernel(SDPBackend.MATH):
        out = sdpa(*qkv, dropout_p=0.5)
    with pytest.warns(RuntimeWarning, match="second derivative"):
        found = dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, qkv, d_out, create_graph=True), strict=True))
    compare(found, *qkv, d_out, dropout_factors=(out != 0) * 2.0)


def test_the_block_leaves_the_dispatcher_as_it_was():
    name = "aten::scaled_dot_product_attention"
    before = torch._C._dispatch_dump_table(name)
    with tilewise.replace_sdpa():
        torch._C._dispatch_check_invariants(name)
    torch._C._dispatch_check_invariants(name)
    assert torch._C._dispatch_dump_table(name) == before


def test_a_call_that_torch_refuses_too_gets_torchs_error():
    x = torch.ones(1, 2, 5, 8)
    with tilewise.replace_sdpa(), pytest.raises(RuntimeError, match="Expected query, key, and value to have the same"):
        sdpa(x, x.double(), x)
    assert not _sdpa_kernels._warned


@pytest.mark.gpu
def test_the_output_lies_as_that_of_torchs_backend(runs):
    q, k, v, d_out = AUTOMATIC.normal(4, 2, 2, 150, 64)
    for backend in (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH):
        with sdpa_kernel([backend, SDPBackend.MATH], set_priority=True):
            strides = sdpa(q, k, v).stride()
            found = results_of(tilewise.replace_sdpa()(sdpa), q, k, v, d_out)
        assert found["out"].stride() == strides
        compare(found, q, k, v, d_out)
    assert len(runs) == 2


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_lower_right_bias_runs_on_tilewise(runs, mode):
    from torch.nn.attention.bias import causal_lower_right

    q, k, v = AUTOMATIC.qkv(5, 9)
    with mode(), tilewise.replace_sdpa():
        out = sdpa(q, k, v, causal_lower_right(5, 9))
    assert len(runs) == 1
    compare({"out": out}, q, k, v, causal=True)
