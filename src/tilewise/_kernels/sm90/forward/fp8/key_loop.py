"""One warpgroup's loop over the key blocks of a tile. Each step makes one block's scores and the last one's output."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.gluon import ptx, softmax
from tilewise._kernels.gluon.fragments import per_row
from tilewise._kernels.gluon.key_source import KeyRings, both_moved
from tilewise._kernels.gluon.rings import Ring, acquire, held, release
from tilewise._kernels.gluon.scoring import Fetched, Rows
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.shared.walks import Block, Cursor, Walk, block_count, cursor_at, step_down
from tilewise._kernels.sm90.baton import pass_baton, take_baton
from tilewise._kernels.sm90.forward.fp8.bank import deposit, open_bank, with_balance
from tilewise._kernels.sm90.forward.fp8.queries import quantize_queries
from tilewise._kernels.sm90.forward.fp8.weights import Coded, Level, encode, encode_carefully, exact_sums_of, weights_of
from tilewise._kernels.sm90.products import blank, start_scores


class Room(NamedTuple):
    """A warpgroup's shared memory besides the keys and values."""

    queries: Ring
    bank: Any


class Totals(NamedTuple):
    """The output, and each lane's share of the sums of the weights, before and after their rounding."""

    out: Any
    exact_sums: Any
    rounded_sums: Any


class Progress(NamedTuple):
    """`rings` are at the last block that was scored, whose codes or weights are `waiting` for their product."""

    cursor: Cursor
    rings: KeyRings
    level: Level
    waiting: Any
    totals: Totals


@gluon.jit
def before_any_block(config: gl.constexpr) -> tuple:
    row_max, lane_sums = softmax.before_any_block(blank(config.keys, 8))
    return row_max, Totals(blank(config.v_width, 8), lane_sums, lane_sums)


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
        room, factor = Room(queries, room.bank), per_row(scales, blank(config.keys, 8)) * factor
    rows = Rows(rows.sequence, rows.head, rows.kv_head, rows.span, rows.band, rows.first, factor)
    cursor, block = step_down(cursor_at(walk, walk.stop - 1))
    fetched = _fetch(rule, rows, block, config)
    query_tile, key_tile = acquire(room.queries), acquire(rings.k)
    take_baton(GROUP, config)
    pending = start_scores(query_tile, key_tile, config.qk_first, config.qk_rest)
    pass_baton(GROUP, config)
    products = warpgroup_mma_wait(0, deps=[pending])
    release(rings.k)
    coded = encode_carefully(products, banked_max, fetched, rule, rows, config)
    if config.order == "scores ahead":
        waiting = coded.codes
    else:
        waiting, totals = _weigh(coded.codes, totals, config)

    progress = Progress(cursor, rings, coded.level, waiting, totals)
    for step in range(1, block_count(walk)):
        may_sink = (step > 1) & ((step & (BLOCKS_PER_RUN - 1)) == 1)
        if config.order == "banking":
            progress, banked_max = _step_banking(progress, step, banked_max, rows, room, rule, GROUP, config)
        elif config.order == "in series":
            progress = _step_in_series(progress, may_sink, rows, room, rule, GROUP, config)
        else:
            progress = _step(progress, may_sink, rows, room, rule, GROUP, config)
        if config.order != "banking" and (step & (BLOCKS_PER_RUN - 1)) == 0:
            if step == BLOCKS_PER_RUN:
                open_bank(room.bank, progress.totals.out)
            progress, banked_max = _end_run(progress, room.bank, banked_max), progress.level.score
    release(room.queries)

    row_max, totals, values = progress.level.score, progress.totals, progress.rings.v
    if config.order == "scores ahead":
        weights, totals = _weigh(progress.waiting, totals, config)
    else:
        weights = progress.waiting
    totals = _finish_output(_start_output(weights, acquire(values), totals), totals)
    release(values)
    if block_count(walk) > BLOCKS_PER_RUN:
        totals = _with_output(totals, with_balance(room.bank, gl.exp2(banked_max - row_max), totals.out))
    return row_max, totals


