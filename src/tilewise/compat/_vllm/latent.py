"""The backend of models with latent attention. vLLM decodes on the latent cache, and prefills on widened heads."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend

from tilewise import cached_attention, varlen_attention, write_cache
from tilewise.compat._vllm import NAME, member_of
from tilewise.compat._vllm.abilities import DTYPES, PLAIN_CACHES, Abilities, has_kernels
from tilewise.compat._vllm.caches import FP8_CACHES
from tilewise.compat._vllm.steps import StepSchedule


class LatentStepBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.UNIFORM

    def build(self, *arguments: Any, **keywords: Any) -> MLACommonMetadata:
        metadata = super().build(*arguments, **keywords)
        metadata.tilewise_schedule = StepSchedule()
        return metadata


class LatentLayer(MLACommonImpl):
    supports_pcp = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.supports_quant_query_input = False
        # vLLM picks the prefill apart, just after it has made this. A user who names none gets ours.
        config = get_current_vllm_config().attention_config
        config.mla_prefill_backend = config.mla_prefill_backend or member_of("latent prefill")

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if not kv_cache.numel():
            return
        slots, cache, scale = slot_mapping.flatten(), kv_cache[:, None], None
        if kv_cache_dtype in FP8_CACHES:
            cache, scale = cache.view(FP8_CACHES[kv_cache_dtype]), k_scale
        latent, latent_cache = kv_c_normed[: len(slots), None], cache[..., : self.kv_lora_rank]
        if self.qk_rope_head_dim:
            # The rotary columns go as the values, so that one launch writes both parts of a key.
            rotary, rotary_cache = k_pe[: len(slots)], cache[..., self.kv_lora_rank :]
            write_cache(latent, rotary, latent_cache, rotary_cache, slots, k_scale=scale, v_scale=scale)
        else:
            write_cache(latent, None, latent_cache, None, slots, k_scale=scale)

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: MLACommonMetadata,
        layer: Any,
    ) -> tuple[Tensor, None]:
        step, cache = attn_metadata.decode, kv_c_and_k_pe_cache[:, None]
        tokens = torch.cat(q, -1) if isinstance(q, tuple) else q
        scale = layer._k_scale if self.kv_cache_dtype in FP8_CACHES else None
        with attn_metadata.tilewise_schedule.for_layer(self):
            out = cached_attention(
                tokens.unflatten(0, (len(step.seq_lens), -1)).transpose(1, 2),
                cache,
                cache[..., : self.kv_lora_rank],
                step.seq_lens,
                block_table=step.block_table,
                scale=self.scale,
                k_scale=scale,
                v_scale=scale,
            )
        return out.transpose(1, 2).flatten(0, 1), None


class LatentBackend(Abilities, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = [*PLAIN_CACHES, "fp8", "fp8_e4m3"]

    @staticmethod
    def get_impl_cls() -> type[LatentLayer]:
        return LatentLayer

    @staticmethod
    def get_builder_cls() -> type[LatentStepBuilder]:
        return LatentStepBuilder


class LatentPrefill(MLAPrefillBackend):
    supported_dtypes: ClassVar = DTYPES

    @staticmethod
    def get_name() -> str:
        return NAME

    @classmethod
    def supports_compute_capability(cls, device_capability: DeviceCapability | None) -> bool:
        return device_capability is None or has_kernels(device_capability)

    def supports_out(self) -> bool:
        return True

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise NotImplementedError("output_scale is given, but tilewise writes no quantised output; turn off fusion")
        offsets = self._prefill_metadata.query_start_loc
        return varlen_attention(q, k, v, offsets, causal=True, scale=self.scale, return_lse=return_softmax_lse, out=out)

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        offsets = chunk.query_start_loc, chunk.cu_seq_lens
        return varlen_attention(q, k, v, *offsets, scale=self.scale, return_lse=True, out=out)
