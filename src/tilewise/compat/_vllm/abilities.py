"""What both of the backends declare, so that vLLM refuses the rest at start-up."""

from typing import Any, ClassVar

import torch
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from tilewise.compat._vllm import NAME

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
PLAIN_CACHES = ["auto", "float16", "bfloat16"]


def has_kernels(capability: DeviceCapability) -> bool:
    """Any other GPU would get the `torch` backend, which no CUDA graph can hold."""
    return torch.version.hip is None and capability >= DeviceCapability(8, 0)


class Abilities(AttentionBackend):
    supported_dtypes: ClassVar = DTYPES

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        # Other pages would leave the Hopper kernel.
        return [MultipleOf(8)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return has_kernels(capability)

    @classmethod
    def supports_combination(
        cls,
        head_size: int,
        dtype: torch.dtype,
        kv_cache_dtype: str | None,
        block_size: int | None,
        use_mla: bool,
        has_sink: bool,
        use_sparse: bool,
        use_mm_prefix: bool,
        device_capability: DeviceCapability,
    ) -> str | None:
        cache = kv_cache_dtype or "auto"
        if cache.startswith("fp8") and device_capability < DeviceCapability(8, 9):
            return f"kv_cache_dtype={cache!r} needs a GPU from sm_89 on; use 'auto'"
        if cache in PLAIN_CACHES and cache != "auto" and getattr(torch, cache) != dtype:
            return f"kv_cache_dtype={cache!r} differs from the model's {dtype}; use 'auto'"
        return None
