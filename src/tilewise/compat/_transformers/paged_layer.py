"""A layer's attention in continuous batching. It reads the cache where it lies."""

from typing import Any

import torch
from torch import Tensor, nn

from tilewise import cached_attention, merge_attention, varlen_attention, write_cache
from tilewise.compat._transformers.page_tables import Tables, tables_for
from tilewise.compat._transformers.paged_cache import LayerCache, Step, Update, layer_cache, step_of

# The keyword under which an Update travels from the cache to the attention function.
UPDATE = "tilewise_update"
# Where the attention function does the caching, such a layer's second call would overwrite the values of its first.
_ATTENDS_TWICE = {"DiffLlamaAttention"}


def is_paged(inputs: dict[str, Any]) -> bool:
    return "write_index" in inputs


# The longest length changes from step to step, and the layers' caches are overlapping views of one tensor.
@torch.compiler.disable
def attend_paged(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: tuple[Any, Any],
    options: dict[str, Any],
    inputs: dict[str, Any],
) -> Tensor:
    """(1, heads, tokens, dim) in, (1, tokens, heads, dim) out. `inputs` are the step's other keywords."""
    update = _update_of(module, key, value, inputs)
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    if update.k is None:
        return varlen_attention(q, k, v, *offsets, causal=True, **options)[None].contiguous()

    layer = layer_cache(update.cache, update.layer_index)
    step = step_of(layer, len(q), *offsets, inputs)
    q, k, v = (x.to(layer.k.dtype) for x in (q, k, v))
    if step.block_table is None and len(step.read_slots) == 0:
        write_cache(k, v, layer.k, layer.v, step.write_slots)
        out = varlen_attention(q, k, v, step.q_offsets, causal=True, window=_window(layer), **options)
    else:
        route = _write_then_read if layer.window is None or step.decodes else _read_then_write
        out = route(q, k, v, layer, step, tables_for(update.cache, update.layer_index, layer, step), options)
    return out[None].contiguous()


def _update_of(module: Any, key: Tensor, value: Tensor, inputs: dict[str, Any]) -> Update:
    if inputs.get("cache") is not None and type(module).__name__ not in _ATTENDS_TWICE:
        return Update(inputs["cache"], module.layer_idx, key, value)
    update: Update | None = inputs.get(UPDATE)
    if update is None or (update.k is not None and (update.k is not key or update.v is not value)):
        raise ValueError(
            f"{type(module).__name__} attends to other keys or values than it caches, so tilewise cannot read them "
            "from the paged cache; use generate, or attn_implementation='sdpa'"
        )
    return update


def _window(layer: LayerCache) -> tuple[int, int] | None:
    return None if layer.window is None else (layer.window - 1, 0)


def _write_then_read(
    q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, step: Step, tables: Tables, options: dict[str, Any]
) -> Tensor:
    write_cache(k, v, layer.k, layer.v, tables.write_slots)
    caches = (layer.k, layer.v) if layer.window is None else layer.by_slot()
    options = options | {"block_table": tables.block_table}
    out: Tensor
    if step.decodes:
        # A packed call would launch the prefill kernel too.
        out = cached_attention(q[:, :, None], *caches, tables.lengths, **options)[:, :, 0]
    else:
        out = cached_attention(q, *caches, tables.lengths, q_offsets=step.q_offsets, **options)
    return out


def _read_then_write(
    q: Tensor, k: Tensor, v: Tensor, layer: LayerCache, step: Step, tables: Tables, options: dict[str, Any]
) -> Tensor:
    """In a ring, a chunk overwrites keys that its own first queries see. So the old and the new are attended apart."""
    options = options | {"causal": True, "window": _window(layer), "return_lse": True}
    of_old: dict[str, Any] = options | {"sinks": None}
    of_old.update(block_table=tables.block_table, left_padding=tables.left_padding)
    # The rows are full, so k and v are dropped. They only put the queries after the old keys.
    old = cached_attention(q, *layer.by_slot(), tables.lengths, k=k, v=v, q_offsets=step.q_offsets, **of_old)
    new = varlen_attention(q, k, v, step.q_offsets, **options)
    write_cache(k, v, layer.k, layer.v, tables.write_slots)
    return merge_attention([old, new])[0]
