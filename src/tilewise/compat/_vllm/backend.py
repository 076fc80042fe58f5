"""The backend of every model without latent attention."""

import dataclasses
from typing import Any, ClassVar

from tilewise._problem import MAX_HEAD_DIM
from tilewise.compat._vllm.abilities import PLAIN_CACHES, Abilities
from tilewise.compat._vllm.caches import FP8_CACHES, SCALE_BYTES
from tilewise.compat._vllm.layer import Layer
from tilewise.compat._vllm.steps import StepBuilder


class Backend(Abilities):
    supported_kv_cache_dtypes: ClassVar = [*PLAIN_CACHES, *FP8_CACHES]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type[Layer]:
        return Layer

    @staticmethod
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """A page then holds a whole block of keys, and prompts are read by TMA."""
        return max(default_block_size, 64)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if not spec.kv_quant_mode.is_per_token_head:
            return spec
        return dataclasses.replace(spec, state_content_bytes=spec.head_size + spec.head_size_v + SCALE_BYTES)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return max(head_size, head_size_v) <= MAX_HEAD_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in ("decoder", "encoder", "encoder_only", "encoder_decoder")

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True
