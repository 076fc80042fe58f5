"""One attention layer of a decoder or an encoder."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from tilewise import cached_attention, varlen_attention, write_cache
from tilewise.compat._vllm.caches import parts_of
from tilewise.compat._vllm.steps import Step


class Layer(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT
        self.reach = None if sliding_window is None else sliding_window - 1
        self.softcap, self.sinks = logits_soft_cap or None, sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self.has_cache and kv_cache.numel():
            tokens, cache = len(slot_mapping), parts_of(kv_cache, self.kv_cache_dtype, self.head_size, layer)
            write_cache(key[:tokens], value[:tokens], slots=slot_mapping, **cache)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale is given, but tilewise writes no quantised output; turn off fusion")
        if attn_metadata is None:
            # The engine is measuring memory.
            return output.zero_()
        step, tokens = attn_metadata, attn_metadata.num_actual_tokens
        q, out, causal = query[:tokens], output[:tokens], step.causal and self.has_cache
        options: dict[str, Any] = {
            "causal": causal,
            "window": None if self.reach is None else (self.reach, 0 if causal else self.reach),
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
        }
        if not self.has_cache:
            varlen_attention(q, key[:tokens], value[:tokens], step.query_start_loc, out=out, **options)
            return output
        options |= parts_of(kv_cache, self.kv_cache_dtype, self.head_size, layer)
        options |= {"block_table": step.block_table, "batch_invariant": self.batch_invariant}
        if self.batch_invariant and causal:
            # The rest of the batch decides where a prompt is cut into chunks, and a chunk's size picks its kernel.
            # Only when every token is decoded alone do its bits not depend on that.
            rows, lengths = step.token_by_token()
            cached_attention(q[:, :, None], cache_lengths=lengths, cache_rows=rows, out=out[:, :, None], **options)
        else:
            with step.schedule.for_layer(self):
                cached_attention(q, cache_lengths=step.seq_lens, q_offsets=step.query_start_loc, out=out, **options)
        return output
