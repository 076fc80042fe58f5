"""A call that repeats an earlier one skips its checks. One that differs in anything must not."""

import inspect
import weakref
from decimal import Decimal

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewise
from tests.support.backends import CPU, CUDA, HAS_GPU
from tests.support.memory import GuardBands, assert_same_bits
from tilewise import _dispatch
from tilewise._ops import repeated_training

DEVICE = CUDA if HAS_GPU else CPU


def normal(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def qkv(*names):
    return {name: normal(2, 2, 8, 64) for name in names}


def scores():
    return {
        "scale": 0.5,
        "window": (2, 0),
        "chunk": 2,
        "softcap": 1.0,
        "alibi_slopes": torch.ones(2, device=DEVICE),
        "sinks": torch.ones(2, device=DEVICE),
        "indices": ints(0).expand(2, 2, 8, 1),
        "k_scale": 2.0,
        "v_scale": 2.0,
        "return_lse": True,
        "out": normal(2, 2, 8, 64),
        "backend": "torch",
    }


def dense():
    others = {"causal": True, "mask": normal(8, 8) > 0, "bias": normal(8, 8), "dropout_p": 0.5, "q_scale": 2.0}
    others |= {"precision": "fp8", "deterministic": True} | scores()
    return tilewise.attention, qkv("q", "k", "v"), others


def cached():
    others = {"k": normal(2, 2, 8, 64), "v": normal(2, 2, 8, 64), "q_offsets": ints(0, 1, 2), "causal": False}
    others |= {"block_table": ints([1], [0]), "cache_rows": ints(1, 0), "left_padding": ints(1, 1), "splits": 2}
    others |= {"rotary": (normal(8, 2), normal(8, 2)), "rotary_interleaved": True, "batch_invariant": True}
    others |= {"parents": ints(-1).expand(2, 8), "precision": "fp8_fast"} | scores()
    return tilewise.cached_attention, qkv("q", "k_cache", "v_cache") | {"cache_lengths": ints(8, 8)}, others


def sdpa():
    others = {"attn_mask": normal(8, 8), "dropout_p": 0.5, "is_causal": True, "scale": 0.5, "enable_gqa": True}
    return tilewise.scaled_dot_product_attention, qkv("query", "key", "value"), others


# Each gives a public call, its required arguments, and a value other than the default for each of the rest.
each_call = pytest.mark.parametrize("example", [dense, cached, sdpa])


class Checked(Exception):
    pass


@pytest.fixture
def repeats(monkeypatch):
    """Tells whether a call gets its result without passing through the checks."""
    monkeypatch.setattr(_dispatch, "_plans", {})

    def checked(*arguments, **named):
        raise Checked

    def is_repeat(call, **arguments):
        with monkeypatch.context() as patch:
            for name in ("dense.dense_call", "cached.cached_call", "sdpa.dense_call", "sdpa._attend_jagged"):
                patch.setattr(f"tilewise._api.{name}", checked)
            try:
                call(**arguments)
            except Checked:
                return False
        return True

    return is_repeat


@each_call
def test_a_repeat_runs_on_its_own_tensors_and_keeps_none(repeats, example):
    (call, first, _), (_, second, _) = example(), example()
    assert not repeats(call, **first)
    wanted = call(**second)
    gone = weakref.ref(next(iter(second.values())))
    second = {name: x.clone() for name, x in second.items()}
    assert gone() is None
    assert repeats(call, **first)
    assert not call(**first).equal(wanted)
    assert call(**second).equal(wanted)


@each_call
def test_every_other_argument_makes_another_call(repeats, example):
    call, required, others = example()
    assert {*required, *others} == set(inspect.signature(call).parameters)
    call(**required)
    assert [name for name, value in others.items() if repeats(call, **required, **{name: value})] == []


class Tagged(torch.Tensor):
    pass


@each_call
def test_every_other_kind_of_tensor_makes_another_call(repeats, example):
    changes = {
        "dtype": torch.Tensor.half,
        "device": lambda x: x.to("meta"),
        "strides": lambda x: torch.stack([x, x], -1)[..., 0],
        "address": lambda x: GuardBands().place(x, misalign=1),
        "negated": torch._neg_view,
        "subclass": lambda x: x.as_subclass(Tagged),
        "sparse": torch.Tensor.to_sparse,
        "gradient": lambda x: x.detach().requires_grad_() if x.is_floating_point() else None,
        "list": torch.Tensor.tolist,
    }
    call, required, _ = example()
    call(**required)
    for name, x in required.items():
        assert [kind for kind, change in changes.items() if repeats(call, **required | {name: change(x)})] == []


@each_call
def test_a_mode_makes_another_call(repeats, example):
    call, required, _ = example()
    call(**required)
    counting = FlopCounterMode(display=False)
    for mode in (torch.autocast(DEVICE.type, torch.float16), counting, torch.autograd.forward_ad.dual_level()):
        with mode:
            assert not repeats(call, **required)


def test_a_call_without_gradients_does_not_stand_for_one_with(repeats):
    call, required, _ = sdpa()
    required["value"].requires_grad_()
    with torch.no_grad():
        call(**required)
        assert repeats(call, **required)
    assert [call(**required).requires_grad for _ in range(2)] == [True, True]


@pytest.mark.parametrize(
    ("name", "good", "bad"), [("chunk", 2, 2.0), ("window", (2, 0), (2.0, 0)), ("scale", 1.0, Decimal(1))]
)
def test_an_equal_value_of_a_bad_type_is_still_refused(name, good, bad):
    call, required, _ = cached()
    call(**required, **{name: good})
    with pytest.raises(TypeError, match=name):
        call(**required, **{name: bad})


def test_a_scale_in_a_tensor_is_read_at_each_call():
    (call, required, _), scale = sdpa(), torch.tensor(0.5)
    call(**required, scale=scale)
    assert call(**required, scale=scale.mul_(2)).equal(call(**required, scale=1.0))


def test_tensors_that_the_checks_replace_or_add_are_made_at_each_call(repeats):
    call, required, _ = sdpa()
    assert not call(**required, dropout_p=0.5).equal(call(**required, dropout_p=0.5))
    with torch.autocast(DEVICE.type, torch.float16):
        assert [call(**required).dtype for _ in range(2)] == [torch.float16] * 2


def test_one_tensor_in_two_places_does_not_stand_for_two():
    call, required, _ = sdpa()
    wanted = call(**required)
    _dispatch.forget_plans()
    call(**required | {"value": required["key"]})
    assert call(**required).equal(wanted)


@pytest.mark.parametrize("paged", [False, True])
def test_a_repeat_appends_and_autograd_sees_the_write(repeats, paged):
    call, required, _ = cached()
    required |= {"cache_lengths": ints(0, 0)} | ({"block_table": ints([0], [1])} if paged else {})
    call(**required, **qkv("k", "v"))
    assert repeats(call, **required, **qkv("k", "v"))
    new, version = qkv("k", "v"), required["v_cache"]._version
    found = call(**required, **new)
    assert (required["k_cache"].equal(new["k"]), required["v_cache"].equal(new["v"])) == (True, True)
    assert required["v_cache"]._version > version
    _dispatch.forget_plans()
    assert not repeats(call, **required, **new)
    assert call(**required, **new).equal(found)


def trained(*inputs, d_out, **options):
    """The output and the gradients, by place."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    out = tilewise.scaled_dot_product_attention(*inputs)
    found = torch.autograd.grad(out, [x for x in inputs if x.requires_grad], d_out, **options)
    return dict(enumerate((out, *found)))


@pytest.fixture
def warm(monkeypatch):
    """The inputs of a call whose forward and backward passes both repeat, and an upstream gradient."""
    monkeypatch.setattr(_dispatch, "_plans", {})
    *inputs, d_out = qkv("q", "k", "v", "d_out").values()
    for _ in range(2):
        trained(*inputs, d_out=d_out)
    return inputs, d_out


@pytest.mark.parametrize("mask", [None, torch.Tensor.bfloat16, torch.Tensor.signbit], ids=["plain", "bias", "mask"])
def test_both_passes_of_a_training_call_repeat(monkeypatch, mask):
    monkeypatch.setattr(_dispatch, "_plans", {})

    def drawn():
        return [*qkv("q", "k", "v").values(), *([mask(normal(8, 8))] if mask else [])]

    inputs, d_out = drawn(), normal(2, 2, 8, 64)
    wanted = trained(*inputs, d_out=d_out)
    trained(*drawn(), d_out=normal(2, 2, 8, 64))
    monkeypatch.delattr(repeated_training, "from_upstream")
    monkeypatch.delattr(_dispatch, "forward")
    assert_same_bits(trained(*inputs, d_out=d_out), wanted)


UPSTREAM = {
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "misaligned": lambda x: GuardBands().place(x, misalign=1),
    "negated": lambda x: torch._neg_view(-x),
    "sparse": torch.Tensor.to_sparse,
}


@pytest.mark.parametrize("change", UPSTREAM.values(), ids=UPSTREAM)
def test_a_repeat_takes_another_kind_of_upstream_gradient(warm, change):
    inputs, d_out = warm
    wanted = trained(*inputs, d_out=d_out)
    for upstream in (change(d_out), change(d_out), d_out):
        torch.testing.assert_close(trained(*inputs, d_out=upstream), wanted)


def test_a_repeat_takes_a_batch_of_upstream_gradients(warm):
    inputs, d_out = warm
    found = trained(*inputs, d_out=torch.stack([d_out, d_out]), is_grads_batched=True)
    torch.testing.assert_close(found[1][1], trained(*inputs, d_out=d_out)[1])


def test_a_repeat_takes_saved_tensors_that_a_hook_has_laid_out_anew(warm):
    inputs, d_out = warm
    wanted = trained(*inputs, d_out=d_out)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: x.transpose(1, 2).contiguous(), lambda x: x.transpose(1, 2)
    ):
        for _ in range(2):
            torch.testing.assert_close(trained(*inputs, d_out=d_out), wanted)


def test_a_repeat_has_no_second_derivative(warm):
    inputs, d_out = warm
    with pytest.raises(RuntimeError, match="second derivative"):
        trained(*inputs, d_out=d_out, create_graph=True)[1].sum().backward()


def test_a_repeat_follows_torchs_switch_for_determinism(warm, monkeypatch):
    (inputs, d_out), seen, backward = warm, [], _dispatch.backward
    monkeypatch.setattr(_dispatch, "backward", lambda *call: seen.append(call[1].deterministic) or backward(*call))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        trained(*inputs, d_out=d_out)
    finally:
        torch.use_deterministic_algorithms(False)
    assert seen == [True]


def test_a_repeat_notices_an_input_changed_in_place(warm):
    (q, k, v), d_out = warm
    out = tilewise.scaled_dot_product_attention(*(x.detach().requires_grad_() for x in (q, k, v)))
    k.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(d_out)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_repeat_recomputes_a_checkpointed_first_call(monkeypatch, reentrant):
    *inputs, d_out = qkv("q", "k", "v", "d_out").values()
    wanted = trained(*inputs, d_out=d_out)
    monkeypatch.setattr(_dispatch, "_plans", {})
    leaves = [x.requires_grad_() for x in inputs]
    checkpoint(tilewise.scaled_dot_product_attention, *leaves, use_reentrant=reentrant).backward(d_out)
    torch.testing.assert_close([x.grad for x in leaves], [*wanted.values()][1:])
