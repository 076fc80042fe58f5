"""`vmap` and `grad` give each entry what a call of its own gives in float64."""

import pytest
import torch
from torch.func import grad, jacrev, vjp, vmap

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.flex import bound, causal, compare_flex, relative_bias, relative_bias_tensors
from tests.support.oracle import Padding, compare
from tilewise._reference import reference_attention

ENTRIES = 3
SHAPES = {"q": (2, 4, 5, 16), "k": (2, 2, 7, 16), "v": (2, 2, 7, 16), "d_out": (2, 4, 5, 16), "d_lse": (2, 4, 5)}
LEARNED = ("q", "k", "v", "bias", "sinks")
# The options' shapes, the mapped axes, and how many forward passes it takes.
CASES = {
    "all": ({}, dict.fromkeys(SHAPES, 0), 1),
    "inner axes": ({}, {"q": 2, "k": 4, "v": 1}, 1),
    "only q": ({"mask": (5, 7), "alibi_slopes": (2, 4)}, {"q": 0}, 1),
    "only upstream": ({"bias": (4, 5, 7)}, {"d_out": 0}, 1),
    "mapped bias": ({"bias": (2, 1, 5, 7), "alibi_slopes": (4,)}, {"bias": 1, "alibi_slopes": 0}, 1),
    "shared bias and sinks": ({"bias": (4, 1, 7), "sinks": (4,)}, {"q": 0, "v": 0}, 1),
    "mapped sinks": ({"sinks": (4,)}, {"sinks": 1}, ENTRIES),
    "a mask that folding would repeat": ({"mask": (2, 1, 5, 7)}, {"q": 0}, ENTRIES),
}


def normal(*shape):
    return AUTOMATIC.normal(*shape, dtype=torch.float32)


def results(tensors, call=tilewise.attention, **options):
    learned = {name: tensors[name] for name in LEARNED if name in tensors}
    options |= {name: tensors[name] for name in ("mask", "alibi_slopes") if name in tensors}
    (out, lse), pull_back = vjp(lambda learned: call(**learned, **options, return_lse=True), learned)
    (gradients,) = pull_back((tensors["d_out"], tensors["d_lse"]))
    return {"out": out, "lse": lse} | {f"d{name}": x for name, x in gradients.items()}


def entry_of(tensors, axes, entry):
    return {name: x if axes.get(name) is None else x.select(axes[name], entry) for name, x in tensors.items()}


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(("extra", "axes", "launches"), CASES.values(), ids=CASES)
def test_each_entry_gets_its_own_results(runs, extra, axes, launches, batch):
    tensors = {}
    for name, shape in (SHAPES | extra).items():
        shape = (batch, *shape[1:]) if shape[0] == 2 else shape
        x = normal(*shape) if name not in axes else normal(ENTRIES, *shape).movedim(0, axes[name])
        tensors[name] = x > -1 if name == "mask" else x
    found = vmap(results, ({name: axes.get(name) for name in tensors},))(tensors, causal=True)
    assert len(runs) == (1 if batch == 1 and "mask" in extra else launches)
    for entry in range(ENTRIES):
        compare({name: x[entry] for name, x in found.items()}, **entry_of(tensors, axes, entry), causal=True)


def test_nested_maps_and_an_ordinary_backward_pass():
    q, k, v, d_out = normal(4, 2, 3, 1, 2, 5, 16)
    bias = normal(5, 5).requires_grad_()
    out = vmap(vmap(lambda *qkv: tilewise.attention(*qkv, bias=bias)))(*(x.requires_grad_() for x in (q, k, v)))
    *d_qkv, d_bias = torch.autograd.grad(out, (q, k, v, bias), d_out)
    found = {name: x.flatten(0, 2) for name, x in zip(("out", "dq", "dk", "dv"), (out, *d_qkv), strict=True)}
    compare(found | {"dbias": d_bias}, *(x.detach().flatten(0, 2) for x in (q, k, v, d_out)), bias=bias.detach())


def per_sample_gradients(attend):
    def loss(weights, x):
        return attend(*(x @ weights).unbind()).square().sum()

    return vmap(grad(loss), (None, 0))


