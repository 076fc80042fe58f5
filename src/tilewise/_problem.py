"""What is computed, as plain data. Every layer above speaks in these terms."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MAX_HEAD_DIM = 512
# The widest key of a cache or of a call with indices. Latent attention has 512 columns of values and 64 rotary ones.
MAX_LATENT_DIM = 576
MAX_DRAFTS = 4096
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
# What a mask does to a block of pairs.
HIDDEN, PARTIAL, FULL = 0, 1, 2


class BlockLists(NamedTuple):
    """The key blocks that each block of queries sees, as torch's BlockMask lists them. All are int32.

    The counts are (batch or 1, heads or 1, query blocks), and the lists have one more axis. A pair in a full block is
    seen, one in a partial block is seen if the mask function says so, and any other is hidden.
    """

    partial_counts: Tensor
    partial_blocks: Tensor
    full_counts: Tensor | None
    full_blocks: Tensor | None


class Captured(NamedTuple):
    """The tensors that a user's score function and mask function read, and the blocks that the mask function is for."""

    by_score: tuple[Tensor, ...]
    by_mask: tuple[Tensor, ...]
    lists: BlockLists | None


class Functions(NamedTuple):
    """A user's functions as traced programs. `block_size` is that of the lists, in queries and keys.

    `max_scores` asks for one more plane of row statistics, after the others: each row's largest score.
    """

    score: str | None
    mask: str | None
    block_size: tuple[int, int] | None
    max_scores: bool


NO_FUNCTIONS = Functions(None, None, None, False)
ONLY_MAX_SCORES = Functions(None, None, None, True)


class Tensors(NamedTuple):
    """The tensors of one call. q, k and v are (batch, heads, seq, dim); a packed tensor has a batch of one.

    `qv` is shaped like the output, and makes a score q·k + qv·v. Only the adapters give it.
    """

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
    qv: Tensor | None = None
    indices: Tensor | None = None
    parents: Tensor | None = None
    captured: Captured | None = None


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
    chunk: int | None = None
    functions: Functions | None = None
    fp8_weights: bool = False


class NewTokens(NamedTuple):
    """Keys and values on their way into a cache, and the tables that rotate them."""

    k: Tensor
    v: Tensor
    cos: Tensor | None
    sin: Tensor | None


class Write(NamedTuple):
    """(tokens, kv_heads, dim) on their way into a cache by slot. A `scale` of three axes is written, not read."""

    tokens: Tensor
    cache: Tensor
    scale: Tensor | None


class Saved(NamedTuple):
    """What the backward pass gets besides the inputs."""

    out: Tensor
    stats: Tensor
    d_out: Tensor
    d_lse: Tensor | None


class Gradients(NamedTuple):
    """`delta` is each row's dO·O less the gradient of its log-sum-exp; the sinks' gradient follows from it.

    `captured` has an entry for each tensor that the score function reads, if any of them wants a gradient.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None
    delta: Tensor
    captured: tuple[Tensor | None, ...] = ()


class Wanted(NamedTuple):
    """The gradients that a backward pass makes besides those of q, k and v. `captured` indexes `Captured.by_score`."""

    bias: bool = False
    captured: tuple[int, ...] = ()


@dataclass(frozen=True)
class Problem:
    """A checked call.

    In a sequence of `n` queries and `m` keys, query `i` lies on the diagonal at key `i + m - n`, and sees from `left`
    keys before it to `right` keys after it. `q_length` and `k_length` bound `n` and `m`: they are the token count of
    a packed tensor, and the capacity of a cache. With `chunk`, a sequence's keys are cut into runs of that many, and a
    query sees only the run in which its diagonal lies. `values_in_keys` is set by a route that has found v to be the
    first columns of k, which no signature tells. With `fp8_weights`, the product with v runs in FP8 too.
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
    chunk: int | None
    functions: Functions
    fp8_weights: bool
    values_in_keys: bool = False

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.heads // self.kv_heads

    @property
    def ragged(self) -> bool:
        """Whether each sequence has lengths of its own, known only on the device."""
        return self.packed or self.cached

    @property
    def front(self) -> int:
        """The first columns of a latent key, which are multiplied apart from the rest."""
        return MAX_HEAD_DIM if self.qk_dim > MAX_HEAD_DIM else 0

    @property
    def pairs_shape(self) -> tuple[int, int, int, int]:
        return self.sequences, self.heads, self.q_length, self.k_length

    @property
    def stats_shape(self) -> tuple[int, int, int, int]:
        planes = self.stat_planes + self.functions.max_scores
        return planes, 1 if self.packed else self.sequences, self.heads, self.q_length

    @property
    def stats_dtype(self) -> torch.dtype:
        return torch.promote_types(self.out_dtype, torch.float32)


def scale_grid(scale: Tensor, sequences: int, heads: int, length: int) -> Tensor:
    """An FP8 scale of any accepted shape as a (sequences, heads, blocks) view."""
    by_block = scale if scale.ndim == 3 else scale[..., None]
    return by_block.expand(sequences, heads, -(-length // SCALE_BLOCK))


def token_scales(scale: Tensor | None, cached: bool) -> Tensor | None:
    """A cache's FP8 scale, if it has one for each token: the cache's first three axes, and any for column groups."""
    return scale if cached and scale is not None and scale.ndim >= 3 else None
