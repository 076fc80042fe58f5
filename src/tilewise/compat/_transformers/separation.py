"""Adds the bounds of packed samples to a mask function. Only a layer learns of them, so the first serves the rest."""

import torch
from torch import Tensor

from tilewise.compat._transformers import packing
from tilewise.compat._transformers.function_mask import FunctionMask, by_slot, may_remember
from tilewise.compat._transformers.patterns import MaskFunction, causal_function
from tilewise.compat._transformers.visibility import Visibility


def by_offsets(mask: FunctionMask, q_offsets: Tensor, k_offsets: Tensor, q: Tensor, k: Tensor) -> FunctionMask:
    seen, marks = mask.outline, (q_offsets, k_offsets)
    if (known := _known(seen, marks)) is not None:
        return known
    samples = packing.samples_from_offsets(packing.as_layer_counts(*marks, seen, q.device), q, k)
    return _apart(seen, marks, mask.function, mask.use_vmap, *samples)


def by_positions(mask: FunctionMask | None, seen: Visibility, positions: Tensor, device: torch.device) -> FunctionMask:
    """Without a `mask`, the rule is that of `seen`, which is causal."""
    marks = positions, positions
    if (known := _known(seen, marks)) is not None and known.device == device:
        return known
    samples = [x.to(device) for x in packing.samples_from_positions(seen, positions)]
    if mask is not None:
        return _apart(seen, marks, mask.function, mask.use_vmap, *samples)
    behind = None if seen.window is None else seen.window[0]
    padding = None if seen.key_mask is None else seen.key_mask[:, 0, 0].to(device)
    function = by_slot(causal_function(None if behind is None else behind + 1), seen.dropped, 0, padding, device)
    return _apart(seen, marks, function, False, *samples)


def _known(seen: Visibility, marks: tuple[Tensor, Tensor]) -> FunctionMask | None:
    last = seen.apart
    return last[2] if last is not None and last[0] is marks[0] and last[1] is marks[1] else None


def _apart(
    seen: Visibility,
    marks: tuple[Tensor, Tensor],
    function: MaskFunction,
    use_vmap: bool,
    q_samples: Tensor,
    k_samples: Tensor,
) -> FunctionMask:
    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return function(row, head, query, key) & (q_samples[row, query] == k_samples[row, key])

    shape = seen.shape[0], 1, q_samples.shape[1], k_samples.shape[1]
    mask = FunctionMask(sees, Visibility(shape), q_samples.device, use_vmap)
    if may_remember():
        seen.apart = (*marks, mask)
    return mask
