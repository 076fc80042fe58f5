"""Moves tokens between a padded batch and the packed layout. All of it is differentiable."""

import importlib
from typing import Any

import torch
from torch import Tensor

from tilewise._api.arguments import required_tensor
from tilewise.compat._packing import check_beside, check_indices, offsets_of, token_count
from tilewise.compat._wrapping import with_their_names

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at these indices."""
    _check_rows("input", input)
    check_indices("indices", indices, "input", input)
    _check_range(indices, 0, input.shape[0], "input")
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """The rows at these indices, and all of `input` for a residual branch."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """first_axis_dim rows of zeros, with `values` at these indices."""
    _check_rows("values", values)
    rows = token_count("first_axis_dim", first_axis_dim)
    # torch takes indices on the CPU for values on any device, and spreads one row over them all.
    on_device = indices.to(values.device) if required_tensor("indices", indices).is_cpu else indices
    check_indices("indices", on_device, "values", values, None if values.shape[0] == 1 else values.shape[0])
    _check_range(indices, -rows, rows, "first_axis_dim")
    return values.new_zeros(rows, *values.shape[1:]).index_put_((on_device,), values)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of (batch, seq, ...) that either (batch, seq) mask marks.

    Returns:
        The tokens, their indices in the flattened batch, the offsets, the longest length, and each row's count in
        attention_mask alone.
    """
    used = _checked_mask("attention_mask", attention_mask, hidden_states).bool()
    kept = used if unused_mask is None else used | _checked_mask("unused_mask", unused_mask, hidden_states).bool()
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Like `unpad_input`, for rows that hold several sequences. A row of the mask lists their lengths, then zeros."""
    lengths = _checked_mask("attention_mask_in_length", attention_mask_in_length, hidden_states).long()
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


@with_their_names(values="hidden_states", first_axis_dim="batch * seqlen")
def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    batch, seqlen = token_count("batch", batch), token_count("seqlen", seqlen)
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def rearrange(*arguments: Any, **sizes: Any) -> Any:
    """einops's own. flash-attn's module imports it, and verl takes it from there."""
    return _einops("rearrange")(*arguments, **sizes)


def repeat(*arguments: Any, **sizes: Any) -> Any:
    """einops's own, like `rearrange`."""
    return _einops("repeat")(*arguments, **sizes)


def _einops(name: str) -> Any:
    """tilewise does not depend on einops, so its absence may fail a call but no import."""
    try:
        einops = importlib.import_module("einops")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{name} comes from einops; run pip install einops", name="einops") from error
    return getattr(einops, name)


def _check_rows(name: str, tensor: Tensor) -> None:
    if required_tensor(name, tensor).ndim == 0:
        raise ValueError(f"{name} has no dimensions; it must be (rows, ...)")


def _check_range(indices: Tensor, low: int, rows: int, owner: str) -> None:
    """Only on the CPU, where reading the indices waits for nothing."""
    if indices.is_cpu and not torch.compiler.is_compiling() and ((indices < low) | (indices >= rows)).any():
        raise ValueError(f"indices run from {indices.min()} to {indices.max()}, but {owner} gives {rows} rows")


def _checked_mask(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    check_beside(name, mask, "hidden_states", required_tensor("hidden_states", hidden_states))
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)} and hidden_states {tuple(hidden_states.shape)}; "
            "they must be (batch, seq) and (batch, seq, ...)"
        )
    return mask


def _pack(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().squeeze(1)
    longest = int(lengths.max()) if lengths.numel() else 0
    return hidden_states.flatten(0, 1).index_select(0, indices), indices, offsets_of(lengths), longest
