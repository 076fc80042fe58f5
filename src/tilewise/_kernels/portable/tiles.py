"""Tile sizes of the portable kernels, by GPU, dtype and head dim. Nothing is tuned at call time."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import triton

from tilewise._kernels.portable.tuning import tuned_tile
from tilewise._kernels.shared.gpu import Gpu, required_gpu
from tilewise._kernels.shared.integers import padded, table_width
from tilewise._kernels.shared.listing import PlannedMasks, plan_masks
from tilewise._kernels.shared.masks import MaskTraits, Patch, is_masked
from tilewise._kernels.shared.rule import ScoreTraits, traits_of
from tilewise._kernels.shared.views import is_aligned
from tilewise._problem import FP8_DTYPES, HALF_DTYPES, Problem, Tensors

Kernel = Literal["forward", "key_sweep", "query_sweep"]


class TileSizes(NamedTuple):
    """Queries by keys. Both are powers of two from 16 to 128, so no tile straddles two FP8 scales.

    `registers` caps a thread's registers, so that one more program fits a processor. Options that need more lift it.
    """

    rows: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None


@dataclass(frozen=True, kw_only=True)
class Config(ScoreTraits, MaskTraits):
    """All that a portable attention kernel is compiled for, besides its arguments' types.

    A score may have a second product, of `second_dim` columns. For latent keys that is their `front`, and `qk_dim`
    counts only what follows it. If `second_is_values`, one load serves that product and the output. With `v_groups`,
    a token's values have that many scales.
    """

    rows: int
    keys: int
    qk_dim: int
    qk_width: int
    v_dim: int
    v_width: int
    precision: str
    page_size: int
    fp8_pairs: bool
    front: int
    second_dim: int
    second_width: int
    second_is_values: bool
    v_groups: int


# By the larger padded head dim, from 64 up. The Hopper tiles were timed on an H100: forward up to 256, and
# backward up to 128. The other tables are sized to fit 99 KB of shared memory, the least of any supported GPU.
_HOPPER: dict[Kernel, dict[int, TileSizes]] = {
    "forward": {
        64: TileSizes(64, 64, 4, 3, 128),
        128: TileSizes(128, 64, 8, 3),
        256: TileSizes(128, 64, 8, 2),
        512: TileSizes(64, 32, 8, 2),
    },
    "key_sweep": {
        64: TileSizes(32, 64, 4, 3),
        128: TileSizes(32, 64, 4, 3),
        256: TileSizes(32, 64, 8, 2),
        512: TileSizes(16, 32, 8, 2),
    },
    "query_sweep": {
        64: TileSizes(64, 64, 4, 3, 168),
        128: TileSizes(128, 64, 8, 3),
        256: TileSizes(128, 32, 8, 2),
        512: TileSizes(32, 32, 8, 2),
    },
}
_OTHER: dict[Kernel, dict[int, TileSizes]] = {
    "forward": {
        64: TileSizes(128, 64, 4, 3),
        128: TileSizes(128, 32, 4, 3),
        256: TileSizes(64, 32, 4, 2),
        512: TileSizes(32, 16, 4, 2),
    },
    "key_sweep": {
        64: TileSizes(32, 64, 4, 3),
        128: TileSizes(32, 64, 4, 2),
        256: TileSizes(16, 32, 4, 2),
        512: TileSizes(16, 16, 4, 1),
    },
    "query_sweep": {
        64: TileSizes(64, 64, 4, 3),
        128: TileSizes(64, 32, 4, 2),
        256: TileSizes(32, 16, 4, 2),
        512: TileSizes(16, 16, 4, 1),
    },
}
# This needs sm_80's 163 KB under some options, and makes the backward pass a quarter faster.
_SM80: dict[Kernel, dict[int, TileSizes]] = {
    **_OTHER,
    "query_sweep": _OTHER["query_sweep"] | {256: TileSizes(64, 32, 4, 2)},
}
_FLOAT32: dict[Kernel, dict[int, TileSizes]] = {
    "forward": {
        64: TileSizes(64, 32, 8, 2),
        128: TileSizes(32, 16, 8, 2),
        256: TileSizes(32, 16, 8, 2),
        512: TileSizes(16, 16, 8, 1),
    },
    "key_sweep": {
        64: TileSizes(32, 32, 4, 2),
        128: TileSizes(16, 32, 4, 2),
        256: TileSizes(16, 16, 8, 1),
        512: TileSizes(16, 16, 8, 1),
    },
    "query_sweep": {
        64: TileSizes(32, 32, 4, 2),
        128: TileSizes(32, 16, 4, 2),
        256: TileSizes(16, 16, 8, 1),
        512: TileSizes(16, 16, 8, 1),
    },
}


class DecodeSizes(NamedTuple):
    """`block_bytes` is the size of one block of keys."""

    block_bytes: int
    warps: int
    stages: int
    programs_per_processor: int
    most_keys: int = 128


# The most queries of a sequence that the decode kernel takes. They share one list of blocks.
MOST_DECODED = 128
_DECODE = DecodeSizes(16384, 4, 3, 2)
# For a contiguous 16-bit cache. Pages, FP8 and float32 take more instructions, which a second program hides.
_HOPPER_DECODE = DecodeSizes(32768, 4, 3, 1)
# Half the block lets one short sequence fill the GPU. An uneven batch is slower with it.
_HOPPER_DECODE_ALONE = DecodeSizes(16384, 4, 4, 1)
# The fourth stage costs an H100 1 to 2%, while an H200's faster memory gains 3 to 5% by it.
_H100_DECODE_ALONE = _HOPPER_DECODE_ALONE._replace(stages=3)
# A deeper pipeline covers looking pages up: 10% faster at batch 64, but slower for one sequence.
_HOPPER_DECODE_PAGED = DecodeSizes(16384, 4, 5, 2)


def tile_for(kernel: Kernel, gpu: Gpu, dtype: torch.dtype, width: int) -> TileSizes:
    table = _FLOAT32 if dtype == torch.float32 else {80: _SM80, 90: _HOPPER}.get(gpu.capability, _OTHER)
    tile, tuned = table[kernel][width], tuned_tile(gpu.name, kernel, dtype, width)
    return tile if tuned is None or tuned == tile[:4] else TileSizes(*tuned)


def configure(kernel: Kernel, problem: Problem, tensors: Tensors) -> tuple[Config, dict[str, Any], PlannedMasks]:
    """A kernel's compile-time configuration, its launch options, and its masks."""
    tile = tile_for(kernel, required_gpu(problem.device), tensors.q.dtype, table_width(problem))
    plain = not is_masked(tensors) and tensors.bias is None and problem.functions.score is None
    plain = plain and not problem.dropout_p and problem.softcap is None
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers if plain else None}
    patch = (
        Patch(tile.keys, tile.rows, by_keys=True)
        if kernel == "key_sweep"
        else Patch(tile.rows, tile.keys, by_keys=False)
    )
    masks = plan_masks(problem, tensors, patch, lists_dense=False, reads_bits=True)
    return _config(problem, tensors, tile.rows, tile.keys, masks.traits), options, masks


