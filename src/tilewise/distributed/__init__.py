"""Attention over one sequence that is sharded across the ranks of a process group."""

from tilewise.distributed._all_to_all import all_to_all_attention
from tilewise.distributed._ring import ring_attention
from tilewise.distributed._sharding import gather_sequence, shard_sequence

__all__ = ["all_to_all_attention", "gather_sequence", "ring_attention", "shard_sequence"]
