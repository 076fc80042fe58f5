"""Tiny random models, and the ways in which the adapter's tests compare them with `eager`."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

import tilewise.compat.transformers  # noqa: E402, F401

VOCABULARY, WINDOW, LENGTH, IMAGE_TOKEN = 64, 6, 20, 2
# Large weights make attention sharp, so that one wrong key shows in the output.
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_DECODER = {**_COMMON, "num_key_value_heads": 2, "head_dim": 64}
_BART = {"vocab_size": VOCABULARY, "d_model": 32, "init_std": 0.2, "dropout": 0.0, "forced_eos_token_id": None} | {
    f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")
}
_TWO_KINDS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA4 = {**_DECODER, **_TWO_KINDS, "global_head_dim": 64}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VL = {
    "text_config": {**_COMMON, "num_key_value_heads": 2, "head_dim": 16}
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "image_token_id": IMAGE_TOKEN,
}
_QWEN_TOWER = {"depth": 2, "num_heads": 2, "patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.3}
_NEWER_QWEN_TOWER = {**_QWEN_TOWER, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
# Many heads make it unlikely that an indexer scores two keys at exactly zero, and so has a tie to break.
_INDEXED = {**_COMMON, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "first_k_dense_replace": 2} | {
    "qk_nope_head_dim": 48,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "mlp_layer_types": ["dense"] * 2,
    "index_topk": WINDOW,
    "index_n_heads": 16,
    "index_head_dim": 32,
}
_FAMILIES = {
    "llama": _DECODER,
    "mistral": {**_DECODER, "sliding_window": WINDOW},
    "gemma2": {**_DECODER, "sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    # Every expert is used, since rounding could change which ones are chosen.
    "gpt_oss": {**_DECODER, "sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": {**_DECODER, "attention_chunk_size": WINDOW, "intermediate_size_mlp": 64, "moe_layers": []},
    "gpt2": {**_COMMON, "attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0},
    "bloom": _COMMON,
    "bert": {**_COMMON, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "modernbert": {**_COMMON, "local_attention": WINDOW, "initializer_range": 0.3},
    "t5": {"vocab_size": VOCABULARY, "d_model": 32, "d_ff": 32, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
    | {"decoder_start_token_id": 0, "eos_token_id": None},
    "bart": _BART,
    "bigbird_pegasus": {**_BART, "attention_type": "original_full"},
    "t5gemma": {"encoder": _DECODER, "decoder": _DECODER, "vocab_size": VOCABULARY},
    "opt": {**_COMMON, "ffn_dim": 64, "init_std": 0.15, "dropout": 0.0},
    "falcon": _COMMON,
    "gptj": {**_COMMON, "rotary_dim": 8},
    "gpt_neo": {**_COMMON, "num_layers": 2, "attention_types": [[["global", "local"], 1]]},
    "git": {**_COMMON, "vision_config": _TOWER, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "deepseek_v4": {**_DECODER, "num_key_value_heads": 1, "sliding_window": WINDOW, "hc_sinkhorn_iters": 1}
    | {"layer_types": ["compressed_sparse_attention", "sliding_attention"], "index_n_heads": 2, "index_head_dim": 16}
    | {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_layer_types": ["moe"] * 2}
    | {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2},
    "deepseek_v3": {name: value for name, value in _INDEXED.items() if not name.startswith(("index", "mlp"))},
    "deepseek_v32": _INDEXED,
    "diffllama": _DECODER,
    "glm_moe_dsa": {**_INDEXED, "indexer_types": ["full", "shared"]},
    "gemma4_text": {**_GEMMA4, "num_hidden_layers": 4, "layer_types": _TWO_KINDS["layer_types"] * 2}
    | {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8},
    "diffusion_gemma": {
        "text_config": {**_GEMMA4, "num_experts": 2, "top_k_experts": 2, "moe_intermediate_size": 16},
        "vision_config": {**_TOWER, "model_type": "gemma4_vision", "position_embedding_size": 4},
        "canvas_length": 4,
    },
    "gemma3": {"text_config": _DECODER | _TWO_KINDS, "vision_config": _TOWER},
    "qwen2_vl": {**_QWEN_VL, "vision_config": {**_QWEN_TOWER, "embed_dim": 32, "hidden_size": 64}},
    "qwen2_5_vl": {**_QWEN_VL, "vision_config": {**_NEWER_QWEN_TOWER, "fullatt_block_indexes": [1], "window_size": 8}},
    "qwen3_vl": {**_QWEN_VL, "vision_config": {**_NEWER_QWEN_TOWER, "deepstack_visual_indexes": [0]}},
}
# For each of three rows, the positions that are padding.
PADDINGS = {
    "none": [[], [], []],
    "left": [[], range(3), range(17)],
    "right": [[], range(17, 20), range(9, 20)],
    "both": [range(2), [0, 18, 19], range(9, 20)],
    "gaps": [[], [0, 5, 6], [10, 18]],
}


def tiny_model(family, implementation="tilewise", **changes):
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(_FAMILIES[family]) | changes)
    kind = "MaskedLM" if "bert" in family else "Seq2SeqLM" if config.is_encoder_decoder else "CausalLM"
    if hasattr(config, "text_config"):
        kind = "ImageTextToText"
    extras = {"experts_implementation": "eager"} if family in ("gpt_oss", "deepseek_v4", "diffusion_gemma") else {}
    torch.manual_seed(0)
    model_class = getattr(transformers, f"AutoModelFor{kind}")
    return model_class.from_config(config, attn_implementation=implementation, **extras).eval()


def padded_batch(padding, device="cpu"):
    mask = torch.ones(3, LENGTH, dtype=torch.long)
    for row, positions in enumerate(PADDINGS[padding]):
        mask[row, list(positions)] = 0
    tokens = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def positions_of(*lengths):
    return torch.cat([torch.arange(length) for length in lengths]).view(-1, LENGTH)


def compiled(model, backend="aot_eager"):
    """As one graph, which must hold no mask with a row for each query."""

    def check_and_compile(graph, inputs):
        for part in graph.modules():
            for value in (node.meta.get("example_value") for node in getattr(part, "graph", graph.graph).nodes):
                is_mask = isinstance(value, torch.Tensor) and value.dtype == torch.bool and value.ndim == 4
                assert not is_mask or value.shape[2] == 1
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    return torch.compile(model, fullgraph=True, backend=check_and_compile)


def logits_and_gradients(model, inputs, where):
    """The logits at the positions `where`, then the gradient of every parameter."""
    logits = model.train()(**inputs).logits[where]
    upstream = torch.randn(logits.shape, generator=torch.Generator().manual_seed(2)).to(logits)
    logits.backward(upstream)
    return [logits.detach(), *(parameter.grad for parameter in model.parameters() if parameter.grad is not None)]


def generation_logits(model, inputs, **options):
    """The raw logits of ten steps. Their tokens are dictated, so that rounding cannot send two runs different ways."""
    out = model.generate(
        **inputs,
        max_new_tokens=10,
        prefix_allowed_tokens_fn=lambda row, tokens: [3 + row + len(tokens)],
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | options,
    )
    return [torch.stack(out.logits)]


def assert_matches(family, compute, device="cpu", reference="eager", dtype=None, **changes):
    """compute(model) gives tensors. Ours are within rounding of the reference's in float32.

    A GPU runs bfloat16, for the sake of the Hopper kernels. There rounding means three times the reference's own.
    """
    dtype = dtype or (torch.bfloat16 if torch.device(device).type == "cuda" else torch.float32)

    def results(implementation, precision):
        return compute(tiny_model(family, implementation, **changes).to(dtype).to(device, precision))

    exact = results(reference, torch.float32)
    plain = exact if dtype == torch.float32 else results(reference, dtype)
    largest = max(tensor.norm().item() for tensor in exact)
    for found, rounded, wanted in zip(results("tilewise", dtype), plain, exact, strict=True):
        allowed = 3 * (rounded - wanted).norm() + max(torch.finfo(dtype).eps, 1e-4) * wanted.norm() + 1e-6 * largest
        assert (found - wanted).norm() <= allowed
