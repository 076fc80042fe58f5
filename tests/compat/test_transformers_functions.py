"""Mask functions run as one BlockMask each, and as the full mask only where nothing else is exact."""

from inspect import signature

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.compat.transformers_models import (
    LENGTH,
    assert_matches,
    compiled,
    generation_logits,
    logits_and_gradients,
    padded_batch,
    positions_of,
    tiny_model,
    transformers,
)
from tilewise._mods.trace import trace_mask
from tilewise.compat._transformers import function_mask, layer, masks

masking_utils = transformers.masking_utils

# Two images in each row, one of them longer than the window.
IMAGES = torch.tensor([[0, 1, 1, 1, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1, 0, 0, 0, 1, 1, 0]]).expand(3, -1)


@pytest.fixture
def made(monkeypatch):
    """In order, the program of each BlockMask that the adapter makes, and the number of rows of each full mask."""
    made, create, fill = [], function_mask.create_block_mask, masking_utils.sdpa_mask

    def create_block_mask(function, *sizes):
        made.append(trace_mask(function)[0])
        return create(function, *sizes)

    def sdpa_mask(*arguments, **options):
        full = fill(*arguments, **options)
        if getattr(options.get("config"), "_attn_implementation", "tilewise") == "tilewise":
            made.append(full.shape[2])
        return full

    monkeypatch.setattr(function_mask, "create_block_mask", create_block_mask)
    monkeypatch.setattr(masking_utils, "sdpa_mask", sdpa_mask)
    return made


def kinds(made):
    return ["blocks" if isinstance(x, str) else x for x in made]


def first_five_keys(row, head, query, key):
    return key < 5


def even_keys_of_head_0(row, head, query, key):
    return ((key + head) % 2 == 0) | (key == query)


def needs_real_tensors(row, head, query, key):
    return torch.stack([key < 5, key == 9]).any(0)


def causal_mask(config, padding="gaps", device="cpu", dtype=torch.float32, **extra):
    embeddings = torch.empty(3, LENGTH, 0, device=device, dtype=dtype)
    mask = None if padding == "none" else padded_batch(padding, device)["attention_mask"]
    return masking_utils.create_causal_mask(config, embeddings, mask, None, **extra)


def training_under(**extra):
    def compute(model):
        inputs = padded_batch("gaps", model.device)
        real = inputs["attention_mask"].bool()
        mask = causal_mask(model.config, "gaps", model.device, model.dtype, **extra)
        if hasattr(model.config, "layer_types"):
            mask = dict.fromkeys(model.config.layer_types, mask)
        return logits_and_gradients(model, inputs | {"attention_mask": mask}, real)

    return compute


def test_a_prefix_in_bfloat16(made, device):
    assert_matches("llama", training_under(or_mask_function=first_five_keys), device, dtype=torch.bfloat16)
    assert kinds(made) == ["blocks"]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"], ids=["plain", "softcap", "sinks"])
def test_the_layers_share_one_block_mask(made, family):
    assert_matches(family, training_under(or_mask_function=first_five_keys, and_mask_function=even_keys_of_head_0))
    assert kinds(made) == ["blocks"]


@pytest.mark.parametrize(("padding", "checkpointing"), [("none", False), ("left", True)])
def test_image_blocks(made, padding, checkpointing):
    inputs = padded_batch(padding) | {"token_type_ids": IMAGES}

    def compute(model):
        if checkpointing:
            model.gradient_checkpointing_enable()
        return logits_and_gradients(model, inputs, inputs["attention_mask"].bool())

    assert_matches("gemma3", compute)
    assert kinds(made) == ["blocks"] * 2


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens"])
def test_packed_samples_with_images_share_their_block_masks(made, marks):
    tokens, images, offsets = padded_batch("none")["input_ids"][:1], IMAGES[:1], torch.tensor([0, 5, LENGTH])
    inputs = {"token_type_ids": images, "position_ids": positions_of(5, 15), "attention_mask": torch.ones_like(tokens)}
    if marks == "cu_seq_lens":
        inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}

    @torch.no_grad()
    def compute(model):
        if model.config._attn_implementation == "tilewise":
            return [model(tokens, **inputs).logits]
        samples = zip(tokens.split([5, 15], 1), images.split([5, 15], 1), strict=True)
        return [torch.cat([model(sample, token_type_ids=kind).logits for sample, kind in samples], 1)]

    text = tiny_model("gemma3").config.text_config.to_dict()
    assert_matches(
        "gemma3", compute, text_config=text | {"num_hidden_layers": 4, "layer_types": text["layer_types"] * 2}
    )
    assert kinds(made) == ["blocks"] * 4


@pytest.mark.parametrize(("kept", "padding"), [(3, "gaps"), (18, "none")])
@torch.no_grad()
def test_the_last_queries_of_a_function(made, kept, padding):
    q, k = torch.randn(3, 2, kept, 8), torch.randn(3, 2, LENGTH, 8)
    ours, full = (
        causal_mask(tiny_model("llama", name).config, padding, or_mask_function=first_five_keys)[:, :, -kept:, :]
        for name in ("tilewise", "sdpa")
    )
    found, _ = layer.attend(torch.nn.Module(), q, k, k, ours)
    torch.testing.assert_close(found.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(q, k, k, full))
    assert set(kinds(made)) == {"blocks"}


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_later_pieces_of_a_prompt_compile_nothing(made, cache):
    tokens = padded_batch("none")["input_ids"][:1].repeat(1, 4)

    def compute(model):
        past = transformers.DynamicCache() if cache == "dynamic" else transformers.StaticCache(model.config, 96)
        logits = []
        for piece in tokens.split([20, 18, 22, 19, 1], 1):
            embeddings = torch.empty(*piece.shape, 0)
            mask = masking_utils.create_causal_mask(
                model.config, embeddings, None, past, None, None, even_keys_of_head_0
            )
            logits.append(model(piece, mask, past_key_values=past).logits)
        return logits

    assert_matches("llama", compute)
    assert kinds(made) == ["blocks"] * 4 + [1]
    assert made[1] == made[2] == made[3]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["left", "gaps"])
