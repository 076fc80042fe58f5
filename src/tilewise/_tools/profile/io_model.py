"""The bytes that each algorithm should move. docs/ladder.md derives these counts."""

from typing import NamedTuple

from tilewise._tools.profile.workload import DTYPES, DenseWorkload
from tilewise.ladder._catalog import Rung
from tilewise.ladder._sizes import DECODE_TILE, TENSOR_CORE_TILE, fp32_tile

_FP32 = 4


class Traffic(NamedTuple):
    # What the SMs ask of memory: the papers' count, which knows no cache. None where the tile is chosen at run time.
    requested: int | None
    # What gets past L2, which is taken to keep data that is used again if all of it fits, and none of it if not.
    hbm: int


def least_traffic(workload: DenseWorkload) -> int:
    """q, k and v read once, and the output written once."""
    rows = 2 * workload.queries + 2 * workload.keys
    return workload.batch * workload.heads * rows * workload.dim * DTYPES[workload.dtype].itemsize


def predict(entry: Rung, workload: DenseWorkload, l2_bytes: int) -> Traffic:
    if entry.needs == "pytorch":
        moved = _stored_scores(entry.name, workload)
        return Traffic(moved, moved)
    if entry.name == "keys_outer":
        return _keys_outer(workload, l2_bytes)
    if entry.name == "warp_specialised":
        return Traffic(None, least_traffic(workload))
    if entry.branch == "decode":
        return _queries_outer(workload, DECODE_TILE, l2_bytes, skips=False)
    if entry.branch == "fp8":
        return _fp8(workload, l2_bytes)
    tile = fp32_tile(workload.dim) if DTYPES["fp32"] in entry.dtypes else TENSOR_CORE_TILE
    return _queries_outer(workload, tile, l2_bytes, skips=entry.name == "causal_skip" or entry.uses_tma)


def _stored_scores(name: str, workload: DenseWorkload) -> int:
    """Every PyTorch operation reads its operands from HBM and writes its result there."""
    size = DTYPES[workload.dtype].itemsize
    # The product writes a score. A causal mask reads it, with a byte of mask, and writes it again.
    make = size + (2 * size + 1 if workload.causal else 0)
    exponentiate = (size + _FP32) + 2 * _FP32
    reduce = size + _FP32
    weigh = (_FP32 + size if size < _FP32 else 0) + size
    per_score = {
        "textbook": make + 2 * size + size,
        "online_softmax": 2 * (make + exponentiate) + reduce + weigh,
        "tiled": make + exponentiate + reduce + weigh,
    }[name]
    return least_traffic(workload) + per_score * workload.batch * workload.heads * workload.queries * workload.keys


def _keys_outer(workload: DenseWorkload, l2_bytes: int) -> Traffic:
    size = DTYPES[workload.dtype].itemsize
    rows = workload.batch * workload.heads * workload.queries
    queries, state = rows * workload.dim * size, rows * (workload.dim + 2) * _FP32
    key_blocks = -(-workload.keys // fp32_tile(workload.dim)[1])
    # The state is also written once to start it, and read once to narrow the output.
    once = least_traffic(workload) - queries + 2 * state
    requested = once + key_blocks * (queries + 2 * state)
    # Every head runs at the same time, so all their queries and states compete for L2.
    return Traffic(requested, once + queries + 2 * state if queries + state <= l2_bytes else requested)


def _queries_outer(
    workload: DenseWorkload, tile: tuple[int, int], l2_bytes: int, *, skips: bool, key_size: int | None = None
) -> Traffic:
    size = DTYPES[workload.dtype].itemsize
    rows, keys = tile
    keys_read = 0
    for first_row in range(0, workload.queries, rows):
        seen = first_row + rows + workload.keys - workload.queries if skips and workload.causal else workload.keys
        keys_read += min(-(-seen // keys) * keys, workload.keys)
    heads, key_bytes = workload.batch * workload.heads, 2 * workload.dim * (key_size or size)
    own = workload.queries * workload.dim * (size + (key_size or size))
    requested = heads * (own + keys_read * key_bytes)
    # Programs start head by head, so those that run together read the same keys and values.
    fits = workload.keys * key_bytes <= l2_bytes
    return Traffic(requested, heads * (own + workload.keys * key_bytes) if fits else requested)


def _fp8(workload: DenseWorkload, l2_bytes: int) -> Traffic:
    size = DTYPES[workload.dtype].itemsize
    columns = workload.batch * workload.heads * workload.dim
    # An input is read to find its scale, read again and written in FP8. Then v is read and written to transpose it.
    prepare = columns * ((workload.queries + 2 * workload.keys) * (2 * size + 1) + 2 * workload.keys)
    requested, hbm = _queries_outer(workload, TENSOR_CORE_TILE, l2_bytes, skips=True, key_size=1)
    return Traffic(prepare + (requested or 0), prepare + hbm)
