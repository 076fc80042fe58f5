"""Importing this module makes `attn_implementation="tilewise"` available to the models of transformers."""

import warnings

from transformers import AttentionInterface, AttentionMaskInterface

from tilewise.compat._transformers.layer import attend
from tilewise.compat._transformers.masks import build_mask
from tilewise.compat._transformers.models import guard_loading

__all__ = ["NAME"]

NAME = "tilewise"

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, build_mask)
guard_loading(NAME)
try:
    from tilewise.compat._transformers.batching import join_continuous_batching

    join_continuous_batching(NAME)
except (ImportError, AttributeError) as error:
    # It wraps internals that move between releases, and the rest of the adapter does not need them.
    warnings.warn(
        f"tilewise does not know this transformers' continuous batching ({error}); use generate, not generate_batch",
        RuntimeWarning,
        stacklevel=2,
    )
