"""Tile sizes of the sm_80 kernels, by shared memory and head dim."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewise._kernels.shared.integers import padded, table_width
from tilewise._kernels.shared.masks import MaskTraits
from tilewise._kernels.shared.rule import ScoreTraits, traits_of
from tilewise._problem import UNLIMITED, Problem, Tensors

Kernel = Literal["forward", "key_sweep", "query_sweep"]


class Sizes(NamedTuple):
    rows: int
    keys: int
    warps: int
    step: int = 16
    in_registers: bool = False
    early: bool = True
    slots: int = 1
    score_warps: int = 0
    sum_warps: int = 0
    dq_warps: int = 0
    interleaved: bool = False
    down: bool = False
    split: bool = False
    pin: bool = False
    defer: bool = False
    registers: int | None = None


@dataclass(frozen=True, kw_only=True)
class Config(ScoreTraits, MaskTraits):
    rows: int
    keys: int
    step: int
    in_registers: bool
    early: bool
    slots: int
    score_warps: int
    sum_warps: int
    dq_warps: int
    interleaved: bool
    down: bool
    split: bool
    pin: bool
    defer: bool
    qk_dim: int
    qk_width: int
    v_dim: int
    v_width: int
    windowed: bool


FORWARD = {64: Sizes(128, 64, 4, in_registers=True), 128: Sizes(128, 64, 4), 256: Sizes(128, 64, 8)}
BACKWARD = {
    64: Sizes(64, 128, 8, slots=2, score_warps=8, sum_warps=8, dq_warps=2),
    128: Sizes(64, 128, 8, slots=2, score_warps=8, sum_warps=8, dq_warps=4),
    256: Sizes(64, 64, 8, slots=1, score_warps=4, sum_warps=2, dq_warps=4),
}


QUERY = {64: Sizes(128, 64, 4), 128: Sizes(128, 64, 8), 256: Sizes(128, 32, 8)}


def sizes_for(kernel: str, problem: Problem) -> Sizes:
    return {"forward": FORWARD, "key_sweep": BACKWARD, "query_sweep": QUERY}[kernel][table_width(problem)]


def configure(problem: Problem, tensors: Tensors, sizes: Sizes, by_keys: bool) -> Config:
    masks = MaskTraits(sizes.keys, sizes.rows, True) if by_keys else MaskTraits(sizes.rows, sizes.keys, False)
    return Config(
        **traits_of(problem, tensors, masks),
        **{name: size for name, size in sizes._asdict().items() if name not in ("warps", "registers")},
        qk_dim=problem.qk_dim,
        qk_width=padded(problem.qk_dim, 64),
        v_dim=problem.v_dim,
        v_width=padded(problem.v_dim, 64),
        windowed=by_keys or problem.left != UNLIMITED or problem.chunk is not None,
    )
