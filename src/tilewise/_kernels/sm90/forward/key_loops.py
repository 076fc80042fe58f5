"""One warpgroup's loop over the key blocks of a forward tile, in two forms.

Each warpgroup has a copy of its own, and all that runs once for each tile is fetched anew for each tile. On short
sequences that fetching sets the speed, so the plain loop has a single copy of the softmax for all its steps. The
overlapped loop is longer, and hides the product with V behind the softmax.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from tilewise._kernels.gluon import ptx, softmax
from tilewise._kernels.gluon.key_source import KeyRings, both_moved
from tilewise._kernels.gluon.rings import (
    Ring,
    acquire,
    as_matrix,
    await_full,
    await_full_if,
    current,
    held,
    moved,
    release,
    release_if,
)
from tilewise._kernels.gluon.scoring import Fetched, Rows, Scores, fetch, finished, hide_unseen, score_block, where_kept
from tilewise._kernels.gluon.softmax import Softmax
from tilewise._kernels.gluon.staged_bias import StagedBias, staged_rows
from tilewise._kernels.shared.band import last_seen
from tilewise._kernels.shared.integers import block_of, clamp
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.walks import Block, Cursor, Walk, block_count, cursor_at, narrowed, step_down
from tilewise._kernels.sm90.baton import pass_baton, take_baton
from tilewise._kernels.sm90.products import (
    ROWS,
    as_operand,
    blank,
    finish_output,
    new_output,
    scaled_output,
    start_output,
    start_scores,
    with_rows_like,
)
from tilewise._kernels.sm90.query_tiles import Share


class Attended(NamedTuple):
    """The output, not yet divided by `row_sum`. Both are relative to `row_max`."""

    out: Any
    row_max: Any
    row_sum: Any
    was_optimistic: Any


class Queries(NamedTuple):
    """`bias` is None unless one is staged with the keys, which only the overlapped loop expects."""

    ring: Ring
    tile: Any
    rows: Rows
    bias: Any


class Progress(NamedTuple):
    """Between two overlapped steps. `state` holds the weights of the last block, which the output still lacks."""

    cursor: Cursor
    rings: KeyRings
    state: Softmax
    out: Any


@gluon.jit
def attend(
    share: Share,
    fresh: gl.tensor,
    queries: Ring,
    rings: KeyRings,
    bias: StagedBias,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> Attended:
    """A tile that is not `fresh` is on its second pass, and takes only careful steps."""
    out = new_output(config.v_first, config.v_rest)
    row_max, _ = softmax.before_any_block(out[0])
    attended = Attended(out, row_max, gl.zeros_like(row_max), fresh & False)
    if block_count(share.walk) > 0:
        own = Queries(queries, acquire(queries), share.rows, bias)
        if config.overlap:
            attended = _attend_overlapped(own, share.walk, fresh, rings, out, rule, GROUP, config)
        else:
            attended = _attend_plainly(own, share.walk, fresh, rings, out, rule, config)
    elif share.loaded > 0:
        await_full(queries)
        _release_queries(queries, config)
    return attended


@gluon.jit
def _unmasked_run(walk: Walk, rows: Rows, fresh: gl.tensor, config: gl.constexpr) -> tuple:
    """The start and stop of the places whose steps take no mask.

    If these are optimistic, each row must have met a key before them, and so have a maximum.
    """
    start, stop = walk.whole_start, gl.minimum(walk.whole_stop, walk.stop - 1)
    if config.optimistic:
        first_met = clamp(last_seen(rows.band, rows.first) + 1, 1, rows.band.columns) - 1
        stop = gl.minimum(stop, block_of(first_met, config.keys))
    usable = (stop > start) & fresh
    return gl.where(usable, start, walk.start), gl.where(usable, stop, walk.start)


@gluon.jit
def _attend_plainly(
    queries: Queries, walk: Walk, fresh: gl.tensor, rings: KeyRings, out: gl.tuple, rule: Rule, config: gl.constexpr
) -> Attended:
    """A barrier takes 50 to 100 cycles even when it has passed, so they all stand where the products hide them."""
    cursor, unmasked = cursor_at(walk, walk.stop - 1), _unmasked_run(walk, queries.rows, fresh, config)
    row_max, lane_sums = softmax.before_any_block(_blank_scores(queries, config.keys))
    products = _await_scores(_start_scores(queries.tile, acquire(rings.k), config), rings, block_count(walk) > 1)
    for step in range(block_count(walk)):
        cursor, block = step_down(cursor)
        fetched = fetch(rule, queries.rows, block, (), products, config)
        scores = score_block(products, fetched, rule, queries.rows, block.masked, config)
        tile, factor = scores.tile, scores.factor
        if not config.optimistic or (block.place >= unmasked[1]) | (block.place < unmasked[0]):
            tile, factor = finished(scores, fetched, rule, queries.rows, block.masked, config), 1.0
            row_max, lane_sums, lowered = softmax.raise_maximum(tile, row_max, lane_sums)
            if step > 0:
                out = scaled_output(out, lowered)
        state, added = softmax.optimistic_step(tile, factor, row_max, lane_sums)
        state = _dropped(state, queries.rows, block, rule, config)
        if softmax.came_out_large(added):
            state, correction = softmax.catch_up(state, added)
            out = scaled_output(out, correction)
        weights = as_operand(state.weights, out[0], rings.v.slots.dtype)

        pending_out = start_output(weights, as_matrix(current(rings.v)), out)
        following = both_moved(rings, 1)
        if block.place > walk.start:
            pending = _start_scores(queries.tile, as_matrix(current(following.k)), config)
            _release_behind(rings, step)
            products = _await_scores(pending, following, block.place > walk.start + 1)
        else:
            _release_behind(rings, step)
            # Never read. Any other value would need registers of its own.
            products = state.weights
        out = finish_output(pending_out)
        row_max, lane_sums, rings = state.row_max, state.lane_sums, following
    release(moved(rings.v, -1))
    _release_queries(queries.ring, config)
    out, row_max, row_sum = with_rows_like(out, row_max, gl.sum(lane_sums, 1))
    return Attended(out, row_max, row_sum, unmasked[1] > unmasked[0])


@gluon.jit
def _await_scores(pending: gl.base_value, rings: KeyRings, more_follow: gl.tensor) -> gl.tensor:
    """And meanwhile the same block's values, and the next one's keys."""
    await_full(rings.v)
    await_full_if(moved(rings.k, 1), more_follow)
    return warpgroup_mma_wait(0, deps=[pending])


@gluon.jit
def _release_behind(rings: KeyRings, step: gl.tensor) -> None:
    """This block's keys, and the values of the block before."""
    release(rings.k)
    release_if(moved(rings.v, -1), step > 0)


