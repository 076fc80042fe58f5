"""Pretrained models give what they give with `sdpa`."""

import pytest
import torch

from tests.compat.transformers_models import transformers

pytestmark = pytest.mark.pretrained

PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a village at the edge of a great forest, there lived",
    "def fibonacci(n):",
]


def with_both(model_class, name, compute):
    model = model_class.from_pretrained(name, attn_implementation="tilewise", dtype=torch.float32)
    assert model.config._attn_implementation == "tilewise"
    with torch.no_grad():
        found = compute(model)
        model.set_attn_implementation("sdpa")
        return found, compute(model)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_same_greedy_text_from_left_padded_prompts(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    assert not inputs.attention_mask.all()

    def text(model):
        return tokenizer.batch_decode(model.generate(**inputs, min_new_tokens=16, max_new_tokens=16, do_sample=False))

    found, wanted = with_both(transformers.AutoModelForCausalLM, name, text)
    assert found == wanted


def test_bert():
    name = "google-bert/bert-base-uncased"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(PROMPTS, padding=True, return_tensors="pt")
    found, wanted = with_both(transformers.AutoModel, name, lambda model: model(**inputs).last_hidden_state)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_vit():
    image = torch.nn.functional.interpolate(torch.rand(1, 3, 8, 8) * 2 - 1, size=224, mode="bilinear")
    found, wanted = with_both(
        transformers.AutoModelForImageClassification, "google/vit-base-patch16-224", lambda model: model(image).logits
    )
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)
