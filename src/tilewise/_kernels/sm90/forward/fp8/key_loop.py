"""One warpgroup's loop over the key blocks of a tile. Each step makes one block's scores and the last one's output."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.gluon import ptx, softmax
from tilewise._kernels.gluon.fragments import lane_sums_of, per_row
from tilewise._kernels.gluon.key_source import KeyRings, both_moved
from tilewise._kernels.gluon.rings import Ring, acquire, held, release
from tilewise._kernels.gluon.scoring import Fetched, Rows
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.shared.walks import Block, Cursor, Walk, block_count, cursor_at, step_down
from tilewise._kernels.sm90.baton import pass_baton, take_baton
from tilewise._kernels.sm90.forward.fp8.bank import deposit, open_bank, with_balance
from tilewise._kernels.sm90.forward.fp8.queries import quantize_queries
from tilewise._kernels.sm90.forward.fp8.weights import Level, Lowered, lower, lower_carefully, weights_of
from tilewise._kernels.sm90.products import blank, start_scores

# The narrowest product that wgmma makes.
_SUMMING_COLUMNS = gl.constexpr(8)


class Room(NamedTuple):
    """A warpgroup's shared memory besides the keys and values. `summing` is what `new_summing_tile` made."""

    queries: Ring
    bank: Any
    summing: Any


class Totals(NamedTuple):
    """The output, and each lane's share of the sums of the weights, before and after their rounding."""

    out: Any
    exact_sums: Any
    rounded_sums: Any


class Progress(NamedTuple):
    """`rings` are at the last block that was scored, whose exponents or weights are `waiting` for their product."""

    cursor: Cursor
    rings: KeyRings
    level: Level
    waiting: Any
    totals: Totals


