"""Runs a call over the axis that `vmap` maps: folded into the batch, or once for each entry."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from tilewise._ops.fields import NAMES, full_rank
from tilewise._problem import Saved, Tensors

Axes = Sequence[int | None]


def entry_by_entry(call: Callable[..., Any], entries: int, axes: Any, arguments: Sequence[Any]) -> tuple[Any, int]:
    """The stacked results, and their mapped axis."""

    def run(entry: int) -> Any:
        return call(*tree_map(lambda x, axis: _entry_of(x, axis, entry), tuple(arguments), tuple(axes)))

    # Without entries, one made-up entry gives the shapes.
    results = [run(entry) for entry in range(max(entries, 1))]
    return tree_map(lambda *parts: None if parts[0] is None else torch.stack(parts)[:entries], *results), 0


def _entry_of(x: Any, axis: int | None, entry: int) -> Any:
    if axis is None:
        return x
    return x.select(axis, entry) if x.shape[axis] else x.new_zeros(x.shape[:axis] + x.shape[axis + 1 :])


class Folding:
    """Joins the mapped axis and the batch of a dense call. `axes` has each field's mapped axis, or None."""

    def __init__(self, tensors: Tensors, axes: Axes, entries: int, bias_gradient: bool = False) -> None:
        self._entries, self._bias_gradient = entries, bias_gradient
        given = zip(NAMES, tensors, axes, strict=False)
        self._fields = {name: (x, axis) for name, x, axis in given if isinstance(x, Tensor)}
        self._has_functions = tensors.captured is not None
        self._batch = self._mapped_first(*self._fields["q"]).shape[1]

    def is_possible(self) -> bool:
        """Functions and dropout read the batch index, sinks have none, and a broadcast mask must stay small."""
        if self._has_functions:
            return False
        for name, (x, axis) in self._fields.items():
            if name == "sinks" and axis is None:
                continue
            if name == "sinks" or full_rank(name, x.ndim) is None:
                return False
            if self._stays(name):
                continue
            own_batch = self._by_entry(name).shape[1]
            if name in ("q", "k", "v"):
                fits = own_batch == self._batch
            elif name in ("mask", "bias"):
                fits = own_batch == self._batch and (axis is not None or own_batch == 1)
            else:
                fits = own_batch in (1, self._batch)
            if not fits or self._by_entry(name).ndim > 5:
                return False
        return True

    def tensors(self) -> Tensors:
        folded: dict[str, Any] = {}
        for name, (x, _) in self._fields.items():
            folded[name] = x if self._stays(name) else self._joined(self._by_entry(name))
        return Tensors(**folded)

    def saved(self, saved: Saved, axes: Axes) -> Saved:
        def joined(x: Any, axis: int | None) -> Any:
            return None if x is None else self._joined(self._mapped_first(x, axis))

        stats = self._mapped_first(saved.stats, axes[1]).transpose(0, 1).flatten(1, 2)
        return Saved(joined(saved.out, axes[0]), stats, joined(saved.d_out, axes[2]), joined(saved.d_lse, axes[3]))

    def parted(self, result: Tensor, batch_axis: int = 0) -> Tensor:
        """A result with the mapped axis first."""
        return result.unflatten(batch_axis, (self._entries, self._batch)).movedim(batch_axis, 0)

    def like_bias(self, d_bias: Tensor) -> Tensor:
        return d_bias.reshape(self._mapped_first(*self._fields["bias"]).shape)

    def _stays(self, name: str) -> bool:
        """Whether a tensor broadcasts over the joined batch as it is."""
        if self._fields[name][1] is not None or name in ("q", "k", "v") or (name == "bias" and self._bias_gradient):
            return False
        return self._by_entry(name).shape[1] == 1

    def _by_entry(self, name: str) -> Tensor:
        """(entries, batch or 1, heads or 1, ...)."""
        x = self._mapped_first(*self._fields[name])
        rank = full_rank(name, x.ndim - 1)
        assert rank is not None
        return x[(slice(None), *[None] * (rank + 1 - x.ndim))]

    def _mapped_first(self, x: Tensor, axis: int | None) -> Tensor:
        return x.expand(self._entries, *x.shape) if axis is None else x.movedim(axis, 0)

    def _joined(self, x: Tensor) -> Tensor:
        return x.expand(self._entries, self._batch, *x.shape[2:]).flatten(0, 1)
