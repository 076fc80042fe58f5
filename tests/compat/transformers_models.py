"""Tiny random models, and the ways in which the adapter's tests compare them with `eager`."""

import copy

import pytest
import torch

transformers = pytest.importorskip("transformers")

import tilewise.compat.transformers  # noqa: E402, F401

VOCABULARY, WINDOW, LENGTH = 64, 6, 20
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
    "bart": {"vocab_size": VOCABULARY, "d_model": 32, "init_std": 0.2, "dropout": 0.0, "forced_eos_token_id": None}
    | {f"{side}_{size}": 2 for side in ("encoder", "decoder") for size in ("layers", "attention_heads", "ffn_dim")},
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
    extras = {"experts_implementation": "eager"} if family == "gpt_oss" else {}
    torch.manual_seed(0)
    model_class = getattr(transformers, f"AutoModelFor{kind}")
    return model_class.from_config(config, attn_implementation=implementation, **extras).eval()


def padded_batch(padding, device="cpu"):
    mask = torch.ones(3, LENGTH, dtype=torch.long)
    for row, positions in enumerate(PADDINGS[padding]):
        mask[row, list(positions)] = 0
    tokens = torch.randint(3, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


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


def assert_matches(family, compute, device="cpu", reference="eager", dtype=None):
    """compute(model) gives tensors. Ours are within rounding of the reference's in float32.

    A GPU runs bfloat16, for the sake of the Hopper kernels. There rounding means three times the reference's own.
    """
    dtype = dtype or (torch.bfloat16 if torch.device(device).type == "cuda" else torch.float32)

    def results(implementation, precision):
        return compute(tiny_model(family, implementation).to(dtype).to(device, precision))

    exact = results(reference, torch.float32)
    plain = exact if dtype == torch.float32 else results(reference, dtype)
    largest = max(tensor.norm().item() for tensor in exact)
    for found, rounded, wanted in zip(results("tilewise", dtype), plain, exact, strict=True):
        allowed = 3 * (rounded - wanted).norm() + max(torch.finfo(dtype).eps, 1e-4) * wanted.norm() + 1e-6 * largest
        assert (found - wanted).norm() <= allowed
