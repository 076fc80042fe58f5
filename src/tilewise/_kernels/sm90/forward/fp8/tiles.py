"""Tile sizes of the kernel with both products in FP8."""

from dataclasses import dataclass
from typing import NamedTuple

from tilewise._kernels.shared.integers import table_width
from tilewise._kernels.shared.masks import MaskTraits, Patch
from tilewise._kernels.sm90.tiles import REGISTERS, QueryConfig, common_fields
from tilewise._problem import FP8_DTYPES, SCALE_BLOCK, Problem, Tensors


class Sizes(NamedTuple):
    """`groups` warpgroups of 64 queries, each with `query_slots` tiles of them.

    With `loaded_slots` for v as it lies in memory, `transposing_warps` turn it over for two warpgroups. A product of
    256 columns leaves registers for 2 of them, and others for 4.

    A `wide_bank` holds float32.
    """

    groups: int
    keys: int
    key_slots: int
    value_slots: int
    query_slots: int
    wide_bank: bool
    loaded_slots: int = 0
    transposing_warps: int = 4

    @property
    def patch(self) -> Patch:
        return Patch(64 * self.groups, self.keys, by_keys=False)

    @property
    def registers(self) -> int:
        """At the launch. Four transposing warps are one more warpgroup."""
        return REGISTERS[self.groups + (self.transposing_warps // 4 if self.loaded_slots else 0)]


# By the larger padded head dim. At 128, two warpgroups are 5% slower than three. Turns at the tensor cores lose.
SIZES = {
    64: Sizes(3, 128, 4, 4, 2, wide_bank=True),
    128: Sizes(3, 128, 3, 3, 1, wide_bank=True),
    256: Sizes(2, 128, 2, 2, 1, wide_bank=False),
}
CACHED_SIZES = {
    64: Sizes(2, 128, 4, 3, 2, wide_bank=True, loaded_slots=3),
    128: Sizes(2, 128, 3, 2, 1, wide_bank=True, loaded_slots=3),
    256: Sizes(2, 64, 2, 2, 1, wide_bank=False, loaded_slots=2, transposing_warps=2),
}


@dataclass(frozen=True, kw_only=True)
class Fp8Config(QueryConfig):
    """`sums_exact` keeps the sums of the weights before rounding, which the log-sum-exp and sinks need."""

    wide_bank: bool
    loaded_slots: int
    transposing_warps: int
    quantizes_queries: bool
    sums_exact: bool
    k_scale_by_block: bool


def sizes_of(problem: Problem) -> Sizes:
    return (CACHED_SIZES if problem.cached else SIZES)[table_width(problem)]


def fp8_config(problem: Problem, tensors: Tensors, sizes: Sizes, masks: MaskTraits) -> Fp8Config:
    k_scale_by_block = tensors.k_scale is not None and tensors.k_scale.ndim == 3
    assert sizes.keys <= SCALE_BLOCK or not k_scale_by_block, "a block of keys has one scale"
    # q is in FP8 by the time of its product.
    fields = common_fields(problem, tensors._replace(q=tensors.k), masks, 64 if sizes.loaded_slots else 32)
    fields["v_first"], fields["v_rest"] = fields["v_width"], 0
    return Fp8Config(
        **fields,
        **sizes._asdict(),
        overlap=False,
        baton=False,
        page_size=problem.page_size or 0,
        quantizes_queries=tensors.q.dtype not in FP8_DTYPES,
        sums_exact=problem.stat_planes > 0 or tensors.sinks is not None,
        k_scale_by_block=k_scale_by_block,
    )
