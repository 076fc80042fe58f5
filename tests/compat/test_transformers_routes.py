"""Which call each kind of batch reaches, and what the adapter refuses."""

import pytest
import torch

from tests.compat.transformers_models import LENGTH, generation_logits, padded_batch, tiny_model, transformers
from tilewise.compat._transformers import layer, masks

masking_utils = transformers.masking_utils


@pytest.fixture
def routes(monkeypatch):
    """The calls made, each with the number of query rows in its mask if it has one."""
    taken = set()

    def spy(name, call):
        def recorded(*tensors, **options):
            taken.add(name if options.get("mask") is None else f"{name}, mask of {options['mask'].shape[2]}")
            return call(*tensors, **options)

        return recorded

    for name in ("attention", "varlen_attention", "cached_attention", "flex_attention"):
        monkeypatch.setattr(layer, name, spy(name, getattr(layer, name)))
    return taken


@pytest.mark.parametrize(
    ("family", "padding", "in_training", "in_inference"),
    [
        ("gemma2", "none", "attention", "attention"),
        ("gemma2", "left", "varlen_attention", "cached_attention"),
        ("gemma2", "right", "attention", "attention, mask of 1"),
        ("gemma2", "both", "varlen_attention", "attention, mask of 1"),
        ("gemma2", "gaps", "attention, mask of 1", "attention, mask of 1"),
        ("llama4_text", "none", "attention", "attention"),
        ("llama4_text", "left", "varlen_attention", "cached_attention"),
        ("llama4_text", "right", "attention", "attention, mask of 1"),
        ("llama4_text", "gaps", "flex_attention", "flex_attention"),
        ("bert", "none", "attention", "attention"),
        ("bert", "right", "varlen_attention", "cached_attention"),
        ("modernbert", "none", "attention", "attention"),
    ],
)
def test_padding_costs_no_quadratic_mask(routes, family, padding, in_training, in_inference):
    model = tiny_model(family)
    model.train()(**padded_batch(padding))
    assert routes == {in_training}
    routes.clear()
    with torch.no_grad():
        model.eval()(**padded_batch(padding))
    assert routes == {in_inference}


@pytest.mark.parametrize(
    ("padding", "cache", "wanted"),
    [
        ("none", "dynamic", {"attention"}),
        ("left", "dynamic", {"cached_attention"}),
        ("none", "static", {"attention", "cached_attention"}),
        ("left", "static", {"cached_attention"}),
    ],
)
def test_generate_needs_no_mask(routes, padding, cache, wanted):
    generation_logits(tiny_model("llama"), padded_batch(padding), cache_implementation=cache)
    assert routes == wanted


@pytest.mark.parametrize("use_cache", [False, True])
def test_restarting_positions_need_no_mask(routes, use_cache):
    tokens = padded_batch("none")["input_ids"]
    tiny_model("gemma2")(tokens, position_ids=torch.arange(LENGTH)[None] % 7, use_cache=use_cache)
    assert routes == {"varlen_attention"}


def every_other_key(batch, head, query, key):
    return key % 2 == 0


@pytest.mark.parametrize(
    "extra",
    [
        {"and_mask_function": every_other_key},
        {"or_mask_function": every_other_key},
        {"block_sequence_ids": torch.arange(LENGTH).expand(3, -1) // 4},
        {"allow_is_causal_skip": False},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_other_patterns_read_as_the_full_mask(extra):
    found, wanted = (
        masking_utils.create_causal_mask(
            tiny_model("llama", name).config,
            torch.empty(3, LENGTH, 0),
            padded_batch("left")["attention_mask"],
            None,
            **extra,
        )
        for name in ("tilewise", "sdpa")
    )
    assert torch.equal(found, wanted)


def test_an_unknown_term_is_kept_without_any_hint():
    function = masking_utils.and_masks(masking_utils.causal_mask_function, every_other_key)
    found = masks.build_mask(1, 4, 4, mask_function=function)
    assert torch.equal(found[0, 0], torch.ones(4, 4).tril().bool() & torch.tensor([True, False, True, False]))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"head_mask": torch.ones(4)}, "head_mask"),
        ({"sinks": torch.zeros(3, 4, LENGTH, 1)}, "sinks"),
        ({"indices": torch.zeros(1)}, "indices"),
        ({"cu_seq_lens_q": torch.tensor([0, 60])}, "cu_seq_lens_k"),
        ({"cu_seq_lens_q": torch.tensor([0, 60]), "cu_seq_lens_k": torch.tensor([0, 60])}, "attention_mask"),
    ],
)
def test_what_cannot_be_honoured_is_named(options, named):
    with pytest.raises(ValueError, match=named):
        tiny_model("llama")(**padded_batch("left"), **options)


def test_a_mask_for_other_keys_is_refused():
    q = torch.randn(1, 2, 4, 8)
    with pytest.raises(ValueError, match="1 rows of 3 keys"):
        layer.attend(torch.nn.Module(), q, q, q, masks.build_mask(1, 3, 3))


def test_one_row_of_queries_serves_a_batch_of_keys():
    q, k = torch.randn(1, 2, 3, 8), torch.randn(4, 2, 5, 8)
    found, _ = layer.attend(torch.nn.Module(), q, k, k)
    torch.testing.assert_close(found.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, k))


@pytest.mark.parametrize("family", ["bloom", "falcon", "gptj", "gpt_neo", "git"])
@torch.no_grad()
def test_a_model_with_attention_of_its_own_is_refused(family):
    inputs = padded_batch("right")
    reference = tiny_model(family, "eager")
    wanted = reference(**inputs).logits
    # Newer releases have moved these two to the shared interface.
    if family in ("falcon", "gptj") and reference._can_set_attn_implementation():
        torch.testing.assert_close(tiny_model(family)(**inputs).logits, wanted, atol=1e-4, rtol=1e-4)
    else:
        with pytest.raises(ValueError, match=r"computes attention itself.*'eager'"):
            tiny_model(family)(**inputs)


@pytest.mark.parametrize("index", [0, (slice(None), 0), (slice(None),) * 2 + (slice(1, None), slice(None))])
def test_a_model_that_edits_its_mask_is_told_what_to_do(index):
    mask = masks.build_mask(1, 3, 3)
    with pytest.raises(TypeError, match="attn_implementation='eager'"):
        mask[index]
    with pytest.raises(AttributeError, match="attn_implementation='eager'"):
        mask.to(torch.float32)
