"""Tile sizes of the Hopper kernels, by head dim, measured on an H100. Nothing is tuned at call time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from tilewise._kernels.gluon.descriptors import is_addressable
from tilewise._kernels.shared.integers import padded, table_width
from tilewise._kernels.shared.masks import MaskTraits, Patch, is_masked
from tilewise._kernels.shared.rule import ScoreTraits, traits_of
from tilewise._kernels.shared.views import varies_by_row
from tilewise._problem import FP8_DTYPES, HALF_DTYPES, UNLIMITED, Problem, Tensors

# The registers of each thread at launch, by warpgroups that compute. The loading warp then gives most of its up.
REGISTERS = {2: 168, 3: 128}


class QuerySizes(NamedTuple):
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

    @property
    def patch(self) -> Patch:
        return Patch(64 * self.groups, self.keys, by_keys=False)


# By the larger padded head dim, but for 96, which stands for 65 to 96, and 192, for a wider q with a V of up to 128.
FORWARD = {
    # A third warpgroup hides more than overlap does.
    64: QuerySizes(3, 128, 4, 4, 2),
    # The baton gains 5% here, and under 1% at wider heads.
    96: QuerySizes(3, 64, 4, 4, 2, overlap=True, baton=True),
    # More slots gain nothing. Three warpgroups with 64 keys gain 1% at 8192 tokens, and lose 3% at 1024.
    128: QuerySizes(2, 128, 2, 2, overlap=True),
    192: QuerySizes(3, 64, 2, 3, overlap=True),
    256: QuerySizes(2, 64, 2, 2, overlap=True),
}
# Pages take many small loads, and a third warpgroup gives the loading warp more time for each.
FORWARD_PAGED = {**FORWARD, 128: QuerySizes(3, 64, 4, 4, 2, overlap=True)}
# Dropout's arithmetic wants the overlap, which gains 9%, and the baton, which gains 2%.
FORWARD_WITH_DROPOUT = {**FORWARD, 64: FORWARD[96]}
FORWARD_FP8 = {
    64: QuerySizes(3, 128, 4, 4, 2),
    96: QuerySizes(3, 64, 4, 4, 2, overlap=True, baton=True),
    128: QuerySizes(3, 64, 4, 4, 2, overlap=True),
    192: QuerySizes(3, 64, 3, 3, overlap=True),
    256: QuerySizes(2, 64, 3, 2, overlap=True),
}
# For masks, a bias and a user's function: two warpgroups match a block mask's 128 rows, and have registers to spare.
FORWARD_PAIRWISE = {
    64: QuerySizes(2, 128, 4, 4, 2, overlap=True),
    # The baton gains 1 to 3% here.
    96: FORWARD[128]._replace(baton=True),
    128: FORWARD[128]._replace(baton=True),
    192: FORWARD[256],
    256: FORWARD[256],
}
# A staged bias has a slot beside each of the keys'.
FORWARD_WITH_BIAS = {
    **FORWARD_PAIRWISE,
    64: QuerySizes(2, 128, 3, 2, overlap=True),
    96: FORWARD[128],
    128: FORWARD[128],
}
# Up to head dim 64, the short kernel is the faster one while a query sees no more keys than this. At head dim 128 it
# is 6 to 36% slower than the persistent one, and with blocks of 128 keys or a third slot up to 23% slower.
SHORT, SHORT_KEYS = QuerySizes(1, 64, 2, 2), 640
_TILE_BYTES = 224 << 10
QUERY_SWEEP = {
    64: QuerySizes(2, 128, 4, 4),
    128: QuerySizes(2, 128, 2, 2),
    192: QuerySizes(2, 64, 2, 2),
    256: QuerySizes(2, 64, 2, 1),
}
QUERY_SWEEP_WITH_BIAS = {64: QuerySizes(2, 128, 2, 2), 128: QuerySizes(2, 64, 3, 3)}


class KeySizes(NamedTuple):
    """With `baton`, the two warpgroups take turns at the exponentials, so one's lie beside the other's products."""

    keys: int
    rows: int
    key_slots: int
    stream_slots: int = 2
    baton: bool = False
    relays: bool = False

    @property
    def patch(self) -> Patch:
        return Patch(self.keys, self.rows, by_keys=True)


# At 64 the baton gains 4%. At 128 it gains nothing, and a second slot for keys does not fit. A third
# slot for the stream gains 5% beside the relay, and under 1% elsewhere.
KEY_SWEEP = {
    64: KeySizes(128, 128, 2, baton=True),
    128: KeySizes(128, 64, 1),
    192: KeySizes(64, 64, 1, stream_slots=3, relays=True),
    256: KeySizes(64, 64, 1),
}


@dataclass(frozen=True, kw_only=True)
class Config(ScoreTraits, MaskTraits):
    """A head dim lies in a tile of `width` columns, and is multiplied in the pieces `first` and `rest`.

    Unless it is `windowed`, the band is tested on one side only.
    """

    qk_dim: int
    qk_width: int
    qk_first: int
    qk_rest: int
    v_dim: int
    v_width: int
    v_first: int
    v_rest: int
    windowed: bool


@dataclass(frozen=True, kw_only=True)
class QueryConfig(Config):
    """An `optimistic` kernel takes no maximum once every row has one. It knows when from the band, or it `votes`."""

    groups: int
    keys: int
    key_slots: int
    value_slots: int
    query_slots: int
    overlap: bool
    baton: bool
    optimistic: bool = False
    votes: bool = False
    halves_first_block: bool = False
    out_through_queries: bool = False
    page_size: int = 0


@dataclass(frozen=True, kw_only=True)
class KeyConfig(Config):
    """The tensor cores subtract a row statistic wherever nothing stands between the product and the subtraction."""

    keys: int
    rows: int
    key_slots: int
    stream_slots: int
    baton: bool
    relays: bool
    adds_lse: bool
    adds_delta: bool
    groups: int = 2


def may_be_short(problem: Problem, tensors: Tensors) -> bool:
    """Whether the short kernel would take this call at some length."""
    return table_width(problem) == 64 and not problem.ragged and tensors.captured is None


def is_short(problem: Problem, tensors: Tensors) -> bool:
    """Judged by the middle query."""
    diagonal = problem.k_length - problem.q_length // 2
    seen = min(diagonal + problem.right, problem.k_length) - max(diagonal - problem.left, 0)
    return may_be_short(problem, tensors) and min(seen, problem.chunk or seen) <= SHORT_KEYS


def forward_sizes(problem: Problem, tensors: Tensors) -> QuerySizes:
    if _is_pairwise(problem, tensors):
        table = FORWARD_PAIRWISE if stageable_bias(problem, tensors) is None else FORWARD_WITH_BIAS
    elif tensors.q.dtype in FP8_DTYPES:
        table = FORWARD_FP8
    elif problem.page_size is not None:
        table = FORWARD_PAGED
    else:
        table = FORWARD_WITH_DROPOUT if problem.dropout_p else FORWARD
    if problem.qk_dim > 128 >= problem.v_dim:
        return table[192]
    return table[96 if 64 < problem.v_dim <= problem.qk_dim <= 96 else table_width(problem)]


def short_config(problem: Problem, tensors: Tensors, masks: MaskTraits) -> QueryConfig:
    return QueryConfig(**common_fields(problem, tensors, masks, 32), **SHORT._asdict())


def forward_config(problem: Problem, tensors: Tensors, sizes: QuerySizes, masks: MaskTraits) -> QueryConfig:
    # Words gain 3 to 6% under a sparse mask and 2% in a window. The backward and sm_80 kernels lose up to 2% by them.
    common = common_fields(problem, tensors, masks, 32) | {"tests_words": True}
    qk_width, v_width = common["qk_width"], common["v_width"]
    qk_rows = 64 * sizes.groups * sizes.query_slots + sizes.keys * sizes.key_slots
    v_rows = 64 * sizes.groups + sizes.keys * sizes.value_slots
    biases = 0 if stageable_bias(problem, tensors) is None else 64 * sizes.groups * sizes.keys * sizes.key_slots
    # Where there is no room for a tile of its own, the output leaves through the queries'.
    crowded = qk_width * tensors.q.element_size() * qk_rows + 2 * (v_width * v_rows + biases) > _TILE_BYTES
    assert not crowded or (qk_width >= v_width and tensors.q.dtype not in FP8_DTYPES)
    pairwise, may_skip_maximum = _is_pairwise(problem, tensors), not problem.functions.max_scores
    return QueryConfig(
        **common,
        **sizes._asdict(),
        optimistic=may_skip_maximum and (pairwise or common["steady"]),
        votes=may_skip_maximum and pairwise,
        halves_first_block=sizes.keys > 64 and not pairwise,
        out_through_queries=crowded,
        page_size=problem.page_size or 0,
    )


def query_sweep_sizes(problem: Problem, tensors: Tensors) -> QuerySizes:
    table = QUERY_SWEEP if stageable_bias(problem, tensors) is None else QUERY_SWEEP_WITH_BIAS
    return table[192 if problem.qk_dim > 128 >= problem.v_dim else table_width(problem)]


def query_sweep_config(problem: Problem, tensors: Tensors, sizes: QuerySizes, masks: MaskTraits) -> QueryConfig:
    return QueryConfig(**common_fields(problem, tensors, masks, min(table_width(problem), 128)), **sizes._asdict())


def key_sweep_sizes(problem: Problem) -> KeySizes:
    """Past 192 columns, the relay's keys would not fit the registers beside dV."""
    return KEY_SWEEP[192 if 192 >= problem.qk_dim > 128 >= problem.v_dim else table_width(problem)]


