"""Calls that between them reach every kernel, and the program that compiles one for a GPU that is not there.

It runs as a process of its own, because the tests' process has imported Triton as an interpreter.
"""

import json
import os
import subprocess
import sys

import torch

import tilewise
from tests.support.fp8_fast import fast_cached_attention

FP8 = torch.float8_e4m3fn


def _zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def dense(dim, v_dim=None, *, backend, train=False, dtype=torch.bfloat16, **options):
    q, k, v = (_zeros(2, 4, 512, width, dtype=dtype) for width in (dim, dim, v_dim or dim))
    out = tilewise.attention(q.requires_grad_(train), k, v, causal=True, backend=backend, **options)
    if train:
        out.backward(out.detach())


def packed_with_options(backend):
    q, by_head, offsets = _zeros(512, 4, 128), torch.ones(4), torch.tensor([0, 100, 512], dtype=torch.int32)
    options = {"window": (64, 0), "softcap": 30.0, "alibi_slopes": by_head, "sinks": by_head}
    out = tilewise.varlen_attention(q.clone().requires_grad_(), q, q, offsets, backend=backend, **options)
    out.backward(out.detach())


def masked(backend):
    mask, bias = torch.ones(2, 1, 1, 512, dtype=torch.bool), _zeros(4, 512, 512).requires_grad_()
    dense(128, backend=backend, train=True, mask=mask, bias=bias, dropout_p=0.1)


def flex(dim, *, backend, queries=512):
    """A score function with a learned table, under a block mask."""
    q, k, table = _zeros(2, 4, queries, dim), _zeros(2, 4, 512, dim), torch.zeros(4, 1025)
    block_mask = tilewise.create_block_mask(lambda b, h, q, k: q >= k, None, None, queries, 512, "cpu")
    table.requires_grad_(queries > 1)
    out = tilewise.flex_attention(q, k, k, lambda s, b, h, q, k: s + table[h, q - k + 512], block_mask, backend=backend)
    if out.requires_grad:
        out.backward(out.detach())


def cached(queries, dim, *, backend, dtype=torch.bfloat16, cache_dtype=None, page_size=None):
    q, new = _zeros(2, 8, queries, dim, dtype=dtype), _zeros(2, 2, queries, dim, dtype=dtype)
    cache = _zeros(2, 2, page_size or 4096, dim, dtype=cache_dtype or dtype)
    options = {"k": new, "v": new, "rotary": (torch.zeros(4096, dim // 2),) * 2}
    if page_size:
        options["block_table"] = _zeros(2, 4096 // page_size, dtype=torch.int32)
    tilewise.cached_attention(q, cache, cache.clone(), _zeros(2, dtype=torch.int32), backend=backend, **options)


def fast_from_pages():
    q, cache, table = _zeros(2, 8, 512, 128), _zeros(64, 2, 16, 128, dtype=FP8), _zeros(2, 32, dtype=torch.int32)
    fast_cached_attention(q, cache, cache, 512, block_table=table, k_scale=0.5, v_scale=0.5)


def serving():
    """Latent decoding of a tree from FP8 pages that were written by slot, and training on chosen latent keys."""
    q, cache, scales = _zeros(2, 16, 2, 576), _zeros(4, 1, 64, 576, dtype=FP8), torch.ones(4, 1, 64)
    pairs = _zeros(2, 2, dtype=torch.int32)
    tilewise.write_cache(_zeros(2, 1, 576), None, cache, None, pairs[0], k_scale=scales)
    options = {"block_table": pairs, "parents": pairs, "k_scale": scales, "v_scale": scales}
    tilewise.cached_attention(q, cache, cache[..., :512], pairs[0], **options)
    k = _zeros(2, 1, 64, 576)
    tilewise.attention(
        q.requires_grad_(), k, k[..., :512], indices=_zeros(2, 1, 2, 64, dtype=torch.int32)
    ).sum().backward()


def latent(dtype, **lists):
    q, cache, table = _zeros(2, 16, 2, 576), _zeros(4, 1, 64, 576, dtype=dtype), _zeros(2, 2, dtype=torch.int32)
    options = {name: _zeros(*shape, dtype=torch.int32) for name, shape in lists.items()}
    tilewise.cached_attention(q, cache, cache[..., :512], table[0], block_table=table, backend="hopper", **options)


HOPPER = {
    "64": lambda: dense(64, backend="hopper", train=True),
    "128": lambda: dense(128, backend="hopper", train=True),
    "256": lambda: dense(256, backend="hopper", train=True),
    "96": lambda: dense(96, backend="hopper"),
    "192-128": lambda: dense(192, 128, backend="hopper", train=True),
    "fp8": lambda: dense(128, backend="hopper", dtype=FP8),
    "fast 64": lambda: dense(64, backend="hopper", dtype=FP8, precision="fp8_fast"),
    "fast 128": lambda: dense(128, backend="hopper", dtype=FP8, precision="fp8_fast"),
    "fast 256": lambda: dense(256, backend="hopper", dtype=FP8, precision="fp8_fast"),
    "fast pages": fast_from_pages,
    "paged": lambda: cached(512, 128, backend="hopper", page_size=16),
    "options": lambda: packed_with_options("hopper"),
    "dropout": lambda: dense(64, backend="hopper", train=True, dropout_p=0.1),
    "bias": lambda: dense(128, backend="hopper", train=True, bias=_zeros(4, 512, 512)),
    "padding": lambda: dense(128, backend="hopper", mask=_zeros(2, 1, 1, 512, dtype=torch.bool)),
    "flex": lambda: flex(128, backend="hopper"),
    "drafts": lambda: cached(8, 128, backend="hopper", page_size=16),
    "fp8 cache": lambda: cached(8, 128, backend="hopper", cache_dtype=FP8, page_size=16),
    "latent": lambda: latent(torch.bfloat16),
    "fp8 top-k": lambda: latent(FP8, indices=(2, 1, 2, 64)),
}
PORTABLE = {
    "64": lambda: dense(64, backend="triton", train=True),
    "128": lambda: dense(128, backend="triton", train=True, deterministic=True),
    "256": lambda: dense(256, backend="triton", train=True),
    "250": lambda: dense(250, backend="triton", train=True),
    "512": lambda: dense(512, backend="triton", train=True),
    "fp32": lambda: dense(128, backend="triton", train=True, dtype=torch.float32),
    "decode": lambda: cached(1, 128, backend="triton"),
    "masked": lambda: masked("triton"),
    "options": lambda: packed_with_options("triton"),
    "flex": lambda: flex(64, backend="triton"),
    "flex decode": lambda: flex(64, backend="triton", queries=1),
    "fp8": lambda: dense(128, backend="triton", precision="fp8"),
    "serving": serving,
    "fp8 pages": lambda: cached(1, 128, backend="triton", cache_dtype=FP8, page_size=16),
}


def compile_elsewhere(table, names, capability):
    """The facts about each kernel of each named call."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", __name__, table, str(capability), *names]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def main(table, capability, *names):
    from tests.compile.hazards import hopper_facts
    from tilewise._tools.inspect.offline import kernels_behind

    def facts(kernel):
        on_hopper = kernel.src.fn.is_gluon() and "wgmma" in kernel.asm["ptx"]
        return {"name": kernel.name, "shared": kernel.metadata.shared} | (hopper_facts(kernel) if on_hopper else {})

    calls = {"hopper": HOPPER, "portable": PORTABLE}[table]
    print(json.dumps({name: [*map(facts, kernels_behind(calls[name], int(capability)))] for name in names}))


if __name__ == "__main__":
    main(*sys.argv[1:])