def configure_decode(problem: Problem, tensors: Tensors, few: int) -> tuple[Config, dict[str, Any], PlannedMasks, int]:
    """Likewise for the decode kernel, with the number of programs to aim for on each processor."""
    width, float32 = table_width(problem), tensors.q.dtype == torch.float32
    tile = _decode_tile(problem, tensors)
    # Tensor cores take 16 rows whether they are used or not. Exact fp32 runs without them, and pays for each row.
    least_rows = 1 if float32 and _precision() == "ieee" else 16
    most_rows = 16 if float32 else max(16, min(64, 8192 // width))
    rows = min(max(triton.next_power_of_2(few * problem.group), least_rows), most_rows)
    keys = min(max(tile.block_bytes // (width * (4 if float32 else tensors.k.element_size())), 16), tile.most_keys)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    patch = Patch(MOST_DECODED, keys, by_keys=False)
    masks = plan_masks(problem, tensors, patch, lists_dense=False, reads_bits=False, heads_together=problem.group)
    return _config(problem, tensors, rows, keys, masks.traits), options, masks, tile.programs_per_processor


def configure_chosen(kernel: Kernel, problem: Problem, tensors: Tensors) -> tuple[Config, dict[str, Any]]:
    """Likewise for a kernel whose rows are the heads of one query."""
    tile = tile_for(kernel, required_gpu(problem.device), tensors.q.dtype, table_width(problem))
    rows = min(padded(problem.group), tile.rows)
    warps = tile.warps if rows == tile.rows or table_width(problem) == 512 else 4
    config = _config(problem, tensors, rows, tile.keys, MaskTraits(rows, tile.keys, by_keys=False))
    return config, {"num_warps": warps, "num_stages": tile.stages}


def configure_square(problem: Problem, tensors: Tensors, side: int) -> Config:
    """The configuration of a kernel with tiles of its own size, and no masks."""
    return _config(problem, tensors, side, side, MaskTraits(side, side, by_keys=False))


def _decode_tile(problem: Problem, tensors: Tensors) -> DecodeSizes:
    gpu = required_gpu(problem.device)
    if tensors.k.dtype not in HALF_DTYPES or gpu.capability != 90:
        return _DECODE
    alone = problem.sequences == 1 and not problem.batch_invariant
    if problem.page_size is not None:
        return _DECODE if alone else _HOPPER_DECODE_PAGED
    if not alone:
        return _HOPPER_DECODE
    return _H100_DECODE_ALONE if "H100" in gpu.name else _HOPPER_DECODE_ALONE


def _precision() -> str:
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def _loads_fp8_pairs(problem: Problem, tensors: Tensors) -> bool:
    narrow = tensors.v.dtype in FP8_DTYPES and tensors.q.dtype != torch.float32
    return narrow and problem.v_dim % 32 == 0 and is_aligned(tensors.v)


def _config(problem: Problem, tensors: Tensors, rows: int, keys: int, masks: MaskTraits) -> Config:
    qk_dim, second_dim = problem.qk_dim - problem.front, problem.front if tensors.qv is None else problem.v_dim
    grouped = tensors.v_scale is not None and tensors.v_scale.ndim == 4
    return Config(
        **traits_of(problem, tensors, masks),
        rows=rows,
        keys=keys,
        qk_dim=qk_dim,
        qk_width=padded(qk_dim, 32 if tensors.q.dtype in FP8_DTYPES else 16),
        v_dim=problem.v_dim,
        v_width=padded(problem.v_dim),
        precision=_precision() if tensors.q.dtype == torch.float32 else "tf32",
        page_size=problem.page_size or 0,
        fp8_pairs=rows < 64 and not second_dim and _loads_fp8_pairs(problem, tensors),
        front=problem.front,
        second_dim=second_dim,
        second_width=padded(second_dim),
        second_is_values=problem.values_in_keys or tensors.qv is not None,
        v_groups=tensors.v_scale.shape[3] if grouped else 0,  # type: ignore[union-attr]
    )
