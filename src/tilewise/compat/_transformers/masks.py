"""Turns a mask function and a padding mask into what the layers get. It waits for the device, so no layer has to."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tilewise.compat._transformers.function_mask import FunctionMask, by_slot, compiles
from tilewise.compat._transformers.models import masks_taken, refuse_own_attention
from tilewise.compat._transformers.packing import offsets_at
from tilewise.compat._transformers.patterns import MaskFunction, Pattern, recognise
from tilewise.compat._transformers.visibility import UNPADDED_CAUSAL, Visibility

# A mask with so few rows or columns is linear in the length, and takes less host time than a BlockMask.
_FEW = 16


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | Visibility | FunctionMask | None = None,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Visibility | FunctionMask | Tensor | None:
    """None if every key is seen, a Visibility where one can say it, a FunctionMask, and at worst the full mask."""
    # With a static cache, generate builds the mask ahead of the model, which then asks for it again.
    if isinstance(attention_mask, (Visibility, FunctionMask)):
        return attention_mask
    taken = masks_taken(type(hints.get("config")).__module__)
    if taken == "none of ours":
        refuse_own_attention()
    arguments = batch_size, q_length, kv_length, q_offset, kv_offset, mask_function, attention_mask
    if taken == "additive":
        return masking_utils.eager_mask(*arguments, device=device, **hints)
    shape, pattern = (batch_size, 1, q_length, kv_length), recognise(mask_function, hints)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    if padding is not None:
        padding = padding[:, kv_offset : kv_offset + kv_length]

    found, wants_tensor = None, False
    if taken == "boolean" or (padding is not None and padding.shape != (batch_size, kv_length)):
        wants_tensor = True
    elif pattern is None or (pattern.chunk is not None and kv_offset != 0):
        pass
    elif pattern.packed:
        found = _packed(shape, pattern, mask_function, q_offset, padding, device)
    elif isinstance(q_offset, Tensor) and q_length == 1 and pattern.causal and pattern.chunk is None:
        found = _static_decoding(shape, pattern, q_offset - kv_offset, padding)
    elif hints.get("allow_is_causal_skip", True) or hints.get("allow_is_bidirectional_skip"):
        found = _unpacked(shape, pattern, q_offset - kv_offset, padding)
    else:
        # A model that goes on to edit the mask asks for a real one by allowing neither skip.
        wants_tensor = True
    if found is not None:
        sees_all = pattern == Pattern() and found.spans is None and found.key_mask is None
        return None if sees_all and hints.get("allow_is_bidirectional_skip") else found

    may_restart = "allow_is_bidirectional_skip" not in hints and q_length == kv_length
    if may_restart and padding is not None and not is_tracing(padding):
        may_restart = bool(padding.all())
        padding = None if may_restart else padding
    outline = Visibility(shape, may_restart, key_mask=None if padding is None else padding[:, None, None])
    if not wants_tensor and (min(q_length, kv_length) > _FEW or q_length == kv_length > 1):
        device = torch.empty(0, device=device).device
        function = by_slot(mask_function, q_offset, kv_offset, padding, device)
        if compiles(function, device):
            return FunctionMask(function, outline, device, bool(hints.get("use_vmap")))
    hints.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
    full = masking_utils.sdpa_mask(*arguments, device=device, **hints)
    if may_restart and not is_tracing(full):
        setattr(full, UNPADDED_CAUSAL, outline)
    return full


def _packed(
    shape: tuple[int, int, int, int],
    pattern: Pattern,
    mask_function: MaskFunction,
    q_offset: Tensor | int,
    padding: Tensor | None,
    device: torch.device | str,
) -> Visibility | None:
    batch, _, queries, slots = shape
    if padding is not None or isinstance(q_offset, Tensor) or q_offset != 0 or queries != slots:
        return None
    # Counting the sequences waits for the device, which torch.compile allows and a CUDA graph does not.
    if is_tracing() and not torch.compiler.is_dynamo_compiling():
        return None
    rows, tokens = torch.arange(batch, device=device)[:, None], torch.arange(1, queries, device=device)[None]
    sees_previous = mask_function(rows, torch.zeros_like(rows), tokens, tokens - 1).expand(batch, -1)
    return Visibility(shape, pattern.causal, pattern.window, offsets=offsets_at(~sees_previous))


def _static_decoding(
    shape: tuple[int, int, int, int], pattern: Pattern, slot: Tensor, padding: Tensor | None
) -> Visibility | None:
    """The length stays on the device, so that one compiled step serves them all."""
    ends = (slot + 1).int().expand(shape[0]).contiguous()
    starts = torch.zeros_like(ends)
    if padding is not None:
        if is_tracing(padding):
            return None
        starts, last, gapless = _spans(padding & (torch.arange(shape[3], device=padding.device) <= slot))
        if not gapless.all():
            return None
    if pattern.window is not None and pattern.window[0] is not None:
        starts = torch.maximum(starts, ends - 1 - pattern.window[0])
    return Visibility(shape, spans=(starts, ends if padding is None else last))


def _unpacked(
    shape: tuple[int, int, int, int], pattern: Pattern, first_slot: Tensor | int, padding: Tensor | None
) -> Visibility | None:
    """`first_slot` is where the first query lies among the keys."""
    _, _, queries, slots = shape
    has_diagonal, filled = pattern.causal or pattern.window is not None, slots
    if has_diagonal:
        if isinstance(first_slot, Tensor) and is_tracing(first_slot):
            return None
        filled = (int(first_slot) if isinstance(first_slot, Tensor) else first_slot) + queries
        if filled > slots or (filled < slots and not pattern.causal):
            return None
    plain = Visibility(shape, pattern.causal, pattern.window, None if filled == slots else filled, pattern.chunk)
    if padding is None:
        return plain
    padding = padding[:, :filled]
    if is_tracing(padding):
        return dataclasses.replace(plain, key_mask=padding[:, None, None]) if plain.chunk is None else None
    return plain if padding.all() else _padded(plain, padding, has_diagonal)


def _padded(plain: Visibility, padding: Tensor, has_diagonal: bool) -> Visibility | None:
    starts, ends, gapless = _spans(padding)
    facts = torch.stack([gapless, starts == 0, ends == padding.shape[1]]).all(1)
    all_gapless, none_on_left, none_on_right = facts.tolist()
    # A span that ends early would take the diagonal with it.
    if all_gapless and (none_on_right or not has_diagonal):
        return dataclasses.replace(plain, spans=(starts, ends))
    # Only a span moves the start of the chunks.
    if plain.chunk is not None and not none_on_left:
        return None
    in_training = None
    if all_gapless and plain.causal:
        # No real token looks ahead, so none sees the padding on its right.
        to_the_end = starts, torch.full_like(ends, padding.shape[1])
        in_training = plain if none_on_left else dataclasses.replace(plain, spans=to_the_end)
    return dataclasses.replace(plain, key_mask=padding[:, None, None], in_training=in_training)


def _spans(padding: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's first real token, the slot after its last, and whether all between are real."""
    before = (padding.cumsum(1) == 0).sum(1, dtype=torch.int32)
    after = (padding.flip(1).cumsum(1) == 0).sum(1, dtype=torch.int32)
    ends = torch.maximum(padding.shape[1] - after, before)
    return before, ends, ends - before == padding.sum(1)
