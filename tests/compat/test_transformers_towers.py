"""A tower whose images are packed makes one call in each layer."""

import importlib
import inspect

import pytest
import torch

from tests.compat.transformers_models import assert_matches, compiled, tiny_model, transformers
from tilewise.compat._transformers import layer, towers

GRIDS = torch.tensor([[1, 8, 8], [2, 4, 6]])


def tower_of(model):
    return model.model.visual


def pixels_for(tower):
    return torch.randn(112, 12, generator=torch.Generator().manual_seed(1)).to(tower.device, tower.dtype)


@pytest.fixture
def calls(monkeypatch):
    made = []
    for name in ("attention", "varlen_attention"):
        call = getattr(layer, name)
        monkeypatch.setattr(layer, name, lambda *x, name=name, call=call, **y: made.append(name) or call(*x, **y))
    return made


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_one_call_in_each_layer(calls, device, family):
    def compute(model):
        tower = tower_of(model).train()
        out = tower(pixels_for(tower), grid_thw=GRIDS.to(device)).pooler_output
        out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(2)).to(out))
        return [out.detach(), *(x.grad for x in tower.parameters() if x.grad is not None)]

    assert_matches(family, compute, device)
    assert calls == ["varlen_attention"] * 2


@torch.no_grad()
def test_a_loaded_model_switches_both_ways(calls):
    model = tiny_model("qwen2_5_vl", "sdpa")
    tower, outs = tower_of(model), []
    for implementation in ("sdpa", "tilewise", "sdpa"):
        model.set_attn_implementation(implementation)
        outs.append(tower(pixels_for(tower), grid_thw=GRIDS).pooler_output)
    assert calls == ["varlen_attention"] * 2
    assert torch.equal(outs[0], outs[2])
    torch.testing.assert_close(outs[1], outs[0], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_layer_compiles_to_one_graph():
    block = tower_of(tiny_model("qwen2_5_vl")).blocks[0]
    inputs = {"cu_seqlens": torch.tensor([0, 5, 12]).int(), "position_embeddings": torch.randn(2, 12, 16).unbind()}
    states = torch.randn(12, 32)
    torch.testing.assert_close(compiled(block, "eager")(states, **inputs), block(states, **inputs))


@pytest.mark.parametrize(("family", "count"), [("glm4v", 1), ("qwen2_5_omni", 2), ("sam2", 0)])
def test_only_towers_take_tilewise_for_flash_attn(family, count):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    towers.pack_towers(vars(module), "tilewise")
    assert sum(hasattr(x, towers.OWN_OFFSETS) for _, x in inspect.getmembers(module, inspect.isclass)) == count
    assert module.is_flash_attention_requested is transformers.utils.generic.is_flash_attention_requested
