"""Where the sequences of a packed batch begin, and which layers that concerns.

A model hands its keywords to every layer that it has, so those that describe the text also reach a vision tower.
"""

import warnings

import torch
from torch import Tensor, nn
from transformers.utils.import_utils import is_tracing

from tilewise.compat._transformers.models import is_half_of_encoder_decoder
from tilewise.compat._transformers.visibility import Visibility

Offsets = tuple[Tensor, Tensor]


def attends_within_text(module: nn.Module, causal: bool, same_length: bool) -> bool:
    """Whether a layer's queries and keys are both the tokens that `cu_seq_lens_q` counts."""
    config = getattr(module, "config", None)
    if config is None:
        return True
    kind = type(config).__name__
    if getattr(config, "is_encoder_decoder", False) or is_half_of_encoder_decoder(type(config).__module__, kind):
        if not torch.compiler.is_dynamo_compiling():
            warnings.warn(
                "cu_seq_lens_q and cu_seq_lens_k cannot describe both the source and the target of an encoder-decoder "
                "model, so its samples see each other, as with sdpa; pad the batch instead of packing it",
                stacklevel=1,
            )
        return False
    # A few towers have a vocabulary too.
    if not hasattr(config, "vocab_size") or hasattr(config, "num_mel_bins") or "Vision" in kind or "QFormer" in kind:
        return False
    if getattr(module, "is_cross_attention", False) or "Cross" in type(module).__name__:
        return False
    return causal or (same_length and not getattr(module, "is_decoder", False))


def given_offsets(seen: Visibility, q_offsets: Tensor | None, k_offsets: Tensor | None) -> Offsets:
    if q_offsets is None or k_offsets is None:
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k go together; pass both")
    if seen.spans is not None or seen.key_mask is not None:
        raise ValueError("cu_seq_lens_q describes a batch without padding; leave out attention_mask")
    if not seen.keys_are_queries and torch.equal(q_offsets, k_offsets):
        raise ValueError(
            "cu_seq_lens_k equals cu_seq_lens_q, but this layer has cached or compressed keys that it does not count; "
            "pad the batch instead of packing it"
        )
    return q_offsets, k_offsets


def may_restart(seen: Visibility, positions: Tensor) -> bool:
    """Positions count only under a causal mask that was built here: a tower's, or a padded row's, also repeat."""
    tokens = seen.dropped + seen.shape[2]
    if tokens == 1 or not seen.causal or seen.spans is not None or not seen.keys_are_queries:
        return False
    return positions.ndim == 2 and positions.shape[1] == tokens


def offsets_from_positions(seen: Visibility, positions: Tensor) -> Tensor | None:
    """A sequence begins wherever a row's lowest position recurs, as with flash_attention_2. None if it never does.

    transformers puts the restarts into the mask only if there is neither a cache nor an attention_mask.
    """
    batch = seen.shape[0]
    if is_tracing(positions):
        # To count the sequences here would break the graph of every batch, packed or not.
        packed = _restarts(positions).any()
        torch._assert_async(
            ~(packed if seen.key_mask is None else packed & seen.key_mask.all()),
            "position_ids restart, but this traced layer cannot separate the samples when it has a cache or a mask; "
            "pass use_cache=False and no attention_mask",
        )
        return None
    if seen.key_mask is not None:
        return None
    if seen.read_positions is not positions:
        offsets = offsets_at(_restarts(positions).expand(batch, -1))
        seen.read_positions, seen.read_offsets = positions, offsets if len(offsets) > batch + 1 else None
    return seen.read_offsets


def samples_from_positions(seen: Visibility, positions: Tensor) -> tuple[Tensor, Tensor]:
    """For each query and each key, the first token of its sample, or of its chunk. This does not wait."""
    restarts = _restarts(positions) if seen.key_mask is None else _restarts(positions) & seen.key_mask.all()
    tokens = torch.arange(positions.shape[1], dtype=torch.int32, device=positions.device)
    firsts = (torch.nn.functional.pad(restarts, (1, 0)) * tokens).cummax(1).values.expand(seen.shape[0], -1)
    if seen.chunk is not None:
        firsts = tokens - (tokens - firsts) % seen.chunk
    return firsts[:, seen.dropped :], firsts


def _restarts(positions: Tensor) -> Tensor:
    return positions[:, 1:] == positions.amin(1, keepdim=True)


def offsets_at(restarts: Tensor) -> Tensor:
    """`restarts` says of each token but a row's first whether it begins a sequence. This waits for the device."""
    is_first = torch.nn.functional.pad(restarts, (1, 0), value=True)
    offsets = torch.nn.functional.pad(is_first.flatten(), (0, 1), value=True).nonzero()[:, 0].int()
    torch._check(offsets.shape[0] >= 2)
    return offsets


def as_layer_counts(q_offsets: Tensor, k_offsets: Tensor, seen: Visibility, device: torch.device) -> Offsets:
    """Without the queries that the model has dropped."""
    if seen.dropped:
        kept = seen.shape[2]
        tokens = seen.dropped + kept
        q_offsets = q_offsets // tokens * kept + (q_offsets % tokens - seen.dropped).clamp(min=0)
    return q_offsets.to(device, torch.int32), k_offsets.to(device, torch.int32)


def samples_from_offsets(offsets: Offsets, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
    return _sequence_ids(offsets[0], q), _sequence_ids(offsets[1], k)


def same_sequence(offsets: Offsets, q: Tensor, k: Tensor) -> Tensor:
    q_samples, k_samples = samples_from_offsets(offsets, q, k)
    return q_samples[:, None, :, None] == k_samples[:, None, None]


def _sequence_ids(offsets: Tensor, like: Tensor) -> Tensor:
    batch, _, length, _ = like.shape
    tokens = torch.arange(batch * length, dtype=torch.int32, device=like.device)
    return torch.searchsorted(offsets, tokens, right=True, out_int32=True).view(batch, length)
