"""Recognises the mask functions of transformers that our calls express without a mask."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils

from tilewise._api.arguments import Window
from tilewise._mods.trace import trace_mask

MaskFunction = Callable[..., torch.Tensor]

# These functions are closures, made afresh for each forward pass, so only their code tells them apart.
_CONJUNCTION = masking_utils.and_masks().__code__
_WINDOW_BEHIND = masking_utils.sliding_window_overlay(1).__code__
_WINDOW_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_SAME_CHUNK = masking_utils.chunked_overlay(1, None).__code__
_SAME_SEQUENCE = masking_utils.packed_sequence_mask_function(None).__code__
# Newer releases evaluate a packed row's rule at each token's position in its own sequence.
_remap = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
_AT_OWN_POSITIONS = _remap and _remap(None, None).__code__


class Pattern(NamedTuple):
    """A rule as `attention` takes it. `packed` means that a row may hold several sequences."""

    causal: bool = False
    window: Window | None = None
    packed: bool = False
    chunk: int | None = None


def recognise(mask_function: MaskFunction, hints: dict[str, Any]) -> Pattern | None:
    """The pattern that a function computes, or None if it is any other. `hints` are the keywords that came with it."""
    if mask_function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if mask_function is masking_utils.bidirectional_mask_function:
        return Pattern()
    # transformers sets use_vmap whenever a model or its user has added a function of their own.
    if hints.get("use_vmap") or getattr(mask_function, "__code__", None) is not _CONJUNCTION:
        return None
    return (_from_hints if torch.compiler.is_dynamo_compiling() else _from_terms)(mask_function, hints)


def _enclosed(function: Any) -> Any:
    (cell,) = function.__closure__
    return cell.cell_contents


def _terms(function: MaskFunction) -> list[MaskFunction]:
    if getattr(function, "__code__", None) is not _CONJUNCTION:
        return [function]
    return [term for part in _enclosed(function) for term in _terms(part)]


def _without_remapping(terms: list[MaskFunction]) -> list[MaskFunction]:
    """Within one sequence, positions differ as much as indices do, and the rules that we know ask for no more."""
    codes = [getattr(term, "__code__", None) for term in terms]
    if _AT_OWN_POSITIONS is None or codes != [_AT_OWN_POSITIONS, _SAME_SEQUENCE]:
        return terms
    return [*_terms(inspect.getclosurevars(terms[0]).nonlocals["mask_function"]), terms[1]]


def _from_terms(conjunction: MaskFunction, hints: dict[str, Any]) -> Pattern | None:
    pattern = Pattern()
    for term in _without_remapping(_terms(conjunction)):
        code = getattr(term, "__code__", None)
        if term is masking_utils.causal_mask_function:
            pattern = pattern._replace(causal=True)
        elif code is _SAME_SEQUENCE:
            pattern = pattern._replace(packed=True)
        elif code is _WINDOW_BEHIND and pattern.window is None:
            pattern = pattern._replace(window=(_enclosed(term) - 1, None))
        elif code is _WINDOW_AROUND and pattern.window is None:
            pattern = pattern._replace(window=(_enclosed(term), _enclosed(term)))
        elif code is _SAME_CHUNK and _chunk_size(hints) is not None:
            pattern = pattern._replace(chunk=_chunk_size(hints))
        elif term is not masking_utils.bidirectional_mask_function:
            return None
    # Where the chunks of a packed row begin depends on the release, and on the positions.
    return None if pattern.packed and pattern.chunk is not None else pattern


def _chunk_size(hints: dict[str, Any]) -> int | None:
    """Set where transformers' own builder asks, which counts chunks from the end of the left padding."""
    size: int | None = hints.get("local_size")
    return size if size == getattr(hints.get("config"), "attention_chunk_size", None) else None


def _from_hints(conjunction: MaskFunction, hints: dict[str, Any]) -> Pattern | None:
    """torch.compile cannot look inside a closure, but each mask builder of transformers passes keywords of its own."""
    size, chunk = hints.get("local_size"), _chunk_size(hints)
    windowed = size is not None and size == getattr(hints.get("config"), "sliding_window", None)
    if size is not None and windowed == (chunk is not None):
        return None
    if "allow_is_bidirectional_skip" in hints:
        return Pattern(window=(size, size)) if windowed and hints["allow_is_bidirectional_skip"] else None
    window = (hints["local_size"] - 1, None) if windowed else None
    if hints.get("allow_is_causal_skip"):
        return None if size is None else Pattern(True, window, chunk=chunk)
    # Packing forbids the skip, but so do image blocks, with or without it.
    is_packed = chunk is None and trace_mask(conjunction)[0] == trace_mask(_packed_causal(size))[0]
    return Pattern(True, window, packed=True) if is_packed else None


def causal_function(window: int | None) -> MaskFunction:
    sliding = masking_utils.sliding_window_causal_mask_function
    function: MaskFunction = masking_utils.causal_mask_function if window is None else sliding(window)
    return function


def _packed_causal(window: int | None) -> MaskFunction:
    positions, samples = (torch.empty(1, 1, dtype=torch.int64) for _ in range(2))
    within = _remap(causal_function(window), positions) if _remap else causal_function(window)
    function: MaskFunction = masking_utils.and_masks(within, masking_utils.packed_sequence_mask_function(samples))
    return function