@pytest.mark.parametrize("compiled", [False, True])
def test_per_sample_gradients(compiled):
    weights, samples = normal(3, 1, 1, 8, 8).double(), normal(ENTRIES, 1, 2, 5, 8).double()
    ours = per_sample_gradients(lambda *qkv: tilewise.attention(*qkv, causal=True, backend="torch"))
    found = (torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours)(weights, samples)
    exact = per_sample_gradients(lambda *qkv: reference_attention(*qkv, causal=True)[0])(weights, samples)
    torch.testing.assert_close(found, exact)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_the_randomness_of_vmap(randomness):
    """With v the identity, the output is the weights that were kept."""
    q, k, d_out = normal(3, 1, 2, 16, 16)
    v, d_lse = torch.eye(16, device=q.device).expand(1, 2, 16, 16), normal(1, 2, 16)
    tensors = {"q": q, "k": k, "v": v, "d_out": d_out, "d_lse": d_lse}
    copies = {name: x.expand(2, *x.shape) for name, x in tensors.items()}
    found = vmap(results, randomness=randomness)(copies, dropout_p=0.5)
    kept = found["out"] != 0
    assert torch.equal(*kept) == (randomness == "same")
    for entry in range(2):
        compare({name: x[entry] for name, x in found.items()}, **tensors, dropout_factors=kept[entry] * 2.0)


def test_packed_sequences_with_mapped_offsets():
    q, k, v = normal(3, 2, 9, 2, 16)
    offsets = torch.stack([AUTOMATIC.offsets([4, 5]), AUTOMATIC.offsets([7, 2])])
    out = vmap(tilewise.varlen_attention)(q, k, v, offsets)
    for entry in range(2):
        padding = Padding.from_offsets(offsets[entry])
        found, *qkv = (padding.dense(x[entry]) for x in (out, q, k, v))
        compare({"out": found}, *qkv, mask=padding.mask_with(padding))


def test_functions_and_their_tensors():
    q, k, v, d_out = normal(4, 2, 1, 2, 9, 16)
    learned, starts = relative_bias_tensors(2, q.device), torch.tensor([0, 3], device=q.device)

    def block_mask(start):
        return tilewise.create_block_mask(lambda *at: causal(*at) & (at[3] >= start), None, None, 9, 9, q.device)

    def run(q, k, v, d_out, start):
        def attend(q, k, v, *learned):
            return tilewise.flex_attention(q, k, v, bound(relative_bias, learned), block_mask(start))

        out, pull_back = vjp(attend, q, k, v, *learned)
        return dict(zip(("out", "dq", "dk", "dv", "d0", "d1"), (out, *pull_back(d_out)), strict=True))

    found = vmap(run)(q, k, v, d_out, starts)
    for i in range(2):
        entry = {name: x[i] for name, x in found.items()}
        compare_flex(entry, q[i], k[i], v[i], d_out[i], None, relative_bias, learned, block_mask(starts[i]))


def test_jacobians():
    q, k, v = normal(3, 1, 1, 3, 4).double()
    exact = jacrev(lambda q: reference_attention(q, k, v)[0])(q)

    def attend(q):
        return tilewise.attention(q, k, v, backend="torch")

    torch.testing.assert_close(jacrev(attend)(q), exact)
    torch.testing.assert_close(torch.autograd.functional.jacobian(attend, q, vectorize=True), exact)
    out, rows = attend(q.requires_grad_()), torch.eye(12, dtype=q.dtype, device=q.device).view(12, *q.shape)
    by_row = vmap(lambda d_out: torch.autograd.grad(out, q, d_out, retain_graph=True)[0])(rows)
    torch.testing.assert_close(by_row.view(exact.shape), exact)


def test_calls_without_gradients():
    AUTOMATIC.require("fp8")
    x = AUTOMATIC.normal(2, 1, 2, 6, 64)
    for call in (
        lambda x: tilewise.attention(x, x, x, precision="fp8"),
        lambda x: tilewise.cached_attention(x[:, :, :1], x, x, 4),
    ):
        torch.testing.assert_close(vmap(call)(x), torch.stack([call(entry) for entry in x]))
        assert vmap(call)(x[:0]).shape[0] == 0


@pytest.mark.gpu
def test_per_sample_gradients_in_16_bits():
    shapes = dict.fromkeys(("q", "k", "v", "d_out"), (2, 2, 300, 64))
    tensors = {name: AUTOMATIC.normal(ENTRIES, *shape) for name, shape in shapes.items()}
    tensors["d_lse"] = normal(ENTRIES, 2, 2, 300)
    found = vmap(results)(tensors, causal=True)
    for entry in range(ENTRIES):
        own = entry_of(tensors, dict.fromkeys(tensors, 0), entry)
        compare({name: x[entry] for name, x in found.items()}, **own, causal=True)
