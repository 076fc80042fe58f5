"""Runs the packages that call flash-attn. `install` lasts, and they look only once, so this is a process of its own.

python -m tests.engines.flash_worker FOLDER DEVICE
"""

import functools
import sys

import torch

import tilewise.compat
from tests.engines.flash_cases import LENGTH, UNPADDED, save_results, whole_inputs, with_gradients
from tests.engines.flash_ranks import run_ranks

DIFFUSERS_BACKENDS = ["flash", "flash_varlen", "_flash_3", "_flash_varlen_3"]


@functools.cache
def allow_on_the_cpu(operator):
    """These packages register their own Python functions for CUDA alone."""
    operator.register_kernel("cpu")(operator._init_fn)


def padding_mask(device):
    return torch.arange(LENGTH, device=device) < torch.tensor(UNPADDED, device=device)[:, None]


def diffusers_call(backend, device):
    from diffusers.models import attention_dispatch

    allow_on_the_cpu(attention_dispatch._wrapped_flash_attn_3)
    mask = padding_mask(device)[:, None, None] if "varlen" in backend else None
    call = functools.partial(attention_dispatch.dispatch_attention_fn, attn_mask=mask)
    tensors = whole_inputs(device=device)
    # Selecting a backend is what checks that its package is usable.
    with attention_dispatch.attention_backend(backend):
        # diffusers gives its operator for this backend no backward pass.
        return {"out": call(*tensors[:3])} if backend == "_flash_3" else with_gradients(call, *tensors)


def diffusers_model(device):
    """The output of a tiny Wan, by backend."""
    from diffusers import WanTransformer3DModel
    from diffusers.models import attention_dispatch

    allow_on_the_cpu(attention_dispatch._wrapped_flash_attn_3)
    torch.manual_seed(0)
    model = WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, in_channels=4, out_channels=4, text_dim=16, freq_dim=16,
        ffn_dim=32, num_layers=1, rope_max_seq_len=8,
    ).to(device)  # fmt: skip
    inputs = [x.to(device) for x in (torch.randn(2, 4, 2, 4, 4), torch.tensor([3, 500]), torch.randn(2, 5, 16))]
    found = {}
    for backend in ["native", *DIFFUSERS_BACKENDS]:
        with attention_dispatch.attention_backend(backend), torch.no_grad():
            found[backend] = model(*inputs).sample
    return found


def transformers_call(version, device):
    from transformers.modeling_flash_attention_utils import _flash_attention_forward

    call = functools.partial(
        _flash_attention_forward, attention_mask=padding_mask(device), query_length=LENGTH, is_causal=True,
        attn_implementation=f"flash_attention_{version}",
    )  # fmt: skip
    return with_gradients(call, *whole_inputs(device=device))


def verl_padding(device):
    from verl.utils import attention_utils as helpers

    hidden = whole_inputs(device=device)[0]
    tokens, indices, offsets, longest, _ = helpers.unpad_input(hidden, padding_mask(device).int())
    return {
        # Where an import fails, verl takes functions of its own.
        "sources": [function.__module__ for function in helpers._get_attention_functions()],
        "tokens": tokens,
        "indexed": helpers.index_first_axis(helpers.rearrange(hidden, "b s ... -> (b s) ..."), indices),
        "padded": helpers.pad_input(tokens, indices, len(UNPADDED), LENGTH),
        "lengths": (offsets.tolist(), longest),
    }


def xformers_call(packed, device):
    from xformers.ops import fmha

    allow_on_the_cpu(fmha.flash._flash_fwd)
    allow_on_the_cpu(fmha.flash._flash_bwd)
    whole = whole_inputs(device=device)
    q, k, v, dout = (x.flatten(0, 1)[None] if packed else x for x in whole)
    bias = fmha.attn_bias.LowerTriangularMask()
    if packed:
        bias = fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens([LENGTH, LENGTH], device=torch.device(device))
    inputs = fmha.Inputs(q, k, v, attn_bias=bias)
    out, context = fmha.flash.FwOp.apply(inputs, needs_gradient=True)
    gradients = fmha.flash.BwOp.apply(context, inputs, dout)
    found = {"out": out, "dq": gradients.dq, "dk": gradients.dk, "dv": gradients.dv}
    return {name: x.view(whole[0].shape) for name, x in found.items()}


def cases(device):
    return {
        **{f"diffusers {name}": functools.partial(diffusers_call, name, device) for name in DIFFUSERS_BACKENDS},
        "diffusers model": lambda: diffusers_model(device),
        # transformers takes flash-attn 2 only where there is a GPU.
        **({"transformers 2": lambda: transformers_call(2, device)} if device == "cuda" else {}),
        "transformers 3": lambda: transformers_call(3, device),
        "verl": lambda: verl_padding(device),
        "xformers dense": lambda: xformers_call(False, device),
        "xformers packed": lambda: xformers_call(True, device),
    }


if __name__ == "__main__":
    # diffusers imports peft if it is there, and peft fails on a TransformerEngine that has no binaries.
    sys.modules["peft"] = None
    folder, device = sys.argv[1:]
    tilewise.compat.install(force=True)
    # The ranks come first, since a process cannot fork after a backward pass.
    if device == "cpu":
        run_ranks(folder)
    save_results(cases(device), folder)
