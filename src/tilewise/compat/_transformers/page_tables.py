"""Turns a step's slots into the block tables that `cached_attention` reads. Nothing here waits for the device."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.compat._transformers.paged_cache import LayerCache, Step


class Tables(NamedTuple):
    """A ring's table has pages of one token, since its oldest key may lie anywhere in a page."""

    block_table: Tensor
    lengths: Tensor
    write_slots: Tensor
    left_padding: Tensor | None = None


class _Shared(NamedTuple):
    q_offsets: Tensor
    tables: Tables
    layers_served: set[int]


_shared: weakref.WeakKeyDictionary[Any, dict[int, _Shared]] = weakref.WeakKeyDictionary()


def tables_for(cache: Any, layer_index: int, layer: LayerCache, step: Step) -> Tables:
    """A group's first layer makes them for the rest."""
    groups = _shared.setdefault(cache, {})
    last = groups.get(layer.group)
    # A CUDA graph is captured in a second pass over the same inputs, and must hold the making of the tables.
    if last is None or last.q_offsets is not step.q_offsets or layer_index in last.layers_served:
        last = groups[layer.group] = _Shared(step.q_offsets, _make(layer, step), set())
    last.layers_served.add(layer_index)
    return last.tables


def _make(layer: LayerCache, step: Step) -> Tables:
    if step.block_table is not None:
        return _given(step.block_table, step, layer.page_size)
    if layer.window is None:
        return _whole_pages(step, layer.page_size)
    return _ring_with_new_key(step, layer.window) if step.decodes else _ring_before_writing(step, layer.window)


def _given(block_table: Tensor, step: Step, page_size: int) -> Tables:
    lengths = step.k_offsets.diff()
    newest = (lengths - 1).clamp(min=0).long()
    pages = block_table.gather(1, (newest // page_size)[:, None])[:, 0].long()
    return Tables(block_table, lengths, (pages * page_size + newest % page_size).where(lengths > 0, -1))


def _whole_pages(step: Step, page_size: int) -> Tables:
    width = _rounded_up(-(-step.most_keys // page_size))
    first_slots = _slots_from(step, step.k_offsets[:-1], width, page_size)
    return Tables((first_slots // page_size).int(), step.k_offsets.diff(), step.write_slots)


def _ring_with_new_key(step: Step, window: int) -> Tables:
    """One new token overwrites only the key that has just left its window."""
    lengths = step.k_offsets.diff()
    slots = _slots_from(step, step.k_offsets[:-1], min(_rounded_up(step.most_keys), window))
    slots.scatter_(1, (lengths - 1).clamp(min=0).long()[:, None], step.write_slots[:, None])
    return Tables(slots.int(), lengths, step.write_slots)


def _ring_before_writing(step: Step, window: int) -> Tables:
    """The old keys alone. They end at the table's last column, so that every row is full."""
    width = min(_rounded_up(step.most_keys), window)
    old = step.k_offsets.diff() - step.q_offsets.diff()
    slots = _slots_from(step, step.k_offsets[:-1] + old - width, width)
    return Tables(slots.int(), torch.full_like(old, width), step.write_slots, width - old)


def _slots_from(step: Step, firsts: Tensor, count: int, stride: int = 1) -> Tensor:
    """The entries that lie outside a sequence hold other sequences' slots, which its length keeps unread."""
    places = firsts[:, None] + torch.arange(0, count * stride, stride, dtype=torch.int32, device=firsts.device)
    return step.read_slots[places.clamp_(0, len(step.read_slots) - 1)]


def _rounded_up(count: int) -> int:
    """To a power of two, since each width of table has a plan of its own."""
    return 1 << (count - 1).bit_length()
