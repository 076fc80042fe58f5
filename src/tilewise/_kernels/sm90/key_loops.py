"""One warpgroup's loop over the key blocks of a forward tile, in two forms.

Each warpgroup has a copy of its own, and all that runs once for each tile is fetched anew for each tile. On short
sequences that fetching sets the speed, so the plain loop has a single copy of the softmax for all its steps. The
overlapped loop is longer, and hides the product with V behind the softmax.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from tilewise._kernels.shared.blocks import Blocks, block_of, clamp
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.sm90 import ptx, softmax
from tilewise._kernels.sm90.pipeline import ROWS, acquire, await_full, held, release
from tilewise._kernels.sm90.products import finish_output, scaled_output, start_output, start_scores, with_rows_like
from tilewise._kernels.sm90.query_tiles import Feeds, pass_baton, take_baton
from tilewise._kernels.sm90.scoring import Rows, capped, edge_scores, where_kept
from tilewise._kernels.sm90.softmax import Softmax


class Walk(NamedTuple):
    """One warpgroup's way through a tile. Block b arrives in turn `last_turn` - b."""

    q: Any
    q_turn: Any
    rows: Rows
    factor: Any
    kv_head: Any
    last_turn: Any


@gluon.jit
def optimistic_blocks(rows: Rows, blocks: Blocks, allowed: gl.tensor, config: gl.constexpr) -> tuple:
    """The blocks that need no mask, and that come after every row has met its first key, and so has a maximum."""
    first_met = block_of(clamp(rows.first + rows.band.upper + 1, 1, rows.band.columns) - 1, config.keys)
    start, stop = blocks.whole_start, gl.minimum(gl.minimum(blocks.whole_stop, first_met), blocks.stop - 1)
    usable = (stop > start) & allowed
    return gl.where(usable, start, blocks.start), gl.where(usable, stop, blocks.start)


@gluon.jit
def attend_plainly(
    walk: Walk, blocks: Blocks, optimistic: gl.tuple, out: gl.tuple, feeds: Feeds, rule: Rule, config: gl.constexpr
) -> tuple:
    """The output, and each row's maximum and sum."""
    keys, values = feeds.k.ring, feeds.v.ring
    row_max, lane_sums = softmax.before_any_block(config.keys, walk.q.dtype.primitive_bitwidth)
    first_keys = acquire(keys, walk.last_turn - (blocks.stop - 1))
    products = warpgroup_mma_wait(0, deps=[start_scores(walk.q, first_keys, config.qk_first, config.qk_rest)])
    for step in range(blocks.stop - blocks.start):
        block = blocks.stop - 1 - step
        turn, factor = walk.last_turn - block, _factor_of(walk, block, rule, config)
        release(keys, turn)
        products, factor, _ = capped(products, factor, rule)
        if (block >= optimistic[1]) | (block < optimistic[0]):
            products, factor = products * factor, 1.0
            if rule.slopes is not None or (block >= blocks.whole_stop) | (block < blocks.whole_start):
                products = edge_scores(products, rule, walk.rows, block * config.keys, False, config.windowed)
            row_max, lane_sums, lowered = softmax.raise_maximum(products, row_max, lane_sums)
            if step > 0:
                out = scaled_output(out, lowered)
        state, added = softmax.optimistic_step(products, factor, row_max, lane_sums)
        if softmax.came_out_large(added):
            state, correction = softmax.catch_up(state, added)
            out = scaled_output(out, correction)
        row_max, lane_sums = state.row_max, state.lane_sums

        weights = ptx.as_operand(_dropped(state, walk, block, rule, config).weights, out[0], values.slots.dtype)
        pending_out = start_output(weights, acquire(values, turn), out)
        if block > blocks.start:
            pending_products = start_scores(walk.q, acquire(keys, turn + 1), config.qk_first, config.qk_rest)
            products = warpgroup_mma_wait(0, deps=[pending_products])
        else:
            # Never read. Any other value would need registers of its own.
            products = state.weights
        out = finish_output(pending_out)
        release(values, turn)
    if not config.out_through_queries:
        release(feeds.q.ring, walk.q_turn)
    return with_rows_like(out, row_max, gl.sum(lane_sums, 1))


