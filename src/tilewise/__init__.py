"""Exact attention for PyTorch, written in Triton and Gluon."""

from tilewise._api.block_mask import create_block_mask
from tilewise._api.cached import cached_attention
from tilewise._api.dense import attention
from tilewise._api.explain import Explanation, explain
from tilewise._api.flex import flex_attention
from tilewise._api.fp8 import quantize_fp8
from tilewise._api.merge import merge_attention
from tilewise._api.sdpa import scaled_dot_product_attention
from tilewise._api.varlen import varlen_attention
from tilewise._api.write import write_cache
from tilewise._schedules import SharedSchedule
from tilewise.compat import _flash_registry
from tilewise.compat._replace_sdpa import replace_sdpa

_flash_registry.register()

__version__ = "0.1.0"

__all__ = [
    "Explanation",
    "SharedSchedule",
    "attention",
    "cached_attention",
    "create_block_mask",
    "explain",
    "flex_attention",
    "merge_attention",
    "quantize_fp8",
    "replace_sdpa",
    "scaled_dot_product_attention",
    "varlen_attention",
    "write_cache",
]
