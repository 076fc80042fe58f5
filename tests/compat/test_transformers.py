"""Tiny models give what they give with `eager`.

Each combination of options is a kernel to compile, so only the tests with the `device` fixture run on a GPU.
"""

import pytest
import torch

from tests.compat.transformers_models import (
    LENGTH,
    PADDINGS,
    assert_matches,
    compiled,
    generation_logits,
    logits_and_gradients,
    padded_batch,
    tiny_model,
    transformers,
)

DECODERS = ["mistral", "gemma2", "gpt_oss"]


def check_training(family, padding, device="cpu", dtype=None):
    inputs = padded_batch(padding, device)
    real = inputs["attention_mask"].bool()
    assert_matches(family, lambda model: logits_and_gradients(model, inputs, real), device, dtype=dtype)


@pytest.mark.parametrize(
    ("family", "padding"), [*((family, "none") for family in DECODERS), ("mistral", "left"), ("mistral", "right")]
)
def test_training_in_bfloat16(family, padding, device):
    check_training(family, padding, device, torch.bfloat16)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
def test_generate_in_bfloat16(padding, cache, device):
    inputs = padded_batch(padding, device)
    assert_matches(
        "llama",
        lambda model: generation_logits(model, inputs, cache_implementation=cache),
        device,
        dtype=torch.bfloat16,
    )


@pytest.mark.gpu
def test_generate_with_an_offloaded_cache(device, monkeypatch):
    """transformers fetches a layer on a stream that does not wait for it to be offloaded. Two layers are that quick."""
    fetch = transformers.Cache.prefetch
    monkeypatch.setattr(transformers.Cache, "prefetch", lambda *x: (torch.cuda.synchronize(), fetch(*x)))
    inputs = padded_batch("left", device)
    assert_matches("llama", lambda model: generation_logits(model, inputs, cache_implementation="offloaded"), device)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", [*DECODERS, "gpt2", "llama4_text", "bert", "modernbert"])
def test_logits_and_gradients(family, padding):
    check_training(family, padding)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("family", ["llama", "mistral", "bert", "modernbert"])
def test_inference_matches_sdpa_at_padding_positions_too(family, padding):
    with torch.no_grad():
        assert_matches(family, lambda model: [model(**padded_batch(padding)).logits], reference="sdpa")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("family", "padding"),
    [
        *(("llama", padding) for padding in PADDINGS),
        *((family, "left") for family in [*DECODERS, "gpt2"]),
        ("gemma2", "gaps"),
    ],
)
def test_generate(family, padding, cache):
    inputs = padded_batch(padding)
    assert_matches(family, lambda model: generation_logits(model, inputs, cache_implementation=cache))


@pytest.mark.parametrize(
    "options",
    [{"use_cache": False}, {"num_beams": 2}, {"prefill_chunk_size": 7, "cache_implementation": "static"}],
    ids=["no cache", "beams", "chunked prefill"],
)
def test_other_ways_to_generate(options):
    assert_matches("gemma2", lambda model: generation_logits(model, padded_batch("left"), **options))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("cache", ["dynamic", "static", "static without windows"])
def test_cache_by_hand_without_a_mask(family, cache):
    """The unfilled slots of a static cache are hidden though no mask says so."""

    @torch.no_grad()
    def compute(model):
        if cache == "dynamic":
            past = transformers.DynamicCache()
        else:
            config = model.config if cache == "static" else tiny_model("llama").config
            past = transformers.StaticCache(config, max_cache_len=32)
        pieces = padded_batch("none")["input_ids"].split([4, 1, 9, 1, 5], 1)
        return [model(piece, past_key_values=past).logits for piece in pieces]

    assert_matches(family, compute)


@pytest.mark.parametrize("padding", ["none", "left", "right", "gaps"])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_cross_attention_and_position_bias(family, padding):
    inputs = padded_batch(padding) | {"decoder_input_ids": padded_batch("none")["input_ids"][:, :7]}
    assert_matches(family, lambda model: logits_and_gradients(model, inputs, ...))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_generate_with_an_encoder(family, cache):
    assert_matches(family, lambda model: generation_logits(model, padded_batch("right"), cache_implementation=cache))


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_a_mask_of_rank_4_is_used_as_it_is(dtype):
    seen = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    mask = seen if dtype == torch.bool else torch.randn(seen.shape).masked_fill(~seen, -torch.inf)
    inputs = padded_batch("none") | {"attention_mask": mask}
    assert_matches("mistral", lambda model: logits_and_gradients(model, inputs, ...), reference="sdpa")


