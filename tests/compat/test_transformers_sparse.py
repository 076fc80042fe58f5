"""Models whose indexer chooses the keys of each query give what they give with `eager`.

They run in float32 on a GPU too, since a coarser rounding would change which keys are chosen.
"""

import pytest
import torch

from tests.compat.transformers_models import (
    WINDOW,
    assert_matches,
    generation_logits,
    logits_and_gradients,
    padded_batch,
    positions_of,
    tiny_model,
)
from tilewise.compat._transformers import chosen_keys

FAMILIES = ["deepseek_v32", "glm_moe_dsa"]


@pytest.mark.parametrize("padding", ["none", "both", "gaps"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, padding, device):
    inputs = padded_batch(padding, device)
    real = inputs["attention_mask"].bool()
    assert_matches(family, lambda model: logits_and_gradients(model, inputs, real), device, dtype=torch.float32)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family, cache, device):
    inputs = padded_batch("left", device)
    assert_matches(
        family, lambda model: generation_logits(model, inputs, cache_implementation=cache), device, dtype=torch.float32
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_layers_pass_indices_and_no_mask(family, monkeypatch):
    calls, attention = [], chosen_keys.attention
    monkeypatch.setattr(chosen_keys, "attention", lambda *qkv, **named: calls.append(named) or attention(*qkv, **named))
    model = tiny_model(family, "eager")
    model.set_attn_implementation("tilewise")
    model(**padded_batch("left"))
    assert [(call["indices"].shape[3], call.get("mask"), call.get("bias")) for call in calls] == [
        (WINDOW, None, None)
    ] * 2


def test_packed_samples_give_what_they_give_alone():
    model, tokens = tiny_model("deepseek_v32"), padded_batch("none")["input_ids"][:1]
    offsets = torch.tensor([0, 9, 20], dtype=torch.int32)
    marks = {"position_ids": positions_of(9, 11), "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    found = model(tokens, use_cache=False, **marks).logits
    model.set_attn_implementation("eager")
    wanted = torch.cat([model(sample).logits for sample in tokens.split([9, 11], 1)], 1)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_with_dropout_the_same_keys_are_seen():
    inputs = padded_batch("left")
    real = inputs["attention_mask"].bool()
    assert_matches("deepseek_v32", lambda model: logits_and_gradients(model, inputs, real), attention_dropout=1e-12)
