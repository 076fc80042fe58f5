"""What is computed, as plain data. Every layer above speaks in these terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_HEAD_DIM = 512
MAX_LENGTH = 1 << 29
# A window side with no limit. With MAX_LENGTH, it keeps a position plus a window inside 32 bits.
UNLIMITED = 1 << 30
# The number of tokens that share one FP8 scale, when scales are given per block.
SCALE_BLOCK = 128
LOG2_E = math.log2(math.e)

HALF_DTYPES = (torch.float16, torch.bfloat16)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)

# How many planes of row statistics a forward pass writes. Plane 0 is the log-sum-exp. Planes 1 and 2 hold it again
# in base 2, as a rounded value and its remainder: with scores in the millions, one fp32 number cannot give the
# backward pass its weights.
NO_STATS, LSE_ONLY, TRAINING_STATS = 0, 1, 3


class Tensors(NamedTuple):
    """The tensors of one call. q, k and v are (batch, heads, seq, dim); a packed tensor has a batch of one."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
    mask: Tensor | None = None
    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None
    q_offsets: Tensor | None = None
    k_offsets: Tensor | None = None
    cache_lengths: Tensor | None = None
    cache_rows: Tensor | None = None
    left_padding: Tensor | None = None
    block_table: Tensor | None = None
    q_scale: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None


class Options(NamedTuple):
    """The rest of a call, as the caller gave it."""

    causal: bool = False
    left: int | None = None
    right: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout_p: float = 0.0
    deterministic: bool = False
    backend: str | None = None
    stat_planes: int = NO_STATS
    top_left: bool = False
    appended: int = 0
    batch_invariant: bool = False
    splits: int | None = None


class NewTokens(NamedTuple):
    """Keys and values on their way into a cache, and the tables that rotate them."""

    k: Tensor
    v: Tensor
    cos: Tensor | None
    sin: Tensor | None


class Saved(NamedTuple):
    """What the backward pass gets besides the inputs."""

    out: Tensor
    stats: Tensor
    d_out: Tensor
    d_lse: Tensor | None


class Gradients(NamedTuple):
    """`delta` is each row's dO·O less the gradient of its log-sum-exp; the sinks' gradient follows from it."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    delta: Tensor


@dataclass(frozen=True)
class Problem:
    """A checked call.

    In a sequence of `n` queries and `m` keys, query `i` lies on the diagonal at key `i + m - n`, and sees from `left`
    keys before it to `right` keys after it. `q_length` and `k_length` bound `n` and `m`: they are the token count of
    a packed tensor, and the capacity of a cache.
    """

    device: torch.device
    out_dtype: torch.dtype
    sequences: int
    heads: int
    kv_heads: int
    q_length: int
    k_length: int
    qk_dim: int
    v_dim: int
    scale: float
    left: int
    right: int
    softcap: float | None
    dropout_p: float
    packed: bool
    cached: bool
    page_size: int | None
    appended: int
    stat_planes: int
    deterministic: bool
    batch_invariant: bool
    splits: int | None

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.kv_heads

    @property
    def ragged(self) -> bool:
        """Whether each sequence has lengths of its own, known only on the device."""
        return self.packed or self.cached

    @property
    def stats_shape(self) -> tuple[int, int, int, int]:
        return self.stat_planes, 1 if self.packed else self.sequences, self.heads, self.q_length

    @property
    def stats_dtype(self) -> torch.dtype:
        return torch.promote_types(self.out_dtype, torch.float32)


def scale_grid(scale: Tensor, sequences: int, heads: int, length: int) -> Tensor:
    """An FP8 scale of any accepted shape as a (sequences, heads, blocks) view."""
    by_block = scale if scale.ndim == 3 else scale[..., None]
    return by_block.expand(sequences, heads, -(-length // SCALE_BLOCK))
