"""A compiled append to caches that are views of one pool does what an eager one does."""

import pytest
import torch

import tilewise
from tests.support.backends import AUTOMATIC
from tests.support.caches import rotary_tables
from tests.support.memory import assert_same_bits


def _step(tokens, k_cache, v_cache):
    q, k, v, lengths, rotary = tokens
    return tilewise.cached_attention(q, k_cache, v_cache, lengths, k=k, v=v, rotary=rotary)


def _cut_from_layer(tokens, layer):
    return _step(tokens, layer[:, 0], layer[:, 1])


def _cut_from_pool(tokens, pool, layer):
    return _cut_from_layer(tokens, pool[layer])


# The compiled function, and its caches from a pool of (layers, 2, 2, heads, slots, dim).
LAYOUTS = {
    "halves": (_step, lambda pool, layer: pool[layer].unbind(0)),
    "interleaved": (_step, lambda pool, layer: pool[layer].unbind(1)),
    "layer": (_cut_from_layer, lambda pool, layer: [pool[layer]]),
    "pool": (_cut_from_pool, lambda pool, layer: [pool, layer]),
}


@pytest.mark.parametrize(
    ("layout", "compiler", "dynamic"),
    [
        ("halves", "inductor", None),
        ("halves", "inductor", True),
        ("interleaved", "inductor", None),
        ("pool", "inductor", None),
        ("layer", "aot_eager", None),
    ],
)
def test_one_compiled_step_serves_every_layer(layout, compiler, dynamic):
    step, caches = LAYOUTS[layout]
    torch.compiler.reset()
    options = {"compile_threads": 1} if compiler == "inductor" else None
    compiled = torch.compile(step, backend=compiler, fullgraph=True, dynamic=dynamic, options=options)
    pool = AUTOMATIC.normal(3, 2, 2, 2, 16, 64)
    eager_pool = pool.clone()
    for layer in range(3):
        tokens = (*AUTOMATIC.qkv(1, batch=2), AUTOMATIC.indices([5, 9]), rotary_tables(16, 32, pool.device))
        with torch.compiler.set_stance("fail_on_recompile" if layer == 2 and layout != "interleaved" else "default"):
            found = compiled(tokens, *caches(pool, layer))
        assert_same_bits(found, step(tokens, *caches(eager_pool, layer)))
        assert_same_bits(pool, eager_pool)


def test_a_latent_cache_is_its_own_values():
    def step(q, k, cache):
        return tilewise.cached_attention(q, cache, cache[..., :512], 5, k=k, v=k[..., :512])

    (q, k, _), pool = AUTOMATIC.qkv(1, kv_heads=1, dim=576), AUTOMATIC.normal(2, 1, 1, 16, 576)
    eager_pool = pool.clone()
    assert_same_bits(torch.compile(step, fullgraph=True)(q, k, pool[1]), step(q, k, eager_pool[1]))
    assert_same_bits(pool, eager_pool)


class _Layer(torch.nn.Module):
    def forward(self, tokens, layer):
        return _cut_from_layer(tokens, layer)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_step(strict):
    layer = AUTOMATIC.normal(2, 2, 2, 16, 64)
    tokens, eager_layer = (*AUTOMATIC.qkv(1, batch=2), AUTOMATIC.indices([5, 9]), None), layer.clone()
    program = torch.export.export(_Layer(), (tokens, layer.clone()), strict=strict).module()
    assert_same_bits(program(tokens, layer), _cut_from_layer(tokens, eager_layer))
    assert_same_bits(layer, eager_layer)
