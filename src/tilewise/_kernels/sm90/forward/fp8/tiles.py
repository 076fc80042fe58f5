"""Tile sizes of the kernel with both products in FP8."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from tilewise._kernels.shared.integers import table_width
from tilewise._kernels.shared.masks import MaskTraits, Patch
from tilewise._kernels.sm90.tiles import REGISTERS, QueryConfig, common_fields
from tilewise._problem import FP8_DTYPES, SCALE_BLOCK, Problem, Tensors


class Sizes(NamedTuple):
    """`groups` warpgroups of 64 queries, each with `query_slots` tiles of them.

    `order` is that of a step's products. They start "together"; or with the "scores ahead", which then run during the
    exponentials and need registers for a second block; or "in series", which spares the weights' registers. With
    `baton`, the warpgroups take turns to start them.

    With `loaded_slots` for v as it lies in memory, `transposing_warps` turn it over for two warpgroups. A product of
    256 columns leaves registers for 2 of them, and others for 4.

    The output goes to the bank every `keys_per_run` keys, a power of two.
    """

    groups: int
    keys: int
    key_slots: int
    value_slots: int
    query_slots: int
    order: Literal["together", "scores ahead", "in series"]
    baton: bool = False
    loaded_slots: int = 0
    transposing_warps: int = 4
    keys_per_run: int = 1024

    @property
    def patch(self) -> Patch:
        return Patch(64 * self.groups, self.keys, by_keys=False)

    @property
    def registers(self) -> int:
        """At the launch. Four transposing warps are one more warpgroup."""
        return REGISTERS[self.groups + (self.transposing_warps // 4 if self.loaded_slots else 0)]


# By the larger padded head dim. Started together, the products spill at 256, and on Triton 3.9 at 64.
SIZES = {
    64: Sizes(3, 128, 4, 4, 2, "in series"),
    128: Sizes(2, 128, 4, 4, 2, "scores ahead"),
    256: Sizes(2, 128, 2, 2, 1, "in series"),
}
CACHED_SIZES = {
    64: Sizes(2, 128, 4, 3, 2, "scores ahead", loaded_slots=3),
    128: Sizes(2, 128, 3, 2, 2, "together", loaded_slots=3),
    256: Sizes(2, 64, 2, 2, 1, "together", loaded_slots=2, transposing_warps=2),
}


@dataclass(frozen=True, kw_only=True)
class Fp8Config(QueryConfig):
    """`sums_exact` keeps the sums of the weights before rounding, which the log-sum-exp needs."""

    order: str
    loaded_slots: int
    transposing_warps: int
    quantizes_queries: bool
    sums_exact: bool
    k_scale_by_block: bool
    keys_per_run: int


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
        overlap=True,
        page_size=problem.page_size or 0,
        quantizes_queries=tensors.q.dtype not in FP8_DTYPES,
        sums_exact=problem.stat_planes > 0,
        k_scale_by_block=k_scale_by_block,
    )
