"""The seeded tensors of a workload, which every contender gets."""

import functools
import itertools
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tilewise import create_block_mask, quantize_fp8
from tilewise._tools.bench.patterns import PATTERNS, Pattern, Setting
from tilewise._tools.bench.workloads import DROPOUT_P, DTYPES, LATENT_V_DIM, Workload

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_COLUMNS_PER_SCALE = 128


class Inputs:
    """Standard normal tensors in (batch, heads, seq, dim). Packed sequences lie end to end in a batch of one."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload, self.device = workload, device
        self._generator = torch.Generator(device).manual_seed(0)
        batch, queries, keys = workload.batch, workload.queries, workload.keys
        self.starts = list(itertools.accumulate(workload.key_counts, initial=0))
        self.q_starts = list(itertools.accumulate(workload.query_counts, initial=0))
        self._packed = workload.call == "packed" or bool(workload.query_lengths)
        if self._packed:
            batch, queries, keys = 1, self.q_starts[-1], self.starts[-1]

        self.q = self._normal(batch, workload.heads, queries, workload.dim)
        self.k = self._normal(batch, workload.kv_heads, keys, workload.dim)
        self.v = self.k[..., :LATENT_V_DIM] if workload.latent else self._normal(*self.k.shape[:3], workload.v_dim)
        self.lengths = torch.tensor(workload.key_counts, dtype=torch.int32, device=device)
        self.offsets = torch.tensor(self.starts, dtype=torch.int32, device=device)
        self.q_offsets = torch.tensor(self.q_starts, dtype=torch.int32, device=device)
        self.indices = self._chosen_keys(workload.top_k) if workload.top_k else None
        self.parents: Tensor | None = None
        if workload.tree:
            self.parents = ((torch.arange(queries, dtype=torch.int32, device=device) - 1) // 2).repeat(batch, 1)
        self.bias = self._normal(1, workload.heads, queries, keys) if workload.option == "bias" else None
        self.mask: Tensor | None = None
        if workload.option == "mask":
            self.mask = torch.arange(keys, device=device) < self.lengths[:, None, None, None]
        self.dropout_p = DROPOUT_P if workload.option == "dropout" else 0.0

    @functools.cached_property
    def d_out(self) -> Tensor:
        return self._normal(*self.q.shape[:3], self.workload.v_dim)

    @functools.cached_property
    def fp8(self) -> list[tuple[Tensor, Tensor]]:
        """q, k and v in e4m3, each with a scale for every head, which is what FlashAttention-3 takes too."""
        return [quantize_fp8(x, per="head") for x in (self.q, self.k, self.v)]

    @functools.cached_property
    def fp8_cache(self) -> list[tuple[Tensor, Tensor]]:
        """k and v in e4m3, each with scales of shape (sequences, kv_heads)."""
        return [self.fp8_by_kv_head(x) for x in (self.k, self.v)]

    def fp8_by_kv_head(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The query heads of a group share a scale."""
        rounded, scales = quantize_fp8(x.view(x.shape[0], self.workload.kv_heads, -1, x.shape[3]), per="head")
        return rounded.reshape(x.shape), scales.expand(self.workload.batch, -1).contiguous()

    @functools.cached_property
    def fp8_latent_tokens(self) -> Tensor:
        """k as the bytes of FlashMLA's tokens: the values in e4m3, their float32 scales, and the rest of the key."""
        runs = self.v.float().unflatten(3, (-1, _COLUMNS_PER_SCALE))
        # Powers of two, which lose nothing in a kernel that applies them in bf16.
        scales = 2 ** (runs.abs().amax(4) / torch.finfo(torch.float8_e4m3fn).max).log2().ceil()
        values = (runs / scales[..., None]).flatten(3).to(torch.float8_e4m3fn)
        return torch.cat([x.view(torch.uint8) for x in (values, scales, self.k[..., LATENT_V_DIM:].bfloat16())], 3)

    @functools.cached_property
    def pattern(self) -> Pattern:
        assert self.workload.pattern is not None
        return PATTERNS[self.workload.pattern](Setting(self.workload.heads, self.workload.keys, self.device))

    @property
    def mask_heads(self) -> int:
        return self.workload.heads if self.pattern.by_head else 1

    @functools.cached_property
    def block_mask(self) -> "BlockMask":
        """The peers get it too. torch would build the same one from a value for every score of every head."""
        length = self.workload.keys
        return create_block_mask(self.pattern.mask_mod, None, self.mask_heads, length, length, self.device)

    def positions(self, batch: int, head: int | list[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The indices that the pattern's functions take, which broadcast to (queries, keys) after any heads."""
        tokens = torch.arange(self.workload.keys, device=self.device)
        return tokens.new_tensor(batch), tokens.new_tensor(head)[..., None, None], tokens[:, None], tokens

    def seen_by(self, head: int) -> Tensor:
        """Which keys each query sees under the pattern. All heads at once would take 24 bytes a score in indices."""
        return self.pattern.mask_mod(*self.positions(0, head))

    def visible_scores(self) -> int:
        seen = sum(int(self.seen_by(head).count_nonzero()) for head in range(self.mask_heads))
        return seen * self.workload.batch * self.workload.heads // self.mask_heads

    def span(self, sequence: int) -> tuple[int, slice, slice]:
        """Where a sequence lies: its place in the batch, its queries and its keys."""
        if self._packed:
            return 0, slice(*self.q_starts[sequence : sequence + 2]), slice(*self.starts[sequence : sequence + 2])
        keys = self.workload.key_counts[sequence] if self.workload.call == "cached" else self.workload.keys
        return sequence, slice(0, self.workload.queries), slice(0, keys)

    def _chosen_keys(self, count: int) -> Tensor:
        """(batch, kv_heads, queries, count): distinct positions in no order, as a model's indexer gives them."""
        shape = (*self.k.shape[:2], self.workload.queries, self.workload.keys)
        return torch.rand(shape, generator=self._generator, device=self.device).topk(count).indices.int()

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=DTYPES[self.workload.dtype], device=self.device)
