"""The samples of a packed batch stay apart, and their bounds cut nothing else."""

import pytest
import torch

from tests.compat.transformers_models import (
    IMAGE_TOKEN,
    LENGTH,
    assert_matches,
    compiled,
    padded_batch,
    positions_of,
    tiny_model,
    transformers,
)
from tilewise.compat._transformers import layer, masks

PACKED_LENGTHS = [9, 1, 10, 20]


def is_ours(model):
    return model.config._attn_implementation == "tilewise"


def offsets_of(*lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0)
    return {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}


def flattened(device="cpu", **options):
    samples = padded_batch("none")["input_ids"][0].split(PACKED_LENGTHS[:3])
    batch = transformers.DataCollatorWithFlattening(**options)([{"input_ids": sample} for sample in samples])
    return [sample[None].to(device) for sample in samples], {name: x.to(device) for name, x in batch.items()}


def check_flattened(family, device="cpu", extra=lambda tokens: {}, **options):
    samples, batch = flattened(device, **options)

    def compute(model):
        model.train()
        if is_ours(model):
            logits = model(**batch, **extra(batch["input_ids"])).logits
        else:
            logits = torch.cat([model(sample, **extra(sample)).logits for sample in samples], 1)
        return [logits, *torch.autograd.grad(logits.square().sum(), model.get_input_embeddings().weight)]

    assert_matches(family, compute, device)


@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "llama4_text"])
def test_packed_sequences_match_separate_ones(family, marked_by):
    tokens = padded_batch("none")["input_ids"][:2]
    positions = positions_of(*PACKED_LENGTHS)
    marks = {"use_cache": False} if marked_by == "position_ids" else offsets_of(*PACKED_LENGTHS)

    if family == "llama4_text":
        marks["use_cache"] = False

    def compute(model):
        # Where chunks start in a packed row depends on the release, so the reference is the packed row too.
        if family == "llama4_text" and model.config._attn_implementation == "eager":
            logits = model(tokens, position_ids=positions, use_cache=False).logits.flatten(0, 1)
        elif model.config._attn_implementation == "eager":
            logits = torch.cat([model(piece[None]).logits[0] for piece in tokens.flatten().split(PACKED_LENGTHS)])
        else:
            logits = model(tokens, position_ids=positions, **marks).logits.flatten(0, 1)
        return [logits, *torch.autograd.grad(logits.square().sum(), list(model.parameters()))]

    assert_matches(family, compute)


def test_flattened_samples_stay_apart_with_the_default_cache(device):
    check_flattened("mistral", device)


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "opt", "gemma4_text"])
def test_flattened_samples_stay_apart_in_other_models(family):
    check_flattened(family)


def test_flattened_samples_stay_apart_from_another_first_position():
    check_flattened("llama", position_ids_start=2)


def test_flattened_samples_stay_apart_under_a_mask_of_ones():
    check_flattened("llama", extra=lambda tokens: {"attention_mask": torch.ones_like(tokens)})


def test_flattened_samples_stay_apart_under_a_mask_for_image_blocks():
    check_flattened("gemma3", extra=lambda x: {"token_type_ids": x % 2, "attention_mask": torch.ones_like(x)})


@pytest.mark.parametrize(
    "inputs",
    [
        {"position_ids": torch.arange(LENGTH)[None] * 2},
        {"position_ids": positions_of(9, 11), "attention_mask": torch.ones(3, 1, LENGTH, LENGTH).tril().bool()},
        {"position_ids": positions_of(9, 11), "attention_mask": padded_batch("gaps")["attention_mask"]},
    ],
    ids=["jumps", "a mask of rank 4", "padding"],
)
@torch.no_grad()
def test_positions_that_do_not_mark_samples(inputs):
    tokens = padded_batch("none")["input_ids"]
    assert_matches("llama", lambda model: [model(tokens, **inputs).logits], reference="sdpa")


@torch.no_grad()
def test_a_compiled_model_with_a_cache_takes_offsets_and_restarts():
    tokens, restarting = padded_batch("none")["input_ids"], positions_of(9, 11)
    reference, model = (tiny_model("mistral", name, num_hidden_layers=1) for name in ("sdpa", "tilewise"))
    model, gaps = compiled(model, "eager"), padded_batch("gaps")["attention_mask"]
    apart = reference(tokens, position_ids=restarting, use_cache=False).logits
    for positions, others, wanted in [
        (positions_of(LENGTH), {"attention_mask": torch.ones_like(tokens)}, reference(tokens).logits),
        (restarting, {"attention_mask": torch.ones_like(tokens)}, apart),
        (restarting, {"attention_mask": gaps}, reference(tokens, gaps, restarting).logits),
        (restarting, offsets_of(*[9, 11] * 3), apart),
    ]:
        torch.testing.assert_close(model(tokens, position_ids=positions, **others).logits, wanted, atol=1e-4, rtol=1e-4)


