"""The arguments and results of `flex_attention`, and how it works with the rest of torch."""

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask
from torch.utils.checkpoint import checkpoint

import tilewise
from tests.support.backends import AUTOMATIC, CPU_BACKENDS
from tests.support.flex import bound, causal, check_flex, compare_flex, relative_bias, relative_bias_tensors
from tests.support.graphs import captured
from tests.support.memory import assert_same_bits

TORCH = CPU_BACKENDS["torch"]


def _causal_mask(backend, queries, keys, **options):
    return tilewise.create_block_mask(causal, None, None, queries, keys, backend.device, **options)


@pytest.mark.parametrize(("queries", "keys", "block_size"), [(300, 200, 128), (70, 330, (48, 80)), (3, 260, 64)])
def test_a_score_function_with_a_mask_and_grouped_heads(backend, queries, keys, block_size):
    shift = torch.tensor(keys - queries, device=backend.device)
    block_mask = tilewise.create_block_mask(
        lambda b, h, q, k: (q + shift >= k) & (k >= 40 * h), None, 4, queries, keys, backend.device, block_size
    )
    qkv, learned = backend.qkv(queries, keys, heads=4, kv_heads=2), relative_bias_tensors(4, backend.device)
    check_flex(backend, *qkv, relative_bias, learned, block_mask, through_lse=True)


def test_keys_shared_by_the_batch(backend):
    q, k, v = backend.qkv(130, batch=2)
    check_flex(backend, q, k[:1], v[:1], block_mask=_causal_mask(backend, 130, 130), scale=0.2)


@pytest.mark.parametrize("masked", [False, True])
def test_max_scores(backend, masked):
    block_mask = (
        tilewise.create_block_mask(lambda b, h, q, k: q > k, 1, 1, 130, 130, backend.device) if masked else None
    )
    found = check_flex(backend, *backend.qkv(130), block_mask=block_mask, backward=False, max_scores=True)
    assert found["max_scores"][:, :, 0].isneginf().all() == masked


def test_the_lowest_float_as_a_mask():
    def lowest_above(score, b, h, q, k):
        return torch.where(q > k, score, torch.finfo(torch.float32).min)

    q, k, v = TORCH.qkv(9, dtype=torch.float32)
    torch.testing.assert_close(tilewise.flex_attention(q, k, v, lowest_above)[:, :, 0], v.mean(2))


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(backend, queries, keys):
    inputs = [x.requires_grad_() for x in (*backend.qkv(queries, keys), *relative_bias_tensors(2, backend.device))]
    out, aux = tilewise.flex_attention(
        *inputs[:3],
        bound(relative_bias, inputs[3:]),
        _causal_mask(backend, queries, keys),
        return_aux=AuxRequest(True, True),
        backend=backend.name,
    )
    assert out.shape == inputs[0].shape
    assert torch.stack(aux).isneginf().all()
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_equals_torchs(monkeypatch):
    monkeypatch.setattr(torch_flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    qkv = TORCH.qkv(70, 150, batch=2, heads=4, kv_heads=2, v_dim=32, dtype=torch.float32)
    block_mask = torch_flex.create_block_mask(causal, None, None, 70, 150, "cpu", 32)
    arguments = *qkv, bound(relative_bias, relative_bias_tensors(4, "cpu")), block_mask, 0.3, True
    wanted = torch_flex.flex_attention(*arguments)
    out, lse = tilewise.flex_attention(*arguments, True, {"BLOCK_M": 64, "BACKEND": "TRITON"})
    torch.testing.assert_close(out, wanted)
    torch.testing.assert_close(tilewise.flex_attention(*arguments, return_aux=AuxRequest(lse=True))[1].lse, lse)
    assert tilewise.flex_attention(*arguments, return_aux=AuxRequest())[1] == AuxOutput()


def test_lists_of_fewer_axes_and_int64():
    qkv, block_mask = TORCH.qkv(100), _causal_mask(TORCH, 100, 100, BLOCK_SIZE=32, separate_full_blocks=False)
    lists = block_mask.kv_num_blocks[0, 0].long(), block_mask.kv_indices[0, 0].long()
    plain = BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=32, mask_mod=causal, seq_lengths=(100, 100))
    assert_same_bits(*(tilewise.flex_attention(*qkv, block_mask=x) for x in (plain, block_mask)))


def test_gradcheck():
    inputs = [*TORCH.qkv(5, 6, dim=2, dtype=torch.float64), *relative_bias_tensors(2, "cpu")]
    block_mask = _causal_mask(TORCH, 5, 6, BLOCK_SIZE=2)

    def call(q, k, v, *learned):
        return tilewise.flex_attention(q, k, v, bound(relative_bias, learned), block_mask, return_lse=True)

    assert torch.autograd.gradcheck(call, [x.double().requires_grad_() for x in inputs], fast_mode=True)


@pytest.mark.parametrize("name", ["dq", "dk", "dv", "d0", "d1"])
def test_the_comparison_notices_a_wrong_gradient(name):
    qkv, learned, d_out = TORCH.qkv(40), relative_bias_tensors(2, "cpu"), TORCH.normal(1, 2, 40, 64)
    inputs = [x.clone().requires_grad_() for x in (*qkv, *learned)]
    gradients = torch.autograd.grad(
        tilewise.flex_attention(*inputs[:3], bound(relative_bias, inputs[3:])), inputs, d_out
    )
    wrong = dict(zip(["dq", "dk", "dv", "d0", "d1"], gradients, strict=True))[name] * 1.2
    with pytest.raises(AssertionError, match=name):
        compare_flex({name: wrong}, *qkv, d_out, None, relative_bias, learned, None)


