"""Tile sizes of the Hopper kernels, by head dim, measured on an H100. Nothing is tuned at call time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewise._backends.portable.memory import padded
from tilewise._problem import FP8_DTYPES, UNLIMITED, Problem, Tensors

MAX_HEAD_DIM = 256


class QueryTile(NamedTuple):
    """`groups` warpgroups of 64 queries. `overlap` runs the product with V behind the next block's softmax."""

    groups: int
    keys: int
    key_slots: int
    value_slots: int
    query_slots: int = 1
    overlap: bool = False
    baton: bool = False
    halves: bool = False


# By the larger padded head dim. At 64 there are registers for a third warpgroup, which hides more than overlap does.
FORWARD = {
    64: QueryTile(3, 128, 4, 4, 2, False, True, True),
    128: QueryTile(3, 64, 4, 4, 2, True),
    192: QueryTile(3, 64, 2, 3, 1, True),
    256: QueryTile(2, 64, 2, 2, 1, True),
}
FORWARD_FP8 = {
    64: QueryTile(3, 128, 4, 4, 2),
    128: QueryTile(3, 64, 4, 4, 2, True),
    192: QueryTile(3, 64, 3, 3, 1, True),
    256: QueryTile(2, 64, 3, 2, 1, True),
}
_TILE_BYTES = 224 << 10
QUERY_SWEEP = {64: QueryTile(2, 128, 4, 4), 128: QueryTile(2, 128, 2, 2), 256: QueryTile(2, 64, 2, 1)}


class KeyTile(NamedTuple):
    keys: int
    rows: int
    key_slots: int


KEY_SWEEP = {64: KeyTile(128, 128, 2), 128: KeyTile(128, 64, 2), 256: KeyTile(64, 64, 1)}


@dataclass(frozen=True)
class Dims:
    """A head dim lies in a tile of `width` columns, and is multiplied in the pieces `first` and `rest`."""

    qk_dim: int
    qk_width: int
    qk_first: int
    qk_rest: int
    v_dim: int
    v_width: int
    v_first: int
    v_rest: int
    windowed: bool


@dataclass(frozen=True)
class QueryConfig(Dims):
    groups: int
    keys: int
    key_slots: int
    value_slots: int
    query_slots: int
    overlap: bool
    baton: bool
    halves: bool
    values_lag: int
    out_through_queries: bool
    page_size: int


@dataclass(frozen=True)
class KeyConfig(Dims):
    keys: int
    rows: int
    key_slots: int


def table_width(problem: Problem) -> int:
    return padded(max(problem.qk_dim, problem.v_dim), 64)


def forward_config(problem: Problem, tensors: Tensors) -> QueryConfig:
    qk_width, v_width = padded(problem.qk_dim, 32), padded(problem.v_dim, 32)
    fp8 = tensors.q.dtype in FP8_DTYPES
    tile = (FORWARD_FP8 if fp8 else FORWARD)[192 if qk_width == 256 > v_width else table_width(problem)]
    qk_bytes = qk_width * tensors.q.element_size() * (64 * tile.groups * tile.query_slots + tile.keys * tile.key_slots)
    # Where there is no room for a tile of its own, the output leaves through the queries'.
    crowded = qk_bytes + 2 * v_width * (64 * tile.groups + tile.keys * tile.value_slots) > _TILE_BYTES
    assert not crowded or (qk_width >= v_width and not fp8)
    return QueryConfig(*_dims(problem, qk_width, v_width, fp8), *tile, 1, crowded, problem.page_size or 0)


def query_sweep_config(problem: Problem) -> QueryConfig:
    return QueryConfig(*_backward_dims(problem), *QUERY_SWEEP[table_width(problem)], 0, False, 0)


def key_sweep_config(problem: Problem) -> KeyConfig:
    return KeyConfig(*_backward_dims(problem), *KEY_SWEEP[table_width(problem)])


def _backward_dims(problem: Problem) -> tuple[Any, ...]:
    least = min(table_width(problem), 128)
    return _dims(problem, padded(problem.qk_dim, least), padded(problem.v_dim, least))


def _dims(problem: Problem, qk_width: int, v_width: int, fp8: bool = False) -> tuple[Any, ...]:
    qk, v = _pieces(problem.qk_dim, qk_width, 32 if fp8 else 16), _pieces(problem.v_dim, v_width, 16)
    return problem.qk_dim, qk_width, *qk, problem.v_dim, v_width, *v, problem.left != UNLIMITED


def _pieces(dim: int, width: int, least: int) -> tuple[int, int]:
    half = width // 2
    return (half, padded(dim - half, least)) if half >= 64 and half < dim <= 3 * half // 2 else (width, 0)
