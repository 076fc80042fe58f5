"""tilewise, as an engine would call it. Its pages and packed queries lie in memory as the peers' do."""

import functools
from typing import Any

import torch
from torch import Tensor

import tilewise
from tilewise._tools.bench.contenders.call import HEADS_FIRST, PACKED, TOKENS_FIRST, Call
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.pages import Pages
from tilewise._tools.bench.workloads import LATENT_V_DIM
from tilewise.compat._latent_cache import attend_to_pages


def serving(inputs: Inputs, **options: Any) -> Call:
    workload, q, layout = inputs.workload, inputs.q, HEADS_FIRST
    options["causal"] = workload.causal
    options |= {name: x for name, x in (("indices", inputs.indices), ("parents", inputs.parents)) if x is not None}
    if workload.call == "cached":
        options["cache_lengths"] = inputs.lengths
    if workload.query_lengths:
        q, layout, options["q_offsets"] = PACKED.to_own(q), PACKED, inputs.q_offsets
    elif workload.latent:
        q = TOKENS_FIRST.from_own(TOKENS_FIRST.to_own(q))

    function: Any = tilewise.cached_attention if workload.call == "cached" else tilewise.attention
    if workload.latent and workload.fp8_cache:
        function, caches = _on_fp8_latent_tokens, [inputs.fp8_latent_tokens]
    elif workload.latent:
        function, caches = functools.partial(_on_latent_cache, function), [inputs.k]
    elif workload.fp8_cache:
        (k, options["k_scale"]), (v, options["v_scale"]) = inputs.fp8_cache
        caches = [k, v]
    else:
        caches = [inputs.k, inputs.v]
    if workload.page_size:
        pages = Pages(inputs, workload.page_size)
        caches, options["block_table"] = [pages.holding(x).transpose(1, 2) for x in caches], pages.table
    return Call(functools.partial(function, **options), (q, *caches), layout, fp8=workload.fp8_cache)


def _on_latent_cache(function: Any, q: Tensor, cache: Tensor, **options: Any) -> Tensor:
    return function(q, cache, cache[..., :LATENT_V_DIM], **options)


def _on_fp8_latent_tokens(q: Tensor, tokens: Tensor, cache_lengths: Tensor, **options: Any) -> Tensor:
    return attend_to_pages(q, tokens.view(torch.float8_e4m3fn), LATENT_V_DIM, cache_lengths, None, **options)[0]