@gluon.jit
def _step(
    progress: Progress,
    may_sink: gl.tensor,
    rows: Rows,
    room: Room,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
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
        # Otherwise ptxas holds most of the scores back until the weights are done.
        ptx.keep_branch()
        weights, totals = _weigh(progress.waiting, totals, config)
    pending_output = _start_output(weights, value_tile, totals)
    pass_baton(GROUP, config)
    products = warpgroup_mma_wait(1, deps=[pending_products])
    release(keys)
    coded = encode(products, progress.level, may_sink, totals.rounded_sums, fetched, rule, rows, config)
    totals = _finish_output(pending_output, totals)
    release(values)
    if coded.moved:
        totals = _corrected(totals, coded)
    if config.order == "together":
        waiting, totals = _weigh(coded.codes, totals, config)
    else:
        waiting = coded.codes
    return Progress(cursor, following, coded.level, waiting, totals)


@gluon.jit
def _step_in_series(
    progress: Progress,
    may_sink: gl.tensor,
    rows: Rows,
    room: Room,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> Progress:
    following, weights, totals = both_moved(progress.rings, 1), progress.waiting, progress.totals
    keys, values = following.k, progress.rings.v
    cursor, block = step_down(progress.cursor)
    fetched = _fetch(rule, rows, block, config)
    key_tile, value_tile = acquire(keys), acquire(values)
    take_baton(GROUP, config)
    pending_output = _start_output(weights, value_tile, totals)
    totals = _finish_output(pending_output, totals)
    pending_products = start_scores(held(room.queries, block.place), key_tile, config.qk_first, config.qk_rest)
    pass_baton(GROUP, config)
    release(values)
    products = warpgroup_mma_wait(0, deps=[pending_products])
    release(keys)
    coded = encode(products, progress.level, may_sink, totals.rounded_sums, fetched, rule, rows, config)
    if coded.moved:
        totals = _corrected(totals, coded)
    waiting, totals = _weigh(coded.codes, totals, config)
    return Progress(cursor, following, coded.level, waiting, totals)


@gluon.jit
def _step_banking(
    progress: Progress,
    step: gl.tensor,
    banked_max: gl.tensor,
    rows: Rows,
    room: Room,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> Progress:
    BLOCKS_PER_RUN: gl.constexpr = config.keys_per_run // config.keys
    following, weights, totals = both_moved(progress.rings, 1), progress.waiting, progress.totals
    keys, values = following.k, progress.rings.v
    cursor, block = step_down(progress.cursor)
    fetched = _fetch(rule, rows, block, config)
    key_tile, value_tile = acquire(keys), acquire(values)
    take_baton(GROUP, config)
    totals = _finish_output(_start_output(weights, value_tile, totals), totals)
    pending_products = start_scores(held(room.queries, block.place), key_tile, config.qk_first, config.qk_rest)
    pass_baton(GROUP, config)
    release(values)
    ends_run = (step & (BLOCKS_PER_RUN - 1)) == 0
    if ends_run:
        if step == BLOCKS_PER_RUN:
            open_bank(room.bank, totals.out)
        totals = _with_output(totals, deposit(room.bank, gl.exp2(banked_max - progress.level.score), totals.out))
        banked_max = progress.level.score
    products = warpgroup_mma_wait(0, deps=[pending_products])
    release(keys)
    coded = encode(products, progress.level, ends_run, totals.rounded_sums, fetched, rule, rows, config)
    if coded.moved:
        totals = _corrected(totals, coded)
    waiting, totals = _weigh(coded.codes, totals, config)
    return Progress(cursor, following, coded.level, waiting, totals), banked_max


@gluon.jit
def _fetch(rule: Rule, rows: Rows, block: Block, config: gl.constexpr) -> Fetched:
    """Unless k has a scale for each block, that is part of the rows' factor."""
    factor = rows.factor
    if config.k_scale_by_block:
        factor = scaled_by(factor, rule.k_scale, rows.sequence, rows.kv_head, block.number * config.keys)
    return Fetched(block, factor, (), ())


@gluon.jit
def _weigh(codes: gl.tensor, totals: Totals, config: gl.constexpr) -> tuple:
    out, exact_sums, rounded_sums = totals
    if config.sums_exact:
        exact_sums += exact_sums_of(codes)
    weights, added = weights_of(codes, out)
    added = gl.convert_layout(added, rounded_sums.type.layout, assert_trivial=True)
    return weights, Totals(out, exact_sums, rounded_sums + added)


@gluon.jit
def _start_output(weights: gl.tensor, value_tile: gl.shared_memory_descriptor, totals: Totals) -> gl.base_value:
    return warpgroup_mma(ptx.unpack_e4m3(weights), value_tile.permute([1, 0]), totals.out, is_async=True)


@gluon.jit
def _finish_output(pending: gl.base_value, totals: Totals) -> Totals:
    return _with_output(totals, warpgroup_mma_wait(0, deps=[pending]))


@gluon.jit
def _corrected(totals: Totals, coded: Coded) -> Totals:
    ptx.keep_branch()
    out, exact_sums, rounded_sums = totals
    return Totals(
        out * per_row(coded.correction, out),
        exact_sums * per_row(coded.correction, exact_sums),
        rounded_sums * per_row(coded.correction, rounded_sums),
    )


@gluon.jit
def _end_run(progress: Progress, bank: gl.shared_memory_descriptor, banked_max: gl.tensor) -> Progress:
    remainder = deposit(bank, gl.exp2(banked_max - progress.level.score), progress.totals.out)
    totals = _with_output(progress.totals, remainder)
    return Progress(progress.cursor, progress.rings, progress.level, progress.waiting, totals)


@gluon.jit
def _with_output(totals: Totals, out: gl.tensor) -> Totals:
    return Totals(out, totals.exact_sums, totals.rounded_sums)
