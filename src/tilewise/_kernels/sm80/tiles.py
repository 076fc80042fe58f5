"""Tile sizes of the sm_80 kernels, by shared memory and head dim."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.integers import padded, table_width
from tilewise._kernels.shared.masks import MaskTraits
from tilewise._kernels.shared.rule import ScoreTraits, traits_of
from tilewise._problem import UNLIMITED, Problem, Tensors

Kernel = Literal["forward", "key_sweep", "query_sweep"]


class Sizes(NamedTuple):
    """Queries by keys. With `in_registers`, a program keeps its tiles of queries and dO there.

    Of the key sweep's warps, `score_warps` lie along the keys of the scores, `sum_warps` along those of dK and dV, and
    `dq_warps` along the head dim of dQ.
    """

    rows: int
    keys: int
    warps: int
    in_registers: bool = False
    score_warps: int = 1
    sum_warps: int = 1
    dq_warps: int = 1


@dataclass(frozen=True, kw_only=True)
class Config(ScoreTraits, MaskTraits):
    """All that a kernel is compiled for, besides its arguments' types. `windowed` masks test both sides of the band."""

    rows: int
    keys: int
    in_registers: bool
    score_warps: int
    sum_warps: int
    dq_warps: int
    qk_dim: int
    qk_width: int
    v_dim: int
    v_width: int
    windowed: bool


# By the larger padded head dim, and timed on a Hopper GPU that ran sm_80's instructions. A warp with 32 rows of a
# product loads its right operand half as often as one with 16.
_IN_163_KB: dict[Kernel, dict[int, Sizes]] = {
    "forward": {64: Sizes(128, 64, 4, in_registers=True), 128: Sizes(128, 64, 4), 256: Sizes(128, 64, 8)},
    "key_sweep": {
        64: Sizes(32, 128, 4, score_warps=4, sum_warps=4, dq_warps=2),
        # 14% faster than warps of 16 keys each, though their weights would stay in registers.
        128: Sizes(64, 128, 8, score_warps=4, sum_warps=4, dq_warps=4),
        256: Sizes(64, 64, 8, score_warps=2, sum_warps=2, dq_warps=4),
    },
    "query_sweep": {64: Sizes(128, 64, 4), 128: Sizes(128, 32, 4), 256: Sizes(128, 32, 8)},
}
_IN_99_KB: dict[Kernel, dict[int, Sizes]] = {
    "forward": {
        64: Sizes(128, 64, 4, in_registers=True),
        128: Sizes(128, 32, 4),
        256: Sizes(64, 32, 4, in_registers=True),
    },
    "key_sweep": {
        64: Sizes(32, 128, 4, score_warps=4, sum_warps=4, dq_warps=2),
        128: Sizes(32, 128, 8, score_warps=4, sum_warps=4, dq_warps=4),
        256: Sizes(16, 64, 8, score_warps=4, sum_warps=2, dq_warps=8),
    },
    "query_sweep": {64: Sizes(128, 64, 4), 128: Sizes(128, 64, 8, in_registers=True), 256: Sizes(64, 32, 4)},
}


def sizes_for(kernel: Kernel, problem: Problem) -> Sizes:
    table = _IN_163_KB if required_gpu(problem.device).shared_memory >= 163 << 10 else _IN_99_KB
    return table[kernel][table_width(problem)]


def configure(problem: Problem, tensors: Tensors, sizes: Sizes, by_keys: bool) -> Config:
    masks = MaskTraits(*((sizes.keys, sizes.rows) if by_keys else (sizes.rows, sizes.keys)), by_keys=by_keys)
    qk_width = padded(problem.qk_dim, 64)
    return Config(
        **traits_of(problem, tensors, masks),
        rows=sizes.rows,
        keys=sizes.keys,
        in_registers=sizes.in_registers,
        score_warps=sizes.score_warps,
        sum_warps=sizes.sum_warps,
        dq_warps=min(sizes.dq_warps, qk_width // 16),
        qk_dim=problem.qk_dim,
        qk_width=qk_width,
        v_dim=problem.v_dim,
        v_width=padded(problem.v_dim, 64),
        # The far side of a key's band is the end of the queries.
        windowed=by_keys or problem.left != UNLIMITED or problem.chunk is not None,
    )