@gluon.jit
def _attend_overlapped(
    queries: Queries,
    walk: Walk,
    fresh: gl.tensor,
    rings: KeyRings,
    out: gl.tuple,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> Attended:
    """The same results, with each block's product with V a step behind its scores."""
    cursor, block = step_down(cursor_at(walk, walk.stop - 1))
    key_tile, band = acquire(rings.k), queries.rows.band
    seen = gl.minimum(last_seen(band, queries.rows.first + ROWS - 1) + 1, band.columns) - block.number * config.keys
    if config.halves_first_block and seen <= config.keys // 2:
        half = _first_step(queries, block, rings.k, key_tile.slice(0, config.keys // 2), rule, GROUP, config)
        state = softmax.padded_with_zeros(half, _blank_scores(queries, config.keys))
    else:
        state = _first_step(queries, block, rings.k, key_tile, rule, GROUP, config)

    progress = Progress(cursor, both_moved(rings, 1), state, out)
    if config.votes:
        progress = _step_until_all_have_a_maximum(progress, fresh, queries, rule, GROUP, config)
        rest = narrowed(walk, walk.start, progress.cursor.place + 1)
        unmasked, was_optimistic = (rest.whole_start, rest.whole_stop), block_count(rest) > 0
    else:
        unmasked = _unmasked_run(walk, queries.rows, fresh, config)
        was_optimistic = unmasked[1] > unmasked[0]
    for _ in range(progress.cursor.place + 1 - unmasked[1]):
        progress = _step(progress, queries, rule, GROUP, config, MASKED=True, CAREFUL=not config.votes)
    for _ in range(unmasked[1] - unmasked[0]):
        progress = _step(progress, queries, rule, GROUP, config, MASKED=False, CAREFUL=not config.optimistic)
    if config.windowed and len(walk.entries) == 0:
        for _ in range(unmasked[0] - walk.start):
            progress = _step(progress, queries, rule, GROUP, config, MASKED=True, CAREFUL=not config.votes)

    state, out, values = progress.state, progress.out, moved(rings.v, block_count(walk) - 1)
    pending_out = start_output(as_operand(state.weights, out[0], values.slots.dtype), acquire(values), out)
    _release_queries(queries.ring, config)
    row_sum = gl.sum(state.lane_sums, 1)
    out = finish_output(pending_out)
    release(values)
    out, row_max, row_sum = with_rows_like(out, state.row_max, row_sum)
    return Attended(out, row_max, row_sum, was_optimistic)


@gluon.jit
def _step_until_all_have_a_maximum(
    progress: Progress, fresh: gl.tensor, queries: Queries, rule: Rule, GROUP: gl.constexpr, config: gl.constexpr
) -> Progress:
    """Under a mask, a bias or a user's function, only the scores tell when that is. As a rule one block is enough."""
    careful = softmax.lacks_maximum(progress.state.row_max, config.linear) | ~fresh
    while careful & (progress.cursor.place >= progress.cursor.walk.start):
        progress = _step(progress, queries, rule, GROUP, config, MASKED=True, CAREFUL=True)
        careful = softmax.lacks_maximum(progress.state.row_max, config.linear) | ~fresh
    return progress


@gluon.jit
def _first_step(
    queries: Queries,
    block: Block,
    keys: Ring,
    key_tile: gl.shared_memory_descriptor,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> Softmax:
    take_baton(GROUP, config)
    pending = _start_scores(queries.tile, key_tile, config)
    pass_baton(GROUP, config)
    rows, bias = queries.rows, staged_rows(queries.bias, keys, GROUP * ROWS, ROWS, BY_KEYS=False)
    fetched = fetch(rule, rows, block, bias, _blank_scores(queries, key_tile.shape[0]), config)
    scores = _scores_and_release(warpgroup_mma_wait(0, deps=[pending]), keys, fetched, rule, rows, config, MASKED=True)
    state = softmax.first_step(finished(scores, fetched, rule, rows, masked=True, config=config))
    return _dropped(state, rows, block, rule, config)


@gluon.jit
def _step(
    progress: Progress,
    queries: Queries,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
    MASKED: gl.constexpr,
    CAREFUL: gl.constexpr,
) -> Progress:
    """This block's scores and softmax, and behind the softmax, the output of the block before."""
    before, out, rows = progress.state, progress.out, queries.rows
    keys, values = progress.rings.k, moved(progress.rings.v, -1)
    cursor, block = step_down(progress.cursor)
    bias = staged_rows(queries.bias, keys, GROUP * ROWS, ROWS, BY_KEYS=False)
    fetched = fetch(rule, rows, block, bias, before.weights, config)
    weights = as_operand(before.weights, out[0], values.slots.dtype)
    key_tile = acquire(keys)
    take_baton(GROUP, config)
    query_tile = held(queries.ring, block.place) if config.qk_width > 128 else queries.tile
    pending_products = _start_scores(query_tile, key_tile, config)
    pending_out = start_output(weights, acquire(values), out)
    pass_baton(GROUP, config)
    products = warpgroup_mma_wait(len(out), deps=[pending_products])
    scores = _scores_and_release(products, keys, fetched, rule, rows, config, MASKED)

    if CAREFUL:
        tile = finished(scores, fetched, rule, rows, MASKED, config)
        state, correction, rose = softmax.careful_step(tile, before.row_max, before.lane_sums)
        state = _dropped(state, rows, block, rule, config)
        # ptxas hoists the wait for the output above the softmax unless a branch stands between them. An optimistic
        # step ends in one. Here the test of a barrier that has already passed is the cheapest.
        state = Softmax(ptx.pin(state.weights), state.row_max, state.lane_sums)
        await_full(values)
    else:
        exponents = softmax.lowered(scores.tile, scores.factor, before.row_max)
        if MASKED:
            exponents = hide_unseen(exponents, fetched, rule, rows, config)
        state, added = softmax.optimistic_step_from(exponents, before.row_max, before.lane_sums)
        state = _dropped(state, rows, block, rule, config)
        correction, rose = gl.zeros_like(state.row_max), softmax.came_out_large(added)
        if rose:
            state, correction = softmax.catch_up(state, added)

    out = finish_output(pending_out)
    release(values)
    if rose:
        out = scaled_output(out, correction)
    return Progress(cursor, both_moved(progress.rings, 1), state, out)


@gluon.jit
def _scores_and_release(
    products: gl.tensor,
    keys: Ring,
    fetched: Fetched,
    rule: Rule,
    rows: Rows,
    config: gl.constexpr,
    MASKED: gl.constexpr,
) -> Scores:
    """The keys' slot is let go as early as it can be: at once, or when the bias in it has been read."""
    if len(fetched.bias) == 0:
        release(keys)
    scores = score_block(products, fetched, rule, rows, MASKED, config)
    if len(fetched.bias) > 0:
        release(keys)
    return scores


@gluon.jit
def _start_scores(
    query_tile: gl.shared_memory_descriptor, key_tile: gl.shared_memory_descriptor, config: gl.constexpr
) -> gl.base_value:
    return start_scores(query_tile, key_tile, config.qk_first, config.qk_rest)


@gluon.jit
def _blank_scores(queries: Queries, KEYS: gl.constexpr) -> gl.tensor:
    return blank(KEYS, queries.tile.dtype.primitive_bitwidth)


@gluon.jit
def _dropped(state: Softmax, rows: Rows, block: Block, rule: Rule, config: gl.constexpr) -> Softmax:
    """Dropped weights stay in the sums."""
    weights = where_kept(state.weights, state.weights, rule, rows, block, config)
    return Softmax(weights, state.row_max, state.lane_sums)


@gluon.jit
def _release_queries(queries: Ring, config: gl.constexpr) -> None:
    if not config.out_through_queries:
        release(queries)
