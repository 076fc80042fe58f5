"""Continuous batching gives what `generate` gives, and reads its cache in place."""

import functools
import runpy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.compat.transformers_models import VOCABULARY, tiny_model, transformers
from tilewise.compat import transformers as adapter
from tilewise.compat._transformers import layer, page_tables, paged_layer

batching = pytest.importorskip("transformers.generation.continuous_batching")

NEW_TOKENS = 5
HAS_ALLOCATORS = hasattr(transformers.ContinuousBatchingConfig, "page_size")
MODELS_UPDATE_THE_CACHE = hasattr(transformers.masking_utils, "PagedAttentionCache")
_TOKENS = torch.randint(3, VOCABULARY, (40,), generator=torch.Generator().manual_seed(1)).tolist()
# Longer than two steps, shorter than the window, and one that begins with the first one's pages.
PROMPTS = [_TOKENS[:27], _TOKENS[27:29], _TOKENS[29:], _TOKENS[:17] + _TOKENS[30:33]]


@pytest.fixture(autouse=True)
def _quick_and_without_psutil(monkeypatch):
    """transformers collects garbage after each run, and older releases see no memory on a CPU without psutil."""
    monkeypatch.setattr(batching.continuous_api.gc, "collect", lambda: 0)
    if hasattr(batching.cache, "PagedAttentionMemoryHandler"):
        monkeypatch.setattr(batching.cache.PagedAttentionMemoryHandler, "get_available_memory", lambda _: 1 << 30)


def pad_inputs(monkeypatch):
    """As for CUDA graphs, which a CPU does not have."""
    monkeypatch.setattr(
        batching.model_runner.ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), False
    )


def run_batch(model, page_size=8, **options):
    sizes = {"page_size" if HAS_ALLOCATORS else "block_size": page_size, "num_blocks": 48, "max_batch_tokens": 12}
    if model.device.type == "cpu":
        sizes |= {"q_padding_interval_size": 8, "kv_padding_interval_size": 16, "use_cuda_graph": False}
    config = transformers.ContinuousBatchingConfig(return_logprobs=True, **sizes | options)
    generation = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    return list(model.generate_batch(PROMPTS, generation, config, warmup=model.device.type == "cuda").values())


@functools.cache
def generated(family):
    model = tiny_model(family, "eager")
    width = max(map(len, PROMPTS))
    tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in PROMPTS])
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(tokens, attention_mask=tokens != 0, **options)
    return out.sequences[:, width:].tolist(), torch.stack(out.logits, 1).log_softmax(2).amax(2)


def assert_as_generate(family, results):
    tokens, log_probabilities = generated(family)
    assert [result.error for result in results] == [None] * len(PROMPTS)
    assert [result.generated_tokens for result in results] == tokens
    torch.testing.assert_close(torch.tensor([x.logprobs for x in results]), log_probabilities, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "padded", "options"),
    [
        ("llama", False, {}),
        ("llama", True, {}),
        ("llama", True, {"max_blocks_per_request": 0, "page_size": 5}),
        ("mistral", False, {"page_size": 4}),
        ("gemma2", False, {}),
        ("gemma2", True, {"page_size": 4}),
        # Its eager experts cannot be captured.
        ("gpt_oss", True, {"use_cuda_graph": False}),
    ],
)
def test_same_tokens_without_a_copy_of_the_cache(monkeypatch, device, family, padded, options):
    def gather(*_, **__):
        raise AssertionError("the cache was gathered")

    copying = batching.cache.FullAttentionCacheAllocator if HAS_ALLOCATORS else batching.cache.PagedAttentionCache
    for kind in (copying, *copying.__subclasses__()):
        monkeypatch.setattr(kind, "update", gather)
    if padded:
        pad_inputs(monkeypatch)
    model = tiny_model(family).to(device)
    assert_as_generate(family, run_batch(model, **options))
    assert model.config._attn_implementation == model.config.get_text_config()._attn_implementation == "tilewise"


@pytest.mark.filterwarnings("ignore:.*prefix is no longer needed")
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_the_paged_name_is_the_same_implementation(device, family):
    model = tiny_model(family, "paged|tilewise").to(device)
    assert_as_generate(family, run_batch(model))
    model.set_attn_implementation("paged|tilewise")
    assert model.config._attn_implementation == model.config.get_text_config()._attn_implementation == "tilewise"


def test_half_precision_stays_on_tilewise_where_flash_attn_is_installed(monkeypatch, device):
    monkeypatch.setattr(batching.continuous_api, "is_flash_attn_3_available", lambda **_: True)
    results = run_batch(tiny_model("gemma2").to(device, torch.float16))
    exact = tiny_model("gemma2", "eager").half().float()
    for prompt, result in zip(PROMPTS, results, strict=True):
        logits = exact(torch.tensor([prompt + result.generated_tokens])).logits[0, len(prompt) - 1 : -1]
        wanted = logits.log_softmax(1)[range(NEW_TOKENS), result.generated_tokens]
        torch.testing.assert_close(torch.tensor(result.logprobs), wanted, atol=0.05, rtol=0)