@gluon.jit
def new_summing_tile(KEYS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Times the weights, it gives columns that add up to each row's sum."""
    SHAPE: gl.constexpr = [_SUMMING_COLUMNS, KEYS]
    shares = gl.full(SHAPE, 1 / _SUMMING_COLUMNS, gl.float32, gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(KEYS, 128), 8)
    tile = gl.allocate_shared_memory(gl.float8e4nv, SHAPE, LAYOUT, shares.to(gl.float8e4nv))
    fence_async_shared()
    return tile


@gluon.jit
def before_any_block(config: gl.constexpr) -> tuple:
    row_max, lane_sums = softmax.before_any_block(blank(config.keys, 8))
    return row_max, Totals(blank(config.v_width, 8), lane_sums, lane_sums_of(blank(_SUMMING_COLUMNS, 8)))


@gluon.jit
def attend(
    walk: Walk, rows: Rows, rings: KeyRings, room: Room, rule: Rule, GROUP: gl.constexpr, config: gl.constexpr
) -> tuple:
    """Each row's maximum and its totals, for a walk of at least one block."""
    BLOCKS_PER_RUN: gl.constexpr = config.keys_per_run // config.keys
    banked_max, totals = before_any_block(config)
    factor = rows.factor
    if not config.k_scale_by_block:
        factor = scaled_by(factor, rule.k_scale, rows.sequence, rows.kv_head, 0)
    if config.quantizes_queries:
        queries, scales = quantize_queries(room.queries, config)
        room, factor = Room(queries, room.bank, room.summing), per_row(scales, blank(config.keys, 8)) * factor
    rows = Rows(rows.sequence, rows.head, rows.kv_head, rows.span, rows.band, rows.first, factor)
    cursor, block = step_down(cursor_at(walk, walk.stop - 1))
    fetched = _fetch(rule, rows, block, config)
    query_tile, key_tile = acquire(room.queries), acquire(rings.k)
    take_baton(GROUP, config)
    pending = start_scores(query_tile, key_tile, config.qk_first, config.qk_rest)
    pass_baton(GROUP, config)
    products = warpgroup_mma_wait(0, deps=[pending])
    release(rings.k)
    lowered = lower_carefully(products, banked_max, fetched, rule, rows, config)
    if config.order == "scores ahead":
        waiting = lowered.exponents
    else:
        waiting, totals = _weigh(lowered.exponents, totals, config)

    progress = Progress(cursor, rings, lowered.level, waiting, totals)
    for step in range(1, block_count(walk)):
        if config.order == "in series":
            progress = _step_in_series(progress, rows, room, rule, GROUP, config)
        else:
            progress = _step(progress, rows, room, rule, GROUP, config)
        if (step & (BLOCKS_PER_RUN - 1)) == 0:
            if step == BLOCKS_PER_RUN:
                open_bank(room.bank, progress.totals.out)
            progress, banked_max = _end_run(progress, room.bank, banked_max), progress.level.row_max
    release(room.queries)

    row_max, totals, values = progress.level.row_max, progress.totals, progress.rings.v
    if config.order == "scores ahead":
        weights, totals = _weigh(progress.waiting, totals, config)
    else:
        weights = progress.waiting
    totals = _finish_output(_start_output(weights, acquire(values), room, totals, config), totals, config)
    release(values)
    if block_count(walk) > BLOCKS_PER_RUN:
        totals = _with_output(totals, with_balance(room.bank, gl.exp2(banked_max - row_max), totals.out))
    return row_max, totals


@gluon.jit
def _step(
    progress: Progress, rows: Rows, room: Room, rule: Rule, GROUP: gl.constexpr, config: gl.constexpr
) -> Progress:
    following, totals = both_moved(progress.rings, 1), progress.totals
    keys, values = following.k, progress.rings.v
    cursor, block = step_down(progress.cursor)
    fetched = _fetch(rule, rows, block, config)
    key_tile, value_tile = acquire(keys), acquire(values)
    take_baton(GROUP, config)
    pending_products = start_scores(held(room.queries, block.place), key_tile, config.qk_first, config.qk_rest)
    if config.order == "together":
        weights = progress.waiting
    else:
        # Otherwise ptxas holds most of the scores back until the exponentials are done.
        ptx.keep_branch()
        weights, totals = _weigh(progress.waiting, totals, config)
    pending_output = _start_output(weights, value_tile, room, totals, config)
    pass_baton(GROUP, config)
    products = warpgroup_mma_wait(len(pending_output), deps=[pending_products])
    release(keys)
    lowered = lower(products, progress.level, fetched, rule, rows, config)
    totals = _finish_output(pending_output, totals, config)
    release(values)
    if lowered.rose:
        totals = _corrected(totals, lowered)
    if config.order == "together":
        waiting, totals = _weigh(lowered.exponents, totals, config)
    else:
        waiting = lowered.exponents
    return Progress(cursor, following, lowered.level, waiting, totals)


@gluon.jit
def _step_in_series(
    progress: Progress, rows: Rows, room: Room, rule: Rule, GROUP: gl.constexpr, config: gl.constexpr
) -> Progress:
    following, weights, totals = both_moved(progress.rings, 1), progress.waiting, progress.totals
    keys, values = following.k, progress.rings.v
    cursor, block = step_down(progress.cursor)
    fetched = _fetch(rule, rows, block, config)
    key_tile, value_tile = acquire(keys), acquire(values)
    take_baton(GROUP, config)
    pending_output = _start_output(weights, value_tile, room, totals, config)
    totals = _finish_output(pending_output, totals, config)
    pending_products = start_scores(held(room.queries, block.place), key_tile, config.qk_first, config.qk_rest)
    pass_baton(GROUP, config)
    release(values)
    products = warpgroup_mma_wait(0, deps=[pending_products])
    release(keys)
    lowered = lower(products, progress.level, fetched, rule, rows, config)
    if lowered.rose:
        totals = _corrected(totals, lowered)
    waiting, totals = _weigh(lowered.exponents, totals, config)
    return Progress(cursor, following, lowered.level, waiting, totals)


@gluon.jit
def _fetch(rule: Rule, rows: Rows, block: Block, config: gl.constexpr) -> Fetched:
    """Unless k has a scale for each block, that is part of the rows' factor."""
    factor = rows.factor
    if config.k_scale_by_block:
        factor = scaled_by(factor, rule.k_scale, rows.sequence, rows.kv_head, block.number * config.keys)
    return Fetched(block, factor, (), ())


@gluon.jit
def _weigh(exponents: gl.tensor, totals: Totals, config: gl.constexpr) -> tuple:
    out, exact_sums, rounded_sums = totals
    if config.sums_exact:
        exact_sums += lane_sums_of(gl.exp2(exponents))
    return weights_of(exponents, out, config), Totals(out, exact_sums, rounded_sums)


@gluon.jit
def _start_output(
    weights: gl.tensor, value_tile: gl.shared_memory_descriptor, room: Room, totals: Totals, config: gl.constexpr
) -> tuple:
    operand = ptx.unpack_e4m3(weights)
    pending: gl.tuple = ()
    if config.sums_rounded:
        # A new accumulator for each block, since a long sum of positive numbers would lose the most.
        sums = blank(_SUMMING_COLUMNS, 8)
        summed = gl.convert_layout(operand, gl.DotOperandLayout(0, sums.type.layout, 4), assert_trivial=True)
        pending += (warpgroup_mma(summed, room.summing.permute([1, 0]), sums, use_acc=False, is_async=True),)
    pending += (warpgroup_mma(operand, value_tile.permute([1, 0]), totals.out, is_async=True),)
    return pending


@gluon.jit
def _finish_output(pending: gl.tuple, totals: Totals, config: gl.constexpr) -> Totals:
    rounded_sums = totals.rounded_sums
    if config.sums_rounded:
        sums, out = warpgroup_mma_wait(0, deps=[pending[0], pending[1]])
        rounded_sums += lane_sums_of(sums)
    else:
        out = warpgroup_mma_wait(0, deps=[pending[0]])
    return Totals(out, totals.exact_sums, rounded_sums)


@gluon.jit
def _corrected(totals: Totals, lowered: Lowered) -> Totals:
    ptx.keep_branch()
    out, exact_sums, rounded_sums = totals
    return Totals(
        out * per_row(lowered.correction, out),
        exact_sums * per_row(lowered.correction, exact_sums),
        rounded_sums * per_row(lowered.correction, rounded_sums),
    )


@gluon.jit
def _end_run(progress: Progress, bank: gl.shared_memory_descriptor, banked_max: gl.tensor) -> Progress:
    remainder = deposit(bank, gl.exp2(banked_max - progress.level.row_max), progress.totals.out)
    totals = _with_output(progress.totals, remainder)
    return Progress(progress.cursor, progress.rings, progress.level, progress.waiting, totals)


@gluon.jit
def _with_output(totals: Totals, out: gl.tensor) -> Totals:
    return Totals(out, totals.exact_sums, totals.rounded_sums)