def test_generate_with_chunks(made, padding, cache):
    if cache == "static" and "block_sequence_ids" not in signature(masking_utils.create_chunked_causal_mask).parameters:
        pytest.skip("this release cannot generate with chunks and a static cache")
    inputs = padded_batch(padding)
    assert_matches("llama4_text", lambda model: generation_logits(model, inputs, cache_implementation=cache))
    assert set(kinds(made)) == ({1} if padding == "left" else {"blocks", 1})


def test_a_function_that_the_tracer_refuses_gets_the_full_mask(made):
    assert_matches("llama", training_under(or_mask_function=needs_real_tensors))
    assert made == [LENGTH]


def test_dropout_gets_one_full_mask(made):
    def compute(as_tensor):
        model, inputs = tiny_model("llama", attention_dropout=0.3), padded_batch("gaps")
        config = tiny_model("llama", "sdpa").config if as_tensor else model.config
        mask = causal_mask(config, or_mask_function=first_five_keys)
        torch.manual_seed(0)
        return logits_and_gradients(model, inputs | {"attention_mask": mask}, ...)

    torch.testing.assert_close(compute(as_tensor=False), compute(as_tensor=True))
    assert kinds(made) == ["blocks", LENGTH]


READINGS = [
    lambda mask: ~mask,
    lambda mask: mask[:, 0],
    lambda mask: mask.logical_not(),
    lambda mask: mask.to(torch.float32),
    lambda mask: mask != 0,
    lambda mask: torch.ones(LENGTH) * mask,
    lambda mask: torch.cat([mask, mask], dim=-1),
]


@pytest.mark.parametrize("compiles", [False, True])
def test_a_model_that_reads_its_mask_gets_a_tensor(compiles):
    def read(config):
        mask = causal_mask(config, "none", block_sequence_ids=IMAGES - 1)
        return [reading(mask) for reading in READINGS]

    ours, theirs = (tiny_model("llama", name).config for name in ("tilewise", "sdpa"))
    torch.compiler.reset()
    # An older Dynamo ends its graph at an operator on anything but a tensor.
    found = torch.compile(read, fullgraph=torch.__version__ >= "2.16", backend="eager", disable=not compiles)(ours)
    torch.testing.assert_close(found, read(theirs))


def test_an_edit_in_place_reaches_the_layers(made):
    mask = masks.build_mask(1, LENGTH, LENGTH, mask_function=first_five_keys)
    assert mask.to("cpu", non_blocking=True).contiguous() is mask
    assert kinds(made) == ["blocks"]
    mask[..., 1:] = False
    q = torch.randn(1, 2, LENGTH, 8)
    found, _ = layer.attend(torch.nn.Module(), q, q, q, mask)
    torch.testing.assert_close(found.transpose(1, 2), q[:, :, :1].expand_as(q))


def test_packed_image_blocks_in_a_compiled_checkpoint():
    ours, theirs = (tiny_model("llama", name).config for name in ("tilewise", "sdpa"))
    q, marks = torch.randn(3, 2, LENGTH, 8, requires_grad=True), {"position_ids": positions_of(5, 15)}

    def attend(q, config):
        mask = causal_mask(config, "none", block_sequence_ids=IMAGES - 1, **marks)
        if config is theirs:
            # In transformers 5.17, an image sees those of other samples.
            mask = mask & torch.block_diag(torch.ones(5, 5), torch.ones(15, 15)).bool()
        return checkpoint(layer.attend, None, q, q, q, mask, softcap=2.0, use_reentrant=False, **marks)[0]

    found, wanted = compiled(attend)(q, ours), attend(q, theirs)
    torch.testing.assert_close(*([out, *torch.autograd.grad(out.square().sum(), q)] for out in (found, wanted)))


@torch.no_grad()
def test_several_tokens_into_a_used_static_cache_when_compiled():
    tokens = padded_batch("none")["input_ids"]

    def compute(model):
        past = transformers.StaticCache(model.config, 64)
        model(tokens[:, :3], past_key_values=past)
        step = compiled(model) if model.config._attn_implementation == "tilewise" else model
        with torch._dynamo.config.patch(error_on_recompile=True):
            return [step(tokens, past_key_values=past).logits for _ in range(2)]

    assert_matches("llama", compute, num_hidden_layers=1)


def test_a_compiled_function_that_the_tracer_refuses_gets_the_full_mask():
    ours, theirs = (tiny_model("llama", name).config for name in ("tilewise", "sdpa"))
    torch.compiler.reset()
    found = torch.compile(causal_mask, fullgraph=True, backend="eager")(
        ours, "none", or_mask_function=needs_real_tensors
    )
    assert torch.equal(found, causal_mask(theirs, "none", or_mask_function=needs_real_tensors))