def key_sweep_config(problem: Problem, tensors: Tensors, sizes: KeySizes, masks: MaskTraits) -> KeyConfig:
    common = common_fields(problem, tensors, masks, min(table_width(problem), 128))
    # A user's function may give NaN for the queries past the end, whose weights only a mask then makes 0.
    common["windowed"] |= problem.functions.score is not None
    # A staged bias takes the addends' room.
    adds_delta = not problem.dropout_p and stageable_bias(problem, tensors) is None
    # Where scores take more work, as under dropout, the baton gains nothing.
    sizes = sizes._replace(baton=sizes.baton and common["linear"] and adds_delta)
    return KeyConfig(**common, **sizes._asdict(), adds_lse=common["linear"], adds_delta=adds_delta)


def stageable_bias(problem: Problem, tensors: Tensors) -> Tensor | None:
    """The bias without its repeats, if TMA is to bring it in. The workers load any other straight from memory."""
    if tensors.bias is None or tensors.bias.dtype not in HALF_DTYPES or table_width(problem) > 128:
        return None
    bias = tensors.bias.expand(problem.pairs_shape)
    bias = bias[tuple(slice(None if stride else 1) for stride in bias.stride()[:2])]
    return bias if varies_by_row(bias) and bias.stride(3) == 1 and is_addressable(bias, ragged=False) else None


def _is_pairwise(problem: Problem, tensors: Tensors) -> bool:
    return is_masked(tensors) or tensors.bias is not None or problem.functions.score is not None


def common_fields(problem: Problem, tensors: Tensors, masks: MaskTraits, least_width: int) -> dict[str, Any]:
    fields = traits_of(problem, tensors, masks) | {"windowed": problem.left != UNLIMITED or problem.chunk is not None}
    for name, dim, least in (("qk", problem.qk_dim, 32 // tensors.q.element_size()), ("v", problem.v_dim, 16)):
        width = padded(dim, least_width)
        first, rest = dim_pieces(dim, width, least)
        fields |= {f"{name}_dim": dim, f"{name}_width": width, f"{name}_first": first, f"{name}_rest": rest}
    return fields


def dim_pieces(dim: int, width: int, least: int) -> tuple[int, int]:
    half = width // 2
    return (half, padded(dim - half, least)) if half >= 64 and half < dim <= 3 * half // 2 else (width, 0)
