"""The calls as torch.library operators: opcheck, torch.compile and torch.export."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.caches import rotary_tables
from tests.support.memory import assert_same_bits
from tests.support.oracle import results_of


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


class _OperatorCalls(TorchDispatchMode):
    """Records the arguments that the public calls give to their operators."""

    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "tilewise":
            self.arguments[operator] = arguments
        return operator(*arguments, **keywords or {})


def _opcheck(step, operators):
    with _OperatorCalls() as calls:
        step()
    assert {operator.name() for operator in calls.arguments} == {f"tilewise::{name}" for name in operators}
    for operator, arguments in calls.arguments.items():
        differentiable = operator is torch.ops.tilewise.attention.default
        leaves = [
            x.detach().requires_grad_(differentiable and x.requires_grad) if isinstance(x, torch.Tensor) else x
            for x in arguments
        ]
        torch.library.opcheck(operator, leaves)


def test_opcheck_dense():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in AUTOMATIC.qkv(20, 30, kv_heads=1))
    options = {"bias": AUTOMATIC.normal(1, 2, 1, 30), "sinks": AUTOMATIC.normal(2, dtype=torch.float32)}
    _opcheck(
        lambda: results_of(tilewise.attention, q, k, v, q, causal=True, deterministic=True, **options),
        ["attention", "attention_backward"],
    )


def test_opcheck_packed():
    q, k, v = AUTOMATIC.packed_qkv(30)
    offsets = AUTOMATIC.offsets([10, 20])
    _opcheck(
        lambda: results_of(tilewise.varlen_attention, q, k, v, q, q_offsets=offsets, deterministic=True),
        ["attention", "attention_backward"],
    )


def test_opcheck_cached():
    (q, k, v), (_, *caches) = AUTOMATIC.qkv(1), AUTOMATIC.qkv(16)
    rotary = rotary_tables(16, 32, q.device)
    _opcheck(lambda: tilewise.cached_attention(q, *caches, 5, k=k, v=v, rotary=rotary), ["append", "attention"])


def test_compiled_training_serves_every_length_with_one_graph(backend):
    def layer(q, k, v):
        return backend.attention(q, k, v, causal=True, deterministic=True, return_lse=True)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for queries, keys, stance in ((20, 30, "default"), (45, 77, "fail_on_recompile")):
        q, k, v = backend.qkv(queries, keys)
        d_lse = backend.normal(*q.shape[:3], dtype=torch.float32)
        with torch.compiler.set_stance(stance):
            assert_same_bits(results_of(compiled, q, k, v, q, d_lse), results_of(layer, q, k, v, q, d_lse))


def test_compiled_packed_training_with_score_options():
    def layer(q, k, v, offsets, sinks):
        slopes = torch.full_like(sinks, 0.1)
        return tilewise.varlen_attention(q, k, v, offsets, window=(9, 2), softcap=3.0, alibi_slopes=slopes, sinks=sinks)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths in ([10, 20], [7, 0, 40]):
        q, k, v = AUTOMATIC.packed_qkv(sum(lengths))
        options = {"offsets": AUTOMATIC.offsets(lengths), "sinks": AUTOMATIC.normal(2, dtype=torch.float32)}
        assert_same_bits(results_of(compiled, q, k, v, q, **options), results_of(layer, q, k, v, q, **options))


def test_compiled_decode_writes_to_the_cache():
    def step(q, k, v, k_cache, v_cache, lengths, rotary):
        return tilewise.cached_attention(q, k_cache, v_cache, lengths, k=k, v=v, rotary=rotary)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True, dynamic=True)
    _, *caches = AUTOMATIC.qkv(16)
    copies, rotary = [cache.clone() for cache in caches], rotary_tables(16, 32, AUTOMATIC.device)
    for lengths in (5, 6, AUTOMATIC.indices([7])):
        qkv = AUTOMATIC.qkv(1)
        assert_same_bits(compiled(*qkv, *caches, lengths, rotary), step(*qkv, *copies, lengths, rotary))
        assert_same_bits(torch.cat(caches), torch.cat(copies))


def test_compiled_fp8_and_merge():
    AUTOMATIC.require("fp8")

    def layer(q, k, v):
        part = tilewise.attention(q, k, v, precision="fp8", return_lse=True)
        return tilewise.merge_attention([part, part])[0]

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    for length in (40, 150):
        qkv = AUTOMATIC.qkv(length, dim=128)
        assert_same_bits(compiled(*qkv), layer(*qkv))


class _Block(torch.nn.Module):
    def forward(self, fused):
        q, k, v = (x.transpose(1, 2) for x in fused.unbind(2))
        return tilewise.attention(q, k, v, causal=True, deterministic=True).transpose(1, 2).flatten(2) * 2


@pytest.mark.gpu
def test_inductor_agrees_on_strides_and_gradients():
    fused = AUTOMATIC.normal(2, 200, 3, 2, 64).requires_grad_()
    compiled = torch.compile(_Block(), fullgraph=True, dynamic=True, options={"compile_threads": 1})
    found, wanted = compiled(fused), _Block()(fused)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(out, fused, wanted.detach()) for out in (found, wanted)))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(strict):
    length = torch.export.Dim("length", min=2, max=4096)
    example = AUTOMATIC.normal(2, 20, 3, 2, 64)
    program = torch.export.export(_Block(), (example,), dynamic_shapes=({1: length},), strict=strict)
    assert torch.ops.tilewise.attention.default in [node.target for node in program.graph.nodes]
    fused = AUTOMATIC.normal(2, 45, 3, 2, 64)
    assert_same_bits(program.module()(fused), _Block()(fused))


def test_meta_tensors_give_shapes():
    q, k, v = (x.to("meta") for x in AUTOMATIC.qkv(5, 7, v_dim=32))
    out, lse = tilewise.attention(q, k, v, return_lse=True)
    assert (out.shape, out.device.type, lse.shape, lse.dtype) == ((1, 2, 5, 32), "meta", (1, 2, 5), torch.float32)
