"""The FlashAttention-3 that vLLM serves with. It takes packed queries, and a cache of (rows, slots, kv_heads, dim)."""

import importlib
from types import ModuleType
from typing import Any

from torch import Tensor

from tilewise._tools.bench.contenders.call import TOKENS_FIRST, Call, Layout, refuse_if
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.pages import Pages


def import_fa3() -> ModuleType:
    """The import succeeds with FlashAttention-2 alone."""
    module = importlib.import_module("vllm.vllm_flash_attn")
    if not module.FA3_AVAILABLE:
        raise ImportError(module.fa_version_unsupported_reason(3))
    return module


def fa3(inputs: Inputs) -> Call:
    """Every call works out its own schedule."""
    return _call(inputs, scheduled=False)


def fa3_scheduled_ahead(inputs: Inputs) -> Call:
    """The schedule is made before anything is timed, since vLLM makes one for all of a step's layers."""
    return _call(inputs, scheduled=True)


def _call(inputs: Inputs, scheduled: bool) -> Call:
    workload, module = inputs.workload, import_fa3()
    refuse_if(workload.call != "cached", "the benchmark gives it only cached calls")
    refuse_if(workload.tree or workload.top_k, "it takes no tree or indices")
    refuse_if(workload.latent, "the benchmark gives it no latent cache")
    refuse_if(workload.dtype == "fp32", "it has no fp32")
    # A schedule holds only for a call that is told the same. With no splits named, it chooses them.
    step: dict[str, Any] = {
        "cu_seqlens_q": inputs.q_offsets,
        "max_seqlen_q": workload.queries,
        "max_seqlen_k": workload.keys,
        "causal": workload.causal,
        "window_size": (-1, -1) if workload.window is None else (workload.window, 0),
        "num_splits": 0,
    }
    options = step | {"seqused_k": inputs.lengths, "fa_version": 3}
    q, k, v = inputs.q, inputs.k, inputs.v
    if workload.fp8_cache:
        # It multiplies in FP8, so q is rounded too.
        (q, q_scale), (k, k_scale), (v, v_scale) = inputs.fp8_by_kv_head(q), *inputs.fp8_cache
        options |= {"q_descale": q_scale, "k_descale": k_scale, "v_descale": v_scale}
    as_cache = TOKENS_FIRST.to_own
    if workload.page_size:
        pages = Pages(inputs, workload.page_size)
        as_cache, options["block_table"] = pages.holding, pages.table
    if scheduled:
        options["scheduler_metadata"] = module.get_scheduler_metadata(
            batch_size=workload.batch,
            num_heads_q=workload.heads,
            num_heads_kv=workload.kv_heads,
            headdim=workload.dim,
            headdim_v=workload.v_dim,
            cache_seqlens=inputs.lengths,
            qkv_dtype=q.dtype,
            page_size=workload.page_size,
            **step,
        )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return module.flash_attn_varlen_func(q, k, v, **options)

    layout = Layout(
        lambda x: TOKENS_FIRST.to_own(x).flatten(0, 1),
        lambda x: TOKENS_FIRST.from_own(x.unflatten(0, (inputs.q.shape[0], -1))),
    )
    return Call(attend, (layout.to_own(q), as_cache(k), as_cache(v)), layout, fp8=workload.fp8_cache)
