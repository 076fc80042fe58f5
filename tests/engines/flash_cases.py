"""What the tests of flash-attn's dependants share with the processes that run them."""

import importlib.util
import traceback
from pathlib import Path

import torch

LENGTH = 16
DOCUMENTS = [0, 4, 16]
# The keys that a padding mask leaves to each of the two sequences.
UNPADDED = [LENGTH, 5]


def whole_inputs(batch=2, device="cpu"):
    """q, k, v and the upstream gradient, as (batch, seq, heads, dim)."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(batch, LENGTH, 2, 32, generator=generator).to(device, torch.bfloat16) for _ in range(4)]


def with_gradients(call, q, k, v, dout):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = call(*leaves)
    gradients = torch.autograd.grad(out, leaves, dout)
    return dict(zip(("dq", "dk", "dv"), gradients, strict=True), out=out.detach().clone())


def installed(package):
    return importlib.util.find_spec(package) is not None


def save_results(cases, folder, rank=0):
    """Each case is named after its package, and leaves its result or its traceback."""
    for name, case in cases.items():
        if installed(name.split()[0]):
            try:
                result = case()
            except Exception:
                result = traceback.format_exc()
            torch.save(result, Path(folder) / f"{name} {rank}.pt")
