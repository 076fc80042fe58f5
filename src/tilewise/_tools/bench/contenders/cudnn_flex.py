"""The flex kernels of cuDNN's front end, which take a mask as the runs of keys that each query sees."""

import functools
import importlib
import os
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewise._tools.bench.contenders.call import TOKENS_FIRST, Call, refuse_if
from tilewise._tools.bench.inputs import Inputs


def import_flex() -> ModuleType:
    """It keeps its kernels on disk only if asked before the import."""
    os.environ.setdefault("FLEX_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")
    return importlib.import_module("cudnn.flex_attention")


def flex(inputs: Inputs) -> Call:
    """Its plan of the mask is built beforehand, as the others' block mask is."""
    workload = inputs.workload
    refuse_if(not workload.pattern, "it needs a mask function")
    refuse_if(inputs.pattern.score_mod, "it takes no score function")
    refuse_if(workload.dtype == "fp32", "it has no fp32")
    module, tensors = import_flex(), tuple(map(TOKENS_FIRST.to_own, (inputs.q, inputs.k, inputs.v)))
    plan = module.create_mask_plan(_run_edges(inputs), *tensors, build_backward=workload.step != "forward")
    return Call(functools.partial(module.flex_attn_func, mask_plan=plan), tensors, TOKENS_FIRST)


def _run_edges(inputs: Inputs) -> Tensor:
    """(heads or 1, edges, all queries). A query with the edges a, b, c sees the keys in [0, a) and [b, c)."""
    keys, by_head = inputs.workload.keys, []
    places = torch.arange(keys + 1, dtype=torch.int32, device=inputs.device)
    for head in range(inputs.mask_heads):
        seen = inputs.seen_by(head)
        changes = pad(seen, (1, 0), value=True) != pad(seen, (0, 1), value=False)
        by_head.append(torch.where(changes, places, keys).topk(int(changes.sum(1).max()), largest=False).values)
    most = max(edges.shape[1] for edges in by_head)
    padded = torch.stack([pad(edges, (0, most - edges.shape[1]), value=keys) for edges in by_head])
    return padded.mT.repeat(1, 1, inputs.workload.batch)