@pytest.mark.parametrize(("where", "wanted"), [("meta", True), ("cpu", False)])
def test_graphs_are_the_default_off_the_cpu(monkeypatch, where, wanted):
    """As on a machine that has a GPU. Nothing is run."""
    model = tiny_model("llama").to(where)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(batching.initialization, "get_accelerator_graph_name", lambda: "CUDAGraph", raising=False)
    config = model.init_continuous_batching().continuous_batching_config
    assert (*config.use_cuda_graph, config.use_async_batching) == (wanted,) * 3
    assert config.max_blocks_per_request > 0


@pytest.mark.gpu
def test_no_step_starts_before_its_buffers_are_cleared(monkeypatch, device):
    """The clearing is held back, as other work on the GPU would hold it."""
    buffers, runner, pending = batching.input_outputs.ContinuousBatchingIOs, batching.model_runner.ModelRunner, []
    reset, compute = buffers.reset, runner.compute_batch

    def late_reset(*arguments):
        monkeypatch.setattr(runner, "compute_batch", watched_compute)
        torch.cuda._sleep(200_000_000)
        reset(*arguments)

    def watched_compute(*arguments):
        pending.append(not torch.cuda.default_stream().query())
        return compute(*arguments)

    model = tiny_model("llama").to(device)
    monkeypatch.setattr(buffers, "reset", late_reset)
    assert_as_generate("llama", run_batch(model))
    assert pending[0] is False


def test_other_implementations_are_left_alone(monkeypatch):
    monkeypatch.setattr(layer, "attend_paged", None)
    assert_as_generate("llama", run_batch(tiny_model("llama", "paged|eager")))


@pytest.mark.skipif(not MODELS_UPDATE_THE_CACHE, reason="older releases have no cache for latents")
def test_a_latent_model(device):
    assert_as_generate("deepseek_v3", run_batch(tiny_model("deepseek_v3").to(device)))


def test_a_model_that_changes_what_it_cached_is_refused():
    errors = [result.error for result in run_batch(tiny_model("diffllama"))]
    assert errors and all("DiffLlamaAttention attends to other keys or values" in error for error in errors)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_no_route_reads_a_value_on_the_host(monkeypatch, family):
    """Each kind of step is run again on tensors that hold no values."""
    steps, step_of = {}, paged_layer.step_of

    def record(cache, *arguments):
        step = step_of(cache, *arguments)
        steps[step.decodes, step.block_table is None, len(step.read_slots) > 0] = cache, step, arguments[0]
        return step

    monkeypatch.setattr(paged_layer, "step_of", record)
    model = tiny_model(family)
    run_batch(model)
    assert len(steps) == 3
    for recorded in steps.values():
        cache, step, tokens = tree_map_only(torch.Tensor, lambda x: x.to("meta"), recorded)
        monkeypatch.setattr(paged_layer, "layer_cache", lambda *_, cache=cache: cache)
        monkeypatch.setattr(paged_layer, "step_of", lambda *_, step=step: step)
        q, k, v = (torch.empty(1, heads, tokens, 64, device="meta") for heads in (4, 2, 2))
        out = paged_layer.attend_paged(model.model.layers[0].self_attn, q, k, v, (None, None), {}, {"cache": model})
        assert out.shape == (1, tokens, 4, 64)


def test_each_pass_over_the_same_inputs_makes_its_tables_once(monkeypatch):
    """A CUDA graph is captured in a second pass. Tables kept from the first would be stale in every replay."""
    model, made, passes, make = tiny_model("llama"), [], [], page_tables._make
    forward = model.forward

    @functools.wraps(forward)
    def twice(**inputs):
        for _ in range(2):
            made.clear()
            out = forward(**inputs)
            passes.append(len(made))
        return out

    monkeypatch.setattr(page_tables, "_make", lambda *arguments: made.append(1) or make(*arguments))
    model.forward = twice
    assert_as_generate("llama", run_batch(model))
    assert passes[::2] == passes[1::2] and set(passes) == {0, 1}


def test_the_adapter_loads_on_a_release_that_has_moved_its_batching(monkeypatch):
    monkeypatch.delattr(batching.continuous_api.ContinuousBatchingManager, "switch_to_cb_friendly_attn")
    monkeypatch.setattr("tilewise.compat._transformers.models.guard_loading", lambda name: None)
    with pytest.warns(RuntimeWarning, match="use generate, not generate_batch"):
        assert runpy.run_path(adapter.__file__)["NAME"] == "tilewise"