@gluon.jit
def attend_overlapped(
    walk: Walk,
    blocks: Blocks,
    optimistic: gl.tuple,
    out: gl.tuple,
    feeds: Feeds,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    """The same results, with each block's product with V a step behind its scores."""
    block = blocks.stop - 1
    keys, band = acquire(feeds.k.ring, walk.last_turn - block), walk.rows.band
    seen = gl.minimum(walk.rows.first + ROWS + band.upper, band.columns) - block * config.keys
    if config.keys > ROWS and seen <= config.keys // 2:
        half = _first_step(walk, block, keys.slice(0, config.keys // 2), feeds, rule, GROUP, config)
        state = softmax.padded_with_zeros(half)
    else:
        state = _first_step(walk, block, keys, feeds, rule, GROUP, config)
    for step in range(block - optimistic[1]):
        state, out = _step(walk, block - 1 - step, state, out, feeds, rule, True, GROUP, config)
    if rule.slopes is None:
        for step in range(optimistic[1] - optimistic[0]):
            state, out = _step(walk, optimistic[1] - 1 - step, state, out, feeds, rule, False, GROUP, config)
        if config.windowed:
            for step in range(optimistic[0] - blocks.start):
                state, out = _step(walk, optimistic[0] - 1 - step, state, out, feeds, rule, True, GROUP, config)
    weights = ptx.as_operand(state.weights, out[0], feeds.v.ring.slots.dtype)
    pending_out = start_output(weights, acquire(feeds.v.ring, walk.last_turn - blocks.start), out)
    if not config.out_through_queries:
        release(feeds.q.ring, walk.q_turn)
    row_sum = gl.sum(state.lane_sums, 1)
    out = finish_output(pending_out)
    release(feeds.v.ring, walk.last_turn - blocks.start)
    return with_rows_like(out, state.row_max, row_sum)


@gluon.jit
def _factor_of(walk: Walk, block: gl.tensor, rule: Rule, config: gl.constexpr) -> gl.tensor:
    return scaled_by(walk.factor, rule.k_scale, walk.rows.tile.sequence, walk.kv_head, block * config.keys)


@gluon.jit
def _dropped(state: Softmax, walk: Walk, block: gl.tensor, rule: Rule, config: gl.constexpr) -> Softmax:
    """Dropped weights stay in the sums."""
    weights = where_kept(state.weights, state.weights, rule, walk.rows, block * config.keys, False)
    return Softmax(weights, state.row_max, state.lane_sums)


@gluon.jit
def _first_step(
    walk: Walk,
    block: gl.tensor,
    keys: gl.shared_memory_descriptor,
    feeds: Feeds,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> Softmax:
    take_baton(GROUP, config)
    pending = start_scores(walk.q, keys, config.qk_first, config.qk_rest)
    pass_baton(GROUP, config)
    factor = _factor_of(walk, block, rule, config)
    products, factor, _ = capped(warpgroup_mma_wait(0, deps=[pending]), factor, rule)
    release(feeds.k.ring, walk.last_turn - block)
    scores = edge_scores(products * factor, rule, walk.rows, block * config.keys, False, config.windowed)
    return _dropped(softmax.first_step(scores), walk, block, rule, config)


@gluon.jit
def _step(
    walk: Walk,
    block: gl.tensor,
    before: Softmax,
    out: gl.tuple,
    feeds: Feeds,
    rule: Rule,
    CAREFUL: gl.constexpr,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> tuple:
    """This block's scores and softmax, and behind the softmax, the output of the block before."""
    keys, values, turn = feeds.k.ring, feeds.v.ring, walk.last_turn - block
    factor = _factor_of(walk, block, rule, config)
    weights = ptx.as_operand(before.weights, out[0], values.slots.dtype)
    key_tile = acquire(keys, turn)
    take_baton(GROUP, config)
    queries = held(feeds.q.ring, walk.q_turn, block) if config.qk_width > 128 else walk.q
    pending_products = start_scores(queries, key_tile, config.qk_first, config.qk_rest)
    pending_out = start_output(weights, acquire(values, turn - 1), out)
    pass_baton(GROUP, config)
    products = warpgroup_mma_wait(len(out), deps=[pending_products])
    release(keys, turn)

    products, factor, _ = capped(products, factor, rule)
    if CAREFUL:
        scores = edge_scores(products * factor, rule, walk.rows, block * config.keys, False, config.windowed)
        state, correction, moved = softmax.careful_step(scores, before.row_max, before.lane_sums)
        state = _dropped(state, walk, block, rule, config)
        # ptxas hoists the wait for the output above the softmax unless a branch stands between them. An optimistic
        # step ends in one. Here the test of a barrier that has already passed is the cheapest.
        state = Softmax(ptx.pin(state.weights), state.row_max, state.lane_sums)
        await_full(values, turn - 1)
    else:
        state, added = softmax.optimistic_step(products, factor, before.row_max, before.lane_sums)
        state = _dropped(state, walk, block, rule, config)
        correction, moved = gl.zeros_like(state.row_max), softmax.came_out_large(added)
        if moved:
            state, correction = softmax.catch_up(state, added)

    out = finish_output(pending_out)
    release(values, turn - 1)
    if moved:
        out = scaled_output(out, correction)
    return state, out