def test_a_compiled_layer_with_dropout_refuses_restarts():
    def attend(q, positions):
        return layer.attend(None, q, q, q, masks.build_mask(1, LENGTH, LENGTH), 0.5, position_ids=positions)

    q, attend = torch.randn(1, 2, LENGTH, 8), compiled(attend)
    attend(q, positions_of(LENGTH))
    with pytest.raises(RuntimeError, match=r"position_ids restart.*use_cache=False"):
        attend(q, positions_of(9, 11))


@torch.no_grad()
def test_chunks_begin_anew_in_each_sample():
    tokens = padded_batch("none")["input_ids"][:1]

    def compute(model):
        if is_ours(model):
            return [model(tokens, position_ids=positions_of(9, 11), **offsets_of(9, 11)).logits]
        return [torch.cat([model(sample).logits for sample in tokens.split([9, 11], 1)], 1)]

    assert_matches("llama4_text", compute)


def test_a_compiled_layer_finds_chunks_in_each_sample():
    config, q = tiny_model("llama4_text").config, torch.randn(1, 2, LENGTH, 8)

    def attend(q, positions):
        mask = transformers.masking_utils.create_chunked_causal_mask(config, q[:, 0], None, None)
        return layer.attend(None, q, q, q, mask, position_ids=positions)[0]

    wanted = torch.cat([attend(sample, None) for sample in q.split([9, 11], 2)], 1)
    torch.testing.assert_close(compiled(attend, "eager")(q, positions_of(9, 11)), wanted)


@pytest.mark.parametrize("marks", [{}, {"use_cache": False}, offsets_of(9, 9, 2, 20)], ids=["cache", "none", "offsets"])
@torch.no_grad()
def test_packed_rows_of_which_layers_keep_the_last_queries(marks):
    inputs = {"input_ids": padded_batch("none")["input_ids"][:2], "position_ids": positions_of(9, 9, 2, 20)}

    def compute(model):
        return [model(**inputs, **(marks if is_ours(model) else {"use_cache": False}), logits_to_keep=5).logits]

    assert_matches("gemma4_text", compute)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
@torch.no_grad()
def test_text_offsets_do_not_cut_an_image(family):
    tokens, positions = padded_batch("none")["input_ids"][:1], positions_of(10, 8, 2)
    tokens[:, 1:17] = IMAGE_TOKEN
    inputs = {"pixel_values": torch.randn(64, 12), "image_grid_thw": torch.tensor([[1, 8, 8]])}
    inputs["position_ids"] = positions.expand(4, 1, -1)

    def compute(model):
        return [model(tokens, **inputs, **(offsets_of(10, 8, 2) if is_ours(model) else {"use_cache": False})).logits]

    assert_matches(family, compute, reference="sdpa")


@pytest.mark.parametrize("source_length", [7, LENGTH])
@torch.no_grad()
def test_text_offsets_do_not_cut_cross_attention(source_length):
    tokens, source = padded_batch("none")["input_ids"][:1], torch.randn(1, source_length, 64)

    def compute(model):
        def run(tokens, **marks):
            return model.base_model(tokens, encoder_hidden_states=source, **marks).last_hidden_state

        if is_ours(model):
            return [run(tokens, position_ids=positions_of(9, 11), **offsets_of(9, 11))]
        return [torch.cat([run(sample) for sample in tokens.split([9, 11], 1)], 1)]

    assert_matches("bert", compute, add_cross_attention=True, is_decoder=True)


@pytest.mark.parametrize("family", ["bert", "modernbert"])
@torch.no_grad()
def test_a_text_encoder_takes_the_offsets(family):
    tokens = padded_batch("none")["input_ids"][:1]

    def compute(model):
        if is_ours(model):
            return [model(tokens, position_ids=positions_of(9, 11), **offsets_of(9, 11)).logits]
        return [torch.cat([model(sample).logits for sample in tokens.split([9, 11], 1)], 1)]

    assert_matches(family, compute)


@pytest.mark.parametrize(("family", "target_length"), [("bart", 7), ("bart", LENGTH), ("t5gemma", 7)])
@torch.no_grad()
def test_an_encoder_decoder_model_warns_of_offsets_and_cuts_nothing(family, target_length):
    tokens = padded_batch("none")["input_ids"]
    inputs = {"input_ids": tokens[:1], "decoder_input_ids": tokens[1:2, :target_length], **offsets_of(18, 2)}
    with pytest.warns(UserWarning, match="cu_seq_lens_q.*pad the batch"):
        assert_matches(family, lambda model: [model(**inputs).logits])


@torch.no_grad()
def test_offsets_that_leave_out_cached_keys_are_refused():
    model, tokens = tiny_model("llama"), padded_batch("none")["input_ids"][:1]
    past = transformers.DynamicCache()
    model(tokens, past_key_values=past)
    with pytest.raises(ValueError, match="cu_seq_lens_k equals cu_seq_lens_q"):
        model(tokens, past_key_values=past, **offsets_of(9, 11))
