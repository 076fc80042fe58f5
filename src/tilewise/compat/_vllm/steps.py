"""What the engine tells the layers about one step."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, CommonAttentionMetadata

from tilewise import SharedSchedule


class StepSchedule:
    """Shared by a step's layers. One that comes a second time starts another pass, or another graph's capture."""

    def __init__(self) -> None:
        self._shared, self._served = SharedSchedule(), set[int]()

    def for_layer(self, layer: object) -> SharedSchedule:
        if id(layer) in self._served:
            self._shared, self._served = SharedSchedule(), set()
        self._served.add(id(layer))
        return self._shared


@dataclass
class Step:
    """The tensors are the engine's own buffers, which it refills before it replays a graph.

    vLLM's wrappers for cross and chunked attention set fields of this, so it has vLLM's names and no slots.
    """

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    schedule: StepSchedule = field(default_factory=StepSchedule)

    def token_by_token(self) -> tuple[Tensor, Tensor]:
        """Each token's sequence, and the count of keys up to its own. A token of padding has none."""
        ends = self.query_start_loc[1:]
        tokens = torch.arange(self.num_actual_tokens, dtype=torch.int32, device=ends.device)
        sequences = torch.searchsorted(ends, tokens, right=True, out_int32=True).clamp(max=len(ends) - 1)
        later_tokens = ends[sequences] - 1 - tokens
        return sequences, torch.where(later_tokens < 0, 0, self.seq_lens[sequences] - later_tokens).clamp(min=0)


class StepBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        if isinstance(common.causal, Tensor):
            raise NotImplementedError(
                "this model sets causal for each request, which tilewise does not take; "
                "use attention_backend='TRITON_ATTN'"
            )
        return Step(
            common.num_actual_tokens,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """The engine has changed the lengths in place."""
        metadata.schedule = StepSchedule()
