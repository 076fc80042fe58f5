"""Tile sizes of the serving kernels. Those for head dim 128 and for latent attention were tuned by timing."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from tilewise._kernels.shared.integers import padded, table_width
from tilewise._kernels.sm90.serving.room import Tiling
from tilewise._kernels.sm90.tiles import dim_pieces
from tilewise._problem import FP8_DTYPES, UNLIMITED, Problem, Tensors, token_scales

# How far a score may lie above its row's maximum, in base 2. Weights then stay far below the largest float16.
_TOLERANCE = 8.0


class Sizes(NamedTuple):
    """An FP8 cache has `staged_blocks` on their way, and a thread widens `widened_at_once` elements of one.

    `staggers` holds the right half's product back for the next block's softmax: 9% faster, but it needs the third slot.
    """

    keys: int
    key_slots: int
    value_slots: int
    staged_blocks: int = 0
    widened_at_once: int = 0
    worker_registers: int = 224
    loader_registers: int = 56
    staggers: bool = False


# By the larger padded head dim.
GROUPED = {64: Sizes(128, 5, 5), 128: Sizes(128, 3, 3), 256: Sizes(64, 2, 3)}
GROUPED_FP8 = {
    64: Sizes(128, 3, 3, 4, 64),
    128: Sizes(128, 2, 2, 2, 64),
    256: Sizes(64, 2, 2, 1, 64),
}
# Scales for each token need room beside their rows.
GROUPED_SCALED = {**GROUPED_FP8, 128: Sizes(64, 3, 3, 4, 32)}
# Here the slots for keys hold a block's right half, and those for values its left.
LATENT = Sizes(64, 3, 2, worker_registers=160, loader_registers=40, staggers=True)
LATENT_FP8 = Sizes(64, 2, 2, 1, 8, worker_registers=160, loader_registers=40)
MERGE_COSTS = {"grouped": 2.0, "latent": 3.5}


@dataclass(frozen=True, kw_only=True)
class Config:
    """`k_groups` and `v_groups` count a token's scales. Without any, FP8 is widened to float16."""

    keys: int
    key_slots: int
    value_slots: int
    staged_blocks: int
    widened_at_once: int
    worker_registers: int
    loader_registers: int
    staggers: bool
    packed: bool
    windowed: bool
    chosen: bool
    page_size: int
    tolerance: float
    k_groups: int
    v_groups: int
    v_dim: int
    v_width: int


@dataclass(frozen=True, kw_only=True)
class GroupedConfig(Config):
    qk_dim: int
    qk_width: int
    qk_first: int
    qk_rest: int
    v_first: int
    v_rest: int
    rescales_queries: bool


@dataclass(frozen=True, kw_only=True)
class LatentConfig(Config):
    """The rotary columns of q and k start at `first_rotary`."""

    first_rotary: int
    rotary_dim: int


def grouped_config(problem: Problem, tensors: Tensors) -> GroupedConfig:
    staged = tensors.k.dtype in FP8_DTYPES
    scaled = scale_groups(tensors.k_scale, problem) or scale_groups(tensors.v_scale, problem)
    sizes = GROUPED_SCALED if scaled else GROUPED_FP8 if staged else GROUPED
    fields = _common(problem, tensors, sizes[table_width(problem)])
    qk_width = padded(problem.qk_dim, 64)
    qk_first, qk_rest = dim_pieces(problem.qk_dim, qk_width, 16)
    v_first, v_rest = dim_pieces(problem.v_dim, fields["v_width"], 32)
    return GroupedConfig(
        **fields,
        qk_dim=problem.qk_dim,
        qk_width=qk_width,
        qk_first=qk_first,
        qk_rest=qk_rest,
        v_first=v_first,
        v_rest=v_rest,
        rescales_queries=staged and not scaled and tensors.q.dtype == torch.bfloat16,
    )


def latent_config(problem: Problem, tensors: Tensors) -> LatentConfig:
    fields = _common(problem, tensors, LATENT_FP8 if tensors.v.dtype in FP8_DTYPES else LATENT)
    return LatentConfig(**fields, first_rotary=problem.front, rotary_dim=problem.qk_dim - problem.front)


def tiling_of(problem: Problem, tensors: Tensors, config: Config) -> Tiling:
    latent = isinstance(config, LatentConfig)
    rows, merge_cost = (64, MERGE_COSTS["latent"]) if latent else (128, MERGE_COSTS["grouped"])
    return Tiling(rows, config.keys, merge_cost, problem.batch_invariant, config.chosen, tensors.parents is not None)


def scale_groups(scale: torch.Tensor | None, problem: Problem) -> int:
    """How many scales each token has."""
    by_token = token_scales(scale, problem.cached)
    return 0 if by_token is None else 1 if by_token.ndim == 3 else by_token.shape[3]


def _common(problem: Problem, tensors: Tensors, sizes: Sizes) -> dict[str, Any]:
    return sizes._asdict() | {
        "packed": problem.packed,
        "windowed": problem.left != UNLIMITED or problem.chunk is not None,
        "chosen": tensors.indices is not None,
        "page_size": problem.page_size or 0,
        "tolerance": 0.0 if problem.functions.max_scores else _TOLERANCE,
        "k_groups": scale_groups(tensors.k_scale, problem),
        "v_groups": scale_groups(tensors.v_scale, problem),
        "v_dim": problem.v_dim,
        "v_width": padded(problem.v_dim, 64),
    }
