"""Importing this module makes `attn_implementation="tilewise"` available to the models of transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from tilewise.compat._transformers.batching import join_continuous_batching
from tilewise.compat._transformers.layer import attend
from tilewise.compat._transformers.masks import build_mask
from tilewise.compat._transformers.models import guard_loading

__all__ = ["NAME"]

NAME = "tilewise"

AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, build_mask)
guard_loading(NAME)
join_continuous_batching(NAME)
