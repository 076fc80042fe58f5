"""The real engine gives what transformers gives, on batches that mix chunks of prompts with decoding."""

import functools

import pytest
import tokenizers
import torch
import transformers
from vllm import SamplingParams

from tests.vllm.engine import generate, running

VOCABULARY = 128
SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"vocab_size": VOCABULARY, "initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = SMALL | {"num_key_value_heads": 2}
LATENT = SMALL | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 32, "kv_lora_rank": 512}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32, "initializer_range": 0.1}
# The window is so short that the engine takes back pages that lie behind it.
WINDOWED = GROUPED | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "window and softcap": (
        "gemma2",
        WINDOWED | {"head_dim": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    ),
    "window and sinks": ("granite_swa", WINDOWED),
    "alibi": ("bloom", {"hidden_size": 64, "n_head": 4, "vocab_size": VOCABULARY, "initializer_range": 0.2}),
    "latent": ("deepseek_v2", LATENT),
}


def tiny(folder, kind, settings, model_class=transformers.AutoModelForCausalLM):
    model = model_class.from_config(transformers.AutoConfig.for_model(kind, **settings), attn_implementation="eager")
    for name, parameter in model.named_parameters():
        if "sink" in name:
            torch.nn.init.normal_(parameter, 3.0)
    model.save_pretrained(folder)
    return model.eval()


def random_prompts(*lengths):
    return [torch.randint(3, VOCABULARY, (length,)).tolist() for length in lengths]


def log_probabilities(result):
    answer = result.outputs[0]
    return torch.tensor([step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)])


@torch.no_grad()
def assert_matches(model, results, tolerance=5e-4):
    """Each token is the model's own choice, and has its log-probability."""
    for result in results:
        new = torch.tensor(result.outputs[0].token_ids)
        whole = torch.cat([torch.tensor(result.prompt_token_ids), new])
        wanted = model(whole[None, :-1]).logits[0, -len(new) :].float().log_softmax(1)
        for expected in (wanted.gather(1, new[:, None])[:, 0], wanted.amax(1)):
            torch.testing.assert_close(log_probabilities(result), expected, atol=tolerance, rtol=0)


@pytest.mark.pretrained
def test_a_pretrained_model_gives_its_greedy_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    texts = ["The capital of France is", "Once upon a time, in a village at the edge of a great forest, there lived"]
    prompts = transformers.AutoTokenizer.from_pretrained(name)(texts).input_ids
    with running(name, max_num_batched_tokens=8) as engine:
        results = generate(engine, prompts, 8)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")
    for prompt, result in zip(prompts, results, strict=True):
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)[0, len(prompt) :]
        assert list(result.outputs[0].token_ids) == wanted.tolist()


@pytest.mark.parametrize("name", DECODERS)
def test_decoders_with_chunks_and_a_cached_prefix(name, tmp_path):
    model, prompts = tiny(tmp_path, *DECODERS[name]), random_prompts(5, 70, 33)
    with running(tmp_path, skip_tokenizer_init=True) as engine:
        results = generate(engine, prompts, 4, logprobs=0)
        results += generate(engine, [prompts[1] + prompts[0]], 2, logprobs=0)
    assert results[-1].num_cached_tokens == 64
    assert_matches(model, results)


@pytest.mark.parametrize(
    ("name", "cache"), [("window and softcap", "fp8"), ("window and softcap", "fp8_per_token_head"), ("latent", "fp8")]
)
def test_fp8_caches(name, cache, tmp_path):
    model = tiny(tmp_path, *DECODERS[name])
    # vLLM widens a latent prompt's earlier chunks with a kernel of its own that needs CUDA, so these are whole.
    with running(tmp_path, skip_tokenizer_init=True, kv_cache_dtype=cache, max_num_batched_tokens=64) as engine:
        results = generate(engine, random_prompts(5, 40), 4, logprobs=0)
    assert_matches(model, results, tolerance=0.15)
    with pytest.raises(AssertionError):
        assert_matches(model, results)


@pytest.mark.parametrize("name", ["window and softcap", "latent"])
def test_speculative_decoding(name, tmp_path):
    model = tiny(tmp_path, *DECODERS[name])
    drafts = {"method": "draft_model", "model": str(tmp_path), "num_speculative_tokens": 2}
    drafts["attention_backend"] = "TILEWISE"
    with running(tmp_path, skip_tokenizer_init=True, speculative_config=drafts) as engine:
        results = generate(engine, random_prompts(5, 15), 7, logprobs=0)
    assert_matches(model, results)


