"""One layer against float64, on the engine's cache layouts and with its padding."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

from tests.support.backends import AUTOMATIC, backend  # noqa: F401
from tests.support.graphs import captured
from tests.support.memory import assert_same_bits, poisoned
from tests.support.oracle import compare
from tilewise.compat._vllm import layer as layer_module
from tilewise.compat._vllm.backend import Backend
from tilewise.compat._vllm.caches import FP8_CACHES

HEADS, KV_HEADS, DIM, PAGE, PAGES_EACH = 4, 2, 32, 16, 5
LENGTHS = (70, 9, 33)
PADDED_TOKENS = 3


class Model:
    """A layer, its cache and all the tokens of three requests. A fourth request is the engine's padding."""

    def __init__(self, on, *, cache="auto", heads_outside=True, v_dim=DIM, scales=(1.0, 1.0), **options):
        self.on = on
        self.requests = [on.packed_qkv(n, heads=HEADS, kv_heads=KV_HEADS, dim=DIM, v_dim=v_dim) for n in LENGTHS]
        self.impl = Backend.get_impl_cls()(HEADS, DIM, 0.2, KV_HEADS, kv_cache_dtype=cache, **options)
        k_scale, v_scale = (torch.tensor(scale, device=on.device) for scale in scales)
        self.layer = SimpleNamespace(_k_scale=k_scale, _v_scale=v_scale)
        dtype = on.half if cache == "auto" else torch.uint8
        sizes = {"block_size": PAGE, "num_kv_heads": KV_HEADS, "head_size": DIM, "head_size_v": v_dim}
        spec = Backend.customize_spec(AttentionSpec(**sizes, dtype=dtype, kv_quant_mode=get_kv_quant_mode(cache)))
        pages, width = 1 + 3 * PAGES_EACH, spec.state_content_size_bytes // dtype.itemsize
        self.cache = poisoned(
            (pages, KV_HEADS, PAGE, width), dtype if cache == "auto" else FP8_CACHES[cache], on.device
        )
        self.cache = self.cache.view(dtype)
        if not heads_outside:
            self.cache = self.cache.transpose(1, 2).contiguous().transpose(1, 2)
        self.table = on.indices([*(1 + torch.randperm(pages - 1)).view(3, -1).tolist(), [0] * PAGES_EACH])
        self.builder = Backend.get_builder_cls()(spec, ["layer"], None, on.device)

    def prepare(self, spans, causal=True):
        """The tokens and the metadata of a step in which each request runs from one position to another."""
        parts = [[x[start:end] for x in request] for request, (start, end) in zip(self.requests, spans, strict=True)]
        padding = [poisoned((PADDED_TOKENS, *x.shape[1:]), x.dtype, x.device) for x in parts[0]]
        tokens = [torch.cat(same) for same in zip(*parts, padding, strict=True)]
        slots = [
            int(row[p // PAGE]) * PAGE + p % PAGE
            for row, span in zip(self.table, spans, strict=False)
            for p in range(*span)
        ]
        offsets = self.on.offsets([*(end - start for start, end in spans), 0])
        common = CommonAttentionMetadata(
            query_start_loc=offsets,
            query_start_loc_cpu=offsets.cpu(),
            seq_lens=self.on.indices([*(end for _, end in spans), 0]),
            num_reqs=4,
            num_actual_tokens=len(slots) + 1,
            max_query_len=max(LENGTHS),
            max_seq_len=max(LENGTHS),
            block_table_tensor=self.table,
            slot_mapping=self.on.indices([*slots, -1]).long(),
            causal=causal,
        )
        return tokens, self.builder.build(0, common)

    def run(self, tokens, step):
        q, k, v = tokens
        out = poisoned((len(q), HEADS, v.shape[2]), q.dtype, q.device)
        self.impl.do_kv_cache_update(self.layer, k, v, self.cache, step.slot_mapping)
        self.impl.forward(self.layer, q, k, v, self.cache, step, out)
        return out

    def step(self, spans, causal=True):
        out = self.run(*self.prepare(spans, causal))
        return out.split([*(end - start for start, end in spans), PADDED_TOKENS])[:3]

    def check(self, outs, spans, stored=lambda name, x: x, **options):
        for out, (q, k, v), (start, end) in zip(outs, self.requests, spans, strict=True):
            dense = [x.transpose(0, 1)[None] for x in (out, q[start:end], stored("k", k[:end]), stored("v", v[:end]))]
            compare({"out": dense[0]}, *dense[1:], scale=0.2, **options)


FIRST, SECOND = [(0, 50), (0, 8), (0, 30)], [(50, 70), (8, 9), (30, 33)]


@pytest.fixture
def on(backend, monkeypatch):  # noqa: F811
    for call in ("cached_attention", "varlen_attention"):
        monkeypatch.setattr(layer_module, call, getattr(backend, call))
    return backend


@pytest.mark.parametrize(("heads_outside", "causal", "v_dim"), [(True, True, DIM), (False, False, 16)])
def test_every_score_option(on, heads_outside, causal, v_dim):
    slopes, sinks = torch.rand(HEADS, device=on.device) / 8, on.normal(HEADS)
    options = {"sliding_window": 6, "logits_soft_cap": 2.0, "alibi_slopes": slopes, "sinks": sinks}
    model = Model(on, heads_outside=heads_outside, v_dim=v_dim, **options)
    meaning = {"causal": causal, "window": (5, 5), "softcap": 2.0, "alibi_slopes": slopes, "sinks": sinks}
    model.check(model.step(FIRST, causal), FIRST, **meaning)
    # The engine points the pages behind a window at its null page.
    model.table[0, :2] = 0
    model.check(model.step(SECOND, causal), SECOND, **meaning)


@pytest.mark.parametrize("kind", ["encoder", "encoder_only"])
def test_an_encoder_sees_both_ways_and_writes_nothing(on, kind):
    model = Model(on, attn_type=kind, sliding_window=6)
    before = model.cache.clone()
    model.check(model.step(FIRST), FIRST, window=(5, 5))
    assert_same_bits(model.cache, before)


@pytest.mark.parametrize("cache", FP8_CACHES)
def test_fp8_caches(cache):
    AUTOMATIC.require("fp8 cache")
    model = Model(AUTOMATIC, cache=cache, heads_outside=False, scales=([0.5, 0.03125], 0.25))

    def stored(name, x):
        scale = getattr(model.layer, f"_{name}_scale").reshape(-1, 1)
        if cache == "fp8_per_token_head":
            scale = x.float().abs().amax(2, keepdim=True) * (1 / torch.finfo(FP8_CACHES[cache]).max)
        return (x.float() / scale).to(FP8_CACHES[cache]).double() * scale

    for spans in (FIRST, SECOND):
        model.check(model.step(spans), spans, stored, causal=True)


def test_batch_invariance_holds_wherever_a_prompt_is_cut(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    model, whole = Model(AUTOMATIC, sliding_window=40), [(0, length) for length in LENGTHS]
    wanted = model.step(whole)
    model.check(wanted, whole, causal=True, window=(39, 0))
    for first, second, one in zip(model.step(FIRST), model.step(SECOND), wanted, strict=True):
        assert_same_bits(torch.cat([first, second]), one)


@pytest.mark.gpu
@pytest.mark.parametrize("invariant", ["0", "1"])
def test_one_graph_serves_any_mix_of_chunks_and_decodes(monkeypatch, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    model, even = Model(AUTOMATIC), [(0, 8)] * 3
    model.step(FIRST)
    tokens, step = model.prepare(even)
    graph, out = captured(functools.partial(model.run, tokens, step))
    new_tokens, new_step = model.prepare(SECOND)
    for old, new in zip(tokens, new_tokens, strict=True):
        old.copy_(new)
    for name in ("query_start_loc", "seq_lens", "slot_mapping"):
        getattr(step, name).copy_(getattr(new_step, name))
    graph.replay()
    model.check(out.split([20, 1, 3, PADDED_TOKENS])[:3], SECOND, causal=True)


@pytest.mark.parametrize("same_layer", [True, False])
def test_lengths_that_change_in_place_get_a_new_schedule(on, same_layer):
    """A drafting engine uses one step several times, and either runs a layer again or tells the builder."""
    model = Model(on)
    model.step(FIRST)
    (tokens, step), (new_tokens, new_step) = (model.prepare([(n, n + 1) for n in (at, 7, 29)]) for at in (9, 50))
    model.run(tokens, step)
    for name in ("seq_lens", "slot_mapping"):
        getattr(step, name).copy_(getattr(new_step, name))
    earlier = model.impl
    if not same_layer:
        model.impl = copy.copy(earlier)
        model.builder.update_draft_decode_metadata(step)
    model.check(
        model.run(new_tokens, step).split([1, 1, 1, PADDED_TOKENS])[:3], [(50, 51), (7, 8), (29, 30)], causal=True
    )


def test_causal_for_each_request_is_refused():
    with pytest.raises(NotImplementedError, match="causal for each request"):
        Model(AUTOMATIC).prepare(FIRST, causal=torch.ones(4, dtype=torch.bool))