class _Step:
    """A training step on packed documents with a learned bias."""

    def __init__(self, backend, length=130):
        self.backend, self.documents = backend, torch.arange(length, device=backend.device)[None] // 50
        self.inputs = [x.requires_grad_() for x in (*backend.qkv(length), *relative_bias_tensors(2, backend.device))]

    def forward(self, q, k, v, *learned):
        mask_mod = torch_flex.and_masks(causal, lambda b, h, q, k: self.documents[b][q] == self.documents[b, k])
        block_mask = tilewise.create_block_mask(mask_mod, 1, None, q.shape[2], k.shape[2], q.device)
        return tilewise.flex_attention(q, k, v, bound(relative_bias, learned), block_mask, backend=self.backend.name)

    def results(self, forward):
        out = forward(*self.inputs)
        return out.detach(), *torch.autograd.grad(out, self.inputs, out.detach())


def _assert_same_step(found, wanted):
    """The order of a GPU's atomic additions varies."""
    torch.testing.assert_close(found, wanted, rtol=2e-2, atol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    step = _Step(AUTOMATIC)
    out = checkpoint(step.forward, *step.inputs, use_reentrant=reentrant)
    out.backward(out.detach())
    _assert_same_step((out, *(x.grad for x in step.inputs)), step.results(step.forward))


def test_deterministic_gradients(backend):
    step = _Step(backend, backend.size(130, 1500))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        first, second = (dict(enumerate(step.results(step.forward))) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert_same_bits(first, second)


def test_a_whole_graph_compiles_with_a_checkpoint_inside():
    torch.compiler.reset()
    step, graphs = _Step(AUTOMATIC), []

    def recording(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return torch._dynamo.lookup_backend("inductor" if AUTOMATIC.device.type == "cuda" else "aot_eager")(
            graph, inputs
        )

    def checkpointed(*inputs):
        return checkpoint(step.forward, *inputs, use_reentrant=False)

    compiled = torch.compile(checkpointed, fullgraph=True, backend=recording)
    for _ in range(2):
        _assert_same_step(step.results(compiled), step.results(step.forward))
        step.documents = step.documents // 2
    (code,) = graphs
    assert "torch.ops.tilewise.flex_attention" in code
    assert "higher_order.flex_attention" not in code


def test_a_compiled_call_follows_a_number_that_changes():
    torch.compiler.reset()

    def call(q, k, v, cap):
        return tilewise.flex_attention(q, k, v, lambda score, b, h, q, k: cap * torch.tanh(score / cap))

    compiled = torch.compile(call, fullgraph=True, backend="eager")
    for length, cap in ((9, 1.0), (12, 2.0), (15, 3.0)):
        qkv = TORCH.qkv(length)
        assert_same_bits(compiled(*qkv, cap), call(*qkv, cap))


def test_a_second_derivative_is_refused():
    step = _Step(TORCH, 9)
    (dq,) = torch.autograd.grad(step.forward(*step.inputs).sum(), step.inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        dq.sum().backward()


@pytest.mark.gpu
def test_a_cuda_graph_reads_new_values(backend):
    step, block_mask = _Step(backend), _causal_mask(backend, 130, 130)

    def forward(q, k, v, *learned):
        return tilewise.flex_attention(q, k, v, bound(relative_bias, learned), block_mask, backend=backend.name)

    graph, results = captured(lambda: step.results(forward))
    with torch.no_grad():
        for x in step.inputs:
            x.mul_(0.5)
    graph.replay()
    _assert_same_step(results, step.results(forward))


@pytest.mark.gpu
def test_a_scalar_on_the_cpu():
    _, table = relative_bias_tensors(2, AUTOMATIC.device)
    found = check_flex(AUTOMATIC, *AUTOMATIC.qkv(130), relative_bias, [torch.tensor(0.7), table])
    assert found["d0"].device.type == "cpu"


def _mask_for(batch, heads):
    return tilewise.create_block_mask(causal, batch, heads, 9, 9, "cpu")


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        (lambda: {"enable_gqa": False}, ValueError, "enable_gqa=True"),
        (lambda: {"score_mod": 1.0}, TypeError, "score_mod is a float"),
        (lambda: {"block_mask": torch.ones(9, 9)}, TypeError, "block_mask is a Tensor"),
        (lambda: {"block_mask": _mask_for(3, 1)}, ValueError, "batch of 3"),
        (lambda: {"block_mask": _mask_for(1, 2)}, ValueError, "with 2 heads"),
        (lambda: {"block_mask": _mask_for(1, 1).to("meta")}, RuntimeError, "block_mask is on meta"),
        (lambda: {"score_mod": lambda s, b, h, q, k: s + torch.ones(4, device="meta")[h]}, ValueError, "on meta"),
        (lambda: {"kernel_options": {"BACKEND": "FLASH"}}, ValueError, "BACKEND='FLASH'"),
        (lambda: {"return_lse": True, "return_aux": AuxRequest()}, ValueError, "return_lse and return_aux"),
        (lambda: {"return_aux": True}, TypeError, "return_aux is a bool"),
        (lambda: {"backend": "flash"}, ValueError, "backend is 'flash'"),
    ],
)
def test_bad_arguments_are_named(changes, error, named):
    with pytest.raises(error, match=named):
        tilewise.flex_attention(*TORCH.qkv(9, batch=2, heads=4, kv_heads=2), **{"enable_gqa": True} | changes())