@pytest.mark.hopper
@pytest.mark.parametrize(("cache", "block_size"), [("auto", 16), ("auto", None), ("fp8", None)])
def test_log_probabilities_match_flash_attention_in_bfloat16(cache, block_size, tmp_path):
    """The other tests are in float32, which the Hopper kernels do not take."""
    settings = GROUPED | {"head_dim": 128, "max_position_embeddings": 4096, "initializer_range": 0.1}
    model, prompts = tiny(tmp_path, "llama", settings), random_prompts(5, 3000, 700, 129)
    options = {"dtype": "bfloat16", "max_model_len": 4096, "max_num_batched_tokens": 512, "skip_tokenizer_init": True}
    options["block_size"] = block_size
    with running(tmp_path, kv_cache_dtype=cache, **options) as engine:
        results = generate(engine, prompts, 24, logprobs=0)
    tolerance = 0.05 if cache == "auto" else 0.15
    assert_matches(model, results, tolerance)
    wholes = [[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results]
    with running(tmp_path, kv_cache_dtype=cache, attention_backend="FLASH_ATTN", **options) as engine:
        for ours, whole, theirs in zip(results, wholes, generate(engine, wholes, 1, prompt_logprobs=0), strict=True):
            steps = zip(theirs.prompt_logprobs[-24:], whole[-24:], strict=True)
            wanted = torch.tensor([step[token].logprob for step, token in steps])
            torch.testing.assert_close(log_probabilities(ours), wanted, atol=tolerance, rtol=0)


@pytest.mark.hopper
def test_latent_attention_in_bfloat16(tmp_path):
    model = tiny(tmp_path, "deepseek_v2", LATENT | {"initializer_range": 0.05})
    options = {"dtype": "bfloat16", "max_model_len": 1024, "max_num_batched_tokens": 256, "skip_tokenizer_init": True}
    with running(tmp_path, **options) as engine:
        assert_matches(model, generate(engine, random_prompts(5, 900, 129), 24, logprobs=0), tolerance=0.05)


def test_pages_hold_64_tokens_unless_the_user_says(tmp_path):
    model = tiny(tmp_path, "llama", GROUPED)
    with running(tmp_path, skip_tokenizer_init=True, block_size=None) as engine:
        assert engine.llm_engine.vllm_config.cache_config.block_size == 64
        assert_matches(model, generate(engine, random_prompts(70), 2, logprobs=0))


def test_an_encoder_with_a_window(tmp_path):
    settings = SMALL | {"local_attention": 8, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2}
    model, prompts = tiny(tmp_path, "modernbert", settings, transformers.AutoModel), random_prompts(5, 40, 17)
    options = {"runner": "pooling", "pooler_config": {"task": "token_embed"}, "max_num_batched_tokens": 128}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(token): token for token in range(VOCABULARY)}, "0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    with running(tmp_path, **options) as engine:
        results = engine.encode([{"prompt_token_ids": p} for p in prompts], pooling_task="token_embed", use_tqdm=False)
    for prompt, result in zip(prompts, results, strict=True):
        wanted = torch.nn.functional.normalize(model(torch.tensor([prompt])).last_hidden_state[0], dim=1)
        torch.testing.assert_close(result.outputs.data, wanted, atol=1e-4, rtol=0)


@pytest.mark.pretrained
@torch.no_grad()
def test_cross_attention():
    name, start = "openai/whisper-tiny", "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    tones = [torch.arange(16000).mul(pitch).sin().numpy() for pitch in (0.2, 0.05)]
    requests = [{"prompt": start, "multi_modal_data": {"audio": (tone, 16000)}} for tone in tones]
    settings = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)
    with running(name, max_num_batched_tokens=3200, kv_cache_memory_bytes=256 << 20, max_num_seqs=2) as engine:
        results = engine.generate(requests, settings, use_tqdm=False)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    listen = transformers.AutoFeatureExtractor.from_pretrained(name)
    for tone, result in zip(tones, results, strict=True):
        heard = listen(tone, sampling_rate=16000, return_tensors="pt").input_features
        assert_matches(functools.partial(model, heard, None), [result])


def test_what_cannot_be_served_is_refused_at_start_up(tmp_path):
    tiny(tmp_path, "llama", GROUPED | {"head_dim": 640})
    with pytest.raises(ValueError, match="head_size not supported"), running(tmp_path, skip_tokenizer_init=True):
        pass