@pytest.mark.parametrize("padding", ["none", "left"])
@torch.no_grad()
def test_no_window_where_the_model_gives_no_mask(padding):
    """DiffusionGemma's canvas sees all of the cache, though its layers pass sliding_window."""
    inputs = padded_batch(padding)
    inputs["decoder_input_ids"] = inputs["input_ids"][:, :4]
    inputs["decoder_attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 4), value=1)
    assert_matches("diffusion_gemma", lambda model: [model(**inputs).logits], reference="sdpa")


@pytest.mark.parametrize(("padding", "kept"), [("none", 0), ("none", 3), ("left", 3), ("gaps", 1), ("left", 30)])
@torch.no_grad()
def test_layers_that_share_keys_and_keep_the_last_queries(padding, kept):
    inputs = padded_batch(padding)
    real = inputs["attention_mask"][:, -kept:].bool()
    assert_matches("gemma4_text", lambda model: [model(**inputs, logits_to_keep=kept).logits[real]])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_with_layers_that_share_keys(cache):
    inputs = padded_batch("left")
    assert_matches("gemma4_text", lambda model: generation_logits(model, inputs, cache_implementation=cache))


@pytest.mark.parametrize("family", ["bigbird_pegasus", "deepseek_v4"])
def test_models_that_add_to_their_masks(family):
    inputs = padded_batch("left")
    real = inputs["attention_mask"].bool()
    if family == "bigbird_pegasus":
        inputs["decoder_input_ids"] = inputs["input_ids"]
    assert_matches(family, lambda model: logits_and_gradients(model, inputs, real))


@torch.no_grad()
def test_switching_a_model_whose_text_layers_add_their_own_mask():
    model, inputs = tiny_model("git", "eager"), padded_batch("right")
    wanted = model(**inputs).logits
    model.set_attn_implementation("tilewise")
    torch.testing.assert_close(model(**inputs).logits, wanted)


def test_checkpointing_repeats_the_dropout():
    inputs = padded_batch("left")

    def compute(dropout, checkpointing):
        model = tiny_model("llama", attention_dropout=dropout)
        if checkpointing:
            model.gradient_checkpointing_enable()
        return logits_and_gradients(model, inputs | {"use_cache": False}, inputs["attention_mask"].bool())

    torch.testing.assert_close(compute(0.3, True), compute(0.3, False))
    assert not torch.allclose(compute(0.3, False)[0], compute(0.0, False)[0], atol=0.01)


@torch.no_grad()
def test_autocast_with_padding():
    inputs, model = padded_batch("left"), tiny_model("llama")
    with torch.autocast("cpu", torch.bfloat16):
        found = model(**inputs, use_cache=False).logits
    wanted = tiny_model("llama", "sdpa")(**inputs).logits
    assert (found - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize(
    ("family", "case"),
    [("llama", "packed"), ("mistral", "packed"), ("llama4_text", "padded"), ("modernbert", "padded")],
)
@torch.no_grad()
def test_compiles_as_one_graph(family, case):
    inputs = padded_batch("left")
    if case == "packed":
        inputs = {"input_ids": inputs["input_ids"], "position_ids": torch.arange(LENGTH)[None] % 9, "use_cache": False}
    # ModernBERT's first layer has no window.
    layers = 2 if family == "modernbert" else 1
    reference, model = (tiny_model(family, name, num_hidden_layers=layers) for name in ("sdpa", "tilewise"))
    torch.testing.assert_close(compiled(model)(**inputs).logits, reference(**inputs).logits, atol=1e-4, rtol=1e-4)


def test_one_compiled_step_serves_a_static_cache():
    graphs = []
    config = transformers.CompileConfig(
        fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph, mode=None
    )
    config._compile_all_devices = True
    torch.compiler.reset()

    def compute(model):
        ours = model.config._attn_implementation == "tilewise"
        options = {"disable_compile": False, "compile_config": config} if ours else {}
        return generation_logits(model, padded_batch("left"), cache_implementation="static", **options)

    assert_matches("llama", compute, num_hidden_layers=1)
    assert len(graphs) == 1
