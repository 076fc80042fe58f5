"""Tile sizes of the Hopper kernels, by head dim, measured on an H100. Nothing is tuned at call time."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewise._kernels.portable.memory import padded
from tilewise._kernels.portable.tiles import table_width
from tilewise._problem import FP8_DTYPES, UNLIMITED, Problem, Tensors

MAX_HEAD_DIM = 256


class QueryTile(NamedTuple):
    """`groups` warpgroups of 64 queries, each with `query_slots` tiles of them.

    `overlap` runs the product with V behind the next block's softmax. `baton`, which needs it, makes the warpgroups
    take turns at the tensor cores.
    """

    groups: int
    keys: int
    key_slots: int
    value_slots: int
    query_slots: int = 1
    overlap: bool = False
    baton: bool = False


# By the larger padded head dim, but for 96, which stands for 65 to 96, and 192, for a wider q with a V of up to 128.
# At 64 a third warpgroup hides more than overlap does.
FORWARD = {
    64: QueryTile(3, 128, 4, 4, 2),
    96: QueryTile(3, 64, 4, 4, 2, overlap=True, baton=True),
    128: QueryTile(2, 128, 2, 2, overlap=True),
    192: QueryTile(3, 64, 2, 3, overlap=True),
    256: QueryTile(2, 64, 2, 2, overlap=True),
}
# Pages take many small loads, and a third warpgroup gives the loading warp more time for each.
FORWARD_PAGED = {**FORWARD, 128: QueryTile(3, 64, 4, 4, 2, overlap=True)}
FORWARD_FP8 = {
    64: QueryTile(3, 128, 4, 4, 2),
    96: QueryTile(3, 64, 4, 4, 2, overlap=True, baton=True),
    128: QueryTile(3, 64, 4, 4, 2, overlap=True),
    192: QueryTile(3, 64, 3, 3, overlap=True),
    256: QueryTile(2, 64, 3, 2, overlap=True),
}
# Up to head dim 64, the short kernel is the faster one while a query sees no more keys than this.
SHORT, SHORT_KEYS = QueryTile(1, 64, 2, 2), 640
_TILE_BYTES = 224 << 10
QUERY_SWEEP = {64: QueryTile(2, 128, 4, 4), 128: QueryTile(2, 128, 2, 2), 256: QueryTile(2, 64, 2, 1)}


class KeyTile(NamedTuple):
    keys: int
    rows: int
    key_slots: int


# At 128 a second slot for keys does not fit.
KEY_SWEEP = {64: KeyTile(128, 128, 2), 128: KeyTile(128, 64, 1), 256: KeyTile(64, 64, 1)}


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
    out_through_queries: bool
    page_size: int


@dataclass(frozen=True)
class KeyConfig(Dims):
    keys: int
    rows: int
    key_slots: int


def _forward_row(problem: Problem) -> int:
    if problem.qk_dim > 128 >= problem.v_dim:
        return 192
    return 96 if 64 < problem.v_dim <= problem.qk_dim <= 96 else table_width(problem)


def may_be_short(problem: Problem) -> bool:
    """Whether the short kernel would take this call at some length."""
    return table_width(problem) == 64 and not problem.ragged


def is_short(problem: Problem) -> bool:
    """Judged by the middle query."""
    diagonal = problem.k_length - problem.q_length // 2
    seen = min(diagonal + problem.right, problem.k_length) - max(diagonal - problem.left, 0)
    return may_be_short(problem) and seen <= SHORT_KEYS


def short_config(problem: Problem, tensors: Tensors) -> QueryConfig:
    dims = _dims(problem, padded(problem.qk_dim, 32), padded(problem.v_dim, 32), tensors.q.dtype in FP8_DTYPES)
    return _query_config(dims, SHORT, False, 0)


def forward_config(problem: Problem, tensors: Tensors) -> QueryConfig:
    table = FORWARD_FP8 if tensors.q.dtype in FP8_DTYPES else FORWARD if problem.page_size is None else FORWARD_PAGED
    tile = table[_forward_row(problem)]
    qk_width, v_width = padded(problem.qk_dim, 32), padded(problem.v_dim, 32)
    fp8 = tensors.q.dtype in FP8_DTYPES
    qk_bytes = qk_width * tensors.q.element_size() * (64 * tile.groups * tile.query_slots + tile.keys * tile.key_slots)
    # Where there is no room for a tile of its own, the output leaves through the queries'.
    crowded = qk_bytes + 2 * v_width * (64 * tile.groups + tile.keys * tile.value_slots) > _TILE_BYTES
    assert not crowded or (qk_width >= v_width and not fp8)
    return _query_config(_dims(problem, qk_width, v_width, fp8), tile, crowded, problem.page_size or 0)


def query_sweep_config(problem: Problem) -> QueryConfig:
    return _query_config(_backward_dims(problem), QUERY_SWEEP[table_width(problem)], False, 0)


def key_sweep_config(problem: Problem) -> KeyConfig:
    return KeyConfig(**vars(_backward_dims(problem)), **KEY_SWEEP[table_width(problem)]._asdict())


def _query_config(dims: Dims, tile: QueryTile, out_through_queries: bool, page_size: int) -> QueryConfig:
    return QueryConfig(**vars(dims), **tile._asdict(), out_through_queries=out_through_queries, page_size=page_size)


def _backward_dims(problem: Problem) -> Dims:
    least = min(table_width(problem), 128)
    return _dims(problem, padded(problem.qk_dim, least), padded(problem.v_dim, least))


def _dims(problem: Problem, qk_width: int, v_width: int, fp8: bool = False) -> Dims:
    qk, v = _pieces(problem.qk_dim, qk_width, 32 if fp8 else 16), _pieces(problem.v_dim, v_width, 16)
    return Dims(problem.qk_dim, qk_width, *qk, problem.v_dim, v_width, *v, problem.left != UNLIMITED)


def _pieces(dim: int, width: int, least: int) -> tuple[int, int]:
    half = width // 2
    return (half, padded(dim - half, least)) if half >= 64 and half < dim <= 3 * half // 2 else (width, 0)
