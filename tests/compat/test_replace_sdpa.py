"""`replace_sdpa` on models that know nothing of it."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as imported_early
from torch.utils.checkpoint import checkpoint

import tilewise
from tests.support.oracle import compare, results_of
from tilewise import _dispatch
from tilewise._api import repeats


@pytest.fixture
def runs(monkeypatch):
    """One entry for each forward pass that tilewise runs."""
    seen, forward = [], _dispatch.forward
    monkeypatch.setattr(repeats, "attend", lambda settings, given: (None, None))
    monkeypatch.setattr(
        _dispatch, "forward", lambda tensors, options: seen.append(options) or forward(tensors, options)
    )
    return seen


def test_forward_and_backward_run_on_tilewise(device, runs):
    q, k, v, d_out = torch.randn(4, 2, 2, 150, 64, device=device).bfloat16()
    with tilewise.replace_sdpa():
        found = results_of(imported_early, q, k, v, d_out, is_causal=True, scale=0.2)
        with torch.inference_mode():
            inferred = imported_early(q.clone(), k.clone(), v.clone(), is_causal=True, scale=0.2)
    assert len(runs) == 2
    compare(found, q, k, v, d_out, causal=True, scale=0.2)
    compare({"out": inferred}, q, k, v, causal=True, scale=0.2)


def test_every_route_to_the_operator_is_caught(runs):
    q, k = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 7, 8)
    routes = [imported_early, torch._C._nn.scaled_dot_product_attention, torch.ops.aten.scaled_dot_product_attention]
    wanted = imported_early(q, k, k, enable_gqa=True)
    with tilewise.replace_sdpa(), ThreadPoolExecutor(1) as pool:
        found = [route(query=q, key=k, value=k, enable_gqa=True) for route in routes]
        found.append(pool.submit(imported_early, q, k, k, enable_gqa=True).result())
    assert len(runs) == 4
    torch.testing.assert_close(found, [wanted] * 4)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_torch_transformer_layers(runs, mode):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 6, 16)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])

    def outputs():
        attended, _ = layer.self_attn(x, x, x, key_padding_mask=padding, need_weights=False)
        return [y[~padding] for y in (attended, layer(x), encoder(x, src_key_padding_mask=padding))]

    wanted = outputs()
    with mode(), tilewise.replace_sdpa():
        found = outputs()
    assert len(runs) == 4
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("backward_inside", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_recomputes_on_tilewise(runs, reentrant, backward_inside):
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.3, batch_first=True), torch.randn(2, 6, 16)

    def gradient(run):
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        with contextlib.ExitStack() as block:
            block.enter_context(tilewise.replace_sdpa())
            loss = (run(leaf) * x).sum()
            if not backward_inside:
                block.close()
            loss.backward()
        return leaf.grad

    torch.testing.assert_close(gradient(lambda y: checkpoint(layer, y, use_reentrant=reentrant)), gradient(layer))
    assert len(runs) == 3


def test_checkpointing_with_backward_on_the_device_thread(device, runs):
    q, k, v, d_out = torch.randn(4, 2, 2, 150, 64, device=device).bfloat16()
    call = tilewise.replace_sdpa()(lambda *qkv: checkpoint(imported_early, *qkv, use_reentrant=False))
    compare(results_of(call, q, k, v, d_out), q, k, v, d_out)
    assert len(runs) == 2


def test_blocks_nest_and_an_error_restores_torch(runs):
    x = torch.randn(1, 2, 5, 8, requires_grad=True)
    with pytest.raises(KeyError), tilewise.replace_sdpa():
        with tilewise.replace_sdpa():
            imported_early(x, x, x)
        imported_early(x, x, x)
        raise KeyError
    for reentrant in (True, False):
        checkpoint(imported_early, x, x, x, use_reentrant=reentrant).sum().backward()
    assert len(runs) == 2
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_only_a_function_compiled_in_the_block_runs_on_tilewise(runs, mode):
    x = torch.randn(1, 2, 5, 8, requires_grad=True)
    for block, count in ((contextlib.nullcontext, 0), (tilewise.replace_sdpa, 1), (contextlib.nullcontext, 0)):
        torch.compiler.reset()
        runs.clear()
        compiled = torch.compile(lambda x: imported_early(x, x, x, is_causal=True), fullgraph=True, backend="aot_eager")
        with mode(), block():
            found = compiled(x.clone())
        assert len(runs) == count
        torch.testing.assert_close(found, imported_early(x, x, x, is_causal=True))
