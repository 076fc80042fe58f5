"""The diffusers backend gives what the native one gives, and names what it cannot do."""

import copy

import pytest
import torch

diffusers = pytest.importorskip("diffusers")

from diffusers.models.attention_dispatch import attention_backend, dispatch_attention_fn  # noqa: E402

import tilewise.compat.diffusers  # noqa: E402


def flux(**masks):
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2}
    model = diffusers.FluxTransformer2DModel(
        in_channels=4, joint_attention_dim=8, pooled_projection_dim=8, axes_dims_rope=(4, 4, 8), **sizes
    )
    inputs = {"hidden_states": torch.randn(2, 9, 4), "encoder_hidden_states": torch.randn(2, 5, 8)}
    inputs |= {"pooled_projections": torch.randn(2, 8), "timestep": torch.rand(2)}
    return model, inputs | {"img_ids": torch.rand(9, 3), "txt_ids": torch.rand(5, 3), "joint_attention_kwargs": masks}


def wan():
    sizes = {"num_layers": 1, "attention_head_dim": 12, "num_attention_heads": 2, "ffn_dim": 16, "freq_dim": 8}
    model = diffusers.WanTransformer3DModel(
        in_channels=4, out_channels=4, text_dim=8, image_dim=4, added_kv_proj_dim=24, rope_max_seq_len=8, **sizes
    )
    # Wan takes the last 512 tokens of its context for the text.
    inputs = {"hidden_states": torch.randn(2, 4, 2, 4, 6), "encoder_hidden_states": torch.randn(2, 512, 8)}
    return model, inputs | {"timestep": torch.tensor([3, 700]), "encoder_hidden_states_image": torch.randn(2, 3, 4)}


def masked_wan():
    """The model passes no mask, though its layers take one."""
    model, inputs = wan()
    seen = torch.rand(2, 1, 12, 12) < 0.6

    def with_mask(_, arguments):
        return arguments[0], None, seen.to(arguments[0].device), arguments[3]

    model.blocks[0].attn1.register_forward_pre_hook(with_mask)
    return model, inputs


MODELS = {
    "flux": flux,
    "flux, padded keys": lambda: flux(attention_mask=torch.arange(14) >= torch.tensor([[0], [3]])),
    "flux, boolean mask": lambda: flux(attention_mask=torch.rand(2, 1, 14, 14) < 0.6),
    "flux, additive mask": lambda: flux(attention_mask=torch.randn(14, 14)),
    "wan": wan,
    "wan, boolean mask": masked_wan,
}


def output_and_gradients(model, inputs):
    out = model(**inputs).sample
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out))
    return [out.detach(), *(x.grad for x in model.parameters() if x.grad is not None)]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_the_native_backend(monkeypatch, device, name):
    model, inputs = MODELS[name]()
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), inputs)
    wanted = output_and_gradients(copy.deepcopy(model.to(device)), inputs)
    model.set_attention_backend("tilewise")
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    torch.testing.assert_close(output_and_gradients(model, inputs), wanted, atol=1e-4, rtol=1e-4)


def tensors(device="cpu", kv_heads=4, keys=7):
    return [torch.randn(2, *shape, 16, device=device) for shape in ((5, 4), (keys, kv_heads), (keys, kv_heads))]


@pytest.mark.parametrize("options", [{"is_causal": True}, {"scale": 0.7}, {"enable_gqa": True}, {"dropout_p": 1.0}])
def test_each_argument_means_what_it_does_to_the_native_backend(device, options):
    inputs = tensors(device, kv_heads=2 if "enable_gqa" in options else 4)
    with attention_backend("tilewise"):
        found = dispatch_attention_fn(*inputs, **options)
    wanted = torch.zeros_like(found) if "dropout_p" in options else dispatch_attention_fn(*inputs, **options)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-4)


def test_the_log_sum_exp_is_laid_out_like_the_output(device):
    (q, k, v), bias = tensors(device), torch.randn(2, 7, device=device)
    out, lse = dispatch_attention_fn(q, k, v, bias, attention_kwargs={"return_lse": True}, backend="tilewise")
    torch.testing.assert_close(out, dispatch_attention_fn(q, k, v, bias), atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(lse, (torch.einsum("bqhd,bkhd->bqhk", q, k) / 4 + bias[:, None, None]).logsumexp(3))


def test_it_compiles_to_one_graph():
    def attend(*inputs):
        return dispatch_attention_fn(*inputs)

    inputs = tensors()
    with attention_backend(tilewise.compat.diffusers.NAME):
        torch.testing.assert_close(torch.compile(attend, fullgraph=True, backend="eager")(*inputs), attend(*inputs))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"attention_kwargs": {"window_size": (2, 2)}}, "window_size"),
        ({"attention_kwargs": {"return_lse": True}, "is_causal": True}, "is_causal"),
        ({"attn_mask": torch.ones(3, 3, dtype=torch.bool)}, "attn_mask"),
        ({"parallel_config": diffusers.ParallelConfig(diffusers.ContextParallelConfig(2))}, "context parallelism"),
    ],
)
def test_what_cannot_be_honoured_is_named(options, named):
    with pytest.raises(ValueError, match=named):
        dispatch_attention_fn(*tensors(), backend="tilewise", **options)
