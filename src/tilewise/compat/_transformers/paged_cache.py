"""Finds a layer's part of continuous batching's cache, and of a step's inputs, in each release's layout."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

FULL, SLIDING = "full_attention", "sliding_attention"


class LayerCache(NamedTuple):
    """`k` and `v` are views, (pages, kv_heads, page size, dim). The layers of one `group` share their slots.

    With a `window`, a sequence's slots are a ring of that many, in which a new token overwrites the oldest.
    """

    k: Tensor
    v: Tensor
    group: int
    window: int | None

    @property
    def page_size(self) -> int:
        return self.k.shape[2]

    def by_slot(self) -> tuple[Tensor, Tensor]:
        """The same memory, as pages of one token."""
        k, v = (x.transpose(1, 2).flatten(0, 1)[:, :, None] for x in (self.k, self.v))
        return k, v


class Step(NamedTuple):
    """The sequences of a forward pass, as one group of layers sees them. Those that pad it have no token.

    Attributes:
        k_offsets: Counts each sequence's old keys and its new ones.
        most_keys: At least the longest count. It is fixed within a CUDA graph, as is `decodes`.
        decodes: Whether token i is the only one of sequence i.
        read_slots: The slot of each key that `k_offsets` counts, but in a ring a placeholder for a new one.
            Empty if no sequence has old keys.
        write_slots: The slot of each new token.
        block_table: Given in place of both, in some steps that decode.
    """

    q_offsets: Tensor
    k_offsets: Tensor
    most_keys: int
    decodes: bool
    read_slots: Tensor
    write_slots: Tensor
    block_table: Tensor | None


@dataclass
class Update:
    """What a model asked its cache to store, in the releases where it does so before it calls attention.

    `k` and `v` are None where the cache has done it: a latent model expands what it reads back.
    """

    cache: Any
    layer_index: int
    k: Tensor | None
    v: Tensor | None


def layer_cache(cache: Any, layer_index: int) -> LayerCache:
    if hasattr(cache, "layer_to_allocator"):
        allocator = cache.layer_to_allocator[layer_index]
        pages, group = allocator._kv_page_views[layer_index], allocator.index
    else:
        group, place = cache.layer_index_to_group_indices[layer_index]
        allocator = cache.group_cache_managers[group]
        pages = [x[place].unflatten(0, (-1, cache.block_size)) for x in (cache.key_cache, cache.value_cache)]
    k, v = (x.transpose(1, 2) for x in pages)
    return LayerCache(k, v, group, getattr(allocator, "sliding_window", None))


def caches_latents(config: Any) -> bool:
    return getattr(config, "kv_lora_rank", None) is not None


def step_of(layer: LayerCache, tokens: int, q_offsets: Tensor, k_offsets: Any, inputs: dict[str, Any]) -> Step:
    stem = "max_length" if "max_length_q" in inputs else "max_seqlen"
    most_queries, most_keys, table = inputs[f"{stem}_q"], inputs[f"{stem}_k"], inputs.get("block_table")
    if isinstance(k_offsets, dict):
        kind = FULL if layer.window is None else SLIDING
        k_offsets, most_keys = k_offsets[kind], most_keys[kind]
    decodes = most_queries == 1 and tokens == len(q_offsets) - 1
    slots = inputs["read_index"][layer.group], inputs["write_index"][layer.group]
    return Step(q_offsets, k_offsets, most_keys, decodes, *slots, None if table is None else table[layer.group])
