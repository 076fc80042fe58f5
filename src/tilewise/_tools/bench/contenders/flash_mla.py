"""FlashMLA, from the `sgl-flash-mla` package, in which Hopper's kernels are the legacy ones."""

import importlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tilewise._tools.bench.contenders.call import PACKED, TOKENS_FIRST, Call, refuse_if
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.pages import Pages

_PAGE_SIZE = 64


def import_flash_mla() -> ModuleType:
    return importlib.import_module("flash_mla")


def flash_mla(inputs: Inputs) -> Call:
    workload = inputs.workload
    refuse_if(not workload.latent or workload.kv_heads > 1, "it needs a latent cache with one KV head")
    refuse_if(workload.tree or workload.query_lengths, "it takes no tree or packed queries")
    return _decode(inputs) if workload.call == "cached" else _top_k_prefill(inputs)


def _decode(inputs: Inputs) -> Call:
    workload, module = inputs.workload, import_flash_mla()
    refuse_if(workload.page_size not in (None, _PAGE_SIZE), f"its pages hold {_PAGE_SIZE} tokens")
    refuse_if(workload.fp8_cache != bool(workload.top_k), "it decodes top-k only from FP8 tokens, and those only so")
    pages = Pages(inputs, _PAGE_SIZE)
    options: dict[str, Any]
    if inputs.indices is None:
        cache, options = inputs.k, {"block_table": pages.table, "cache_seqlens": inputs.lengths}
    else:
        slots = torch.stack([pages.slots(sequence, chosen[0]) for sequence, chosen in enumerate(inputs.indices)])
        cache, options = inputs.fp8_latent_tokens, {"block_table": None, "cache_seqlens": None, "indices": slots}
    # The first call fills the schedule, and the timed ones reuse it, as a step's layers do.
    schedule, _ = module.get_mla_metadata()

    def attend(q: Tensor, cache: Tensor) -> Tensor:
        out, _ = module.flash_mla_with_kvcache(
            q,
            cache,
            head_dim_v=workload.v_dim,
            tile_scheduler_metadata=schedule,
            causal=workload.hides_future,
            is_fp8_kvcache=workload.fp8_cache,
            use_legacy=True,
            **options,
        )
        return out

    return Call(attend, (TOKENS_FIRST.to_own(inputs.q), pages.holding(cache)), TOKENS_FIRST, fp8=workload.fp8_cache)


def _top_k_prefill(inputs: Inputs) -> Call:
    workload, module = inputs.workload, import_flash_mla()
    refuse_if(inputs.indices is None or workload.batch > 1, "without a cache it takes one sequence, with indices")
    assert inputs.indices is not None
    indices, scale = PACKED.to_own(inputs.indices), workload.dim**-0.5

    def attend(q: Tensor, k: Tensor) -> Tensor:
        # False spares it the row statistics, which ours is not asked for either.
        results = module.flash_mla_sparse_fwd(
            q, k, indices, scale, workload.v_dim, use_legacy=True, return_log2_lse=False
        )
        return results[0]

    return Call(attend, (PACKED.to_own(inputs.q), PACKED.to_own(inputs.k)), PACKED)
