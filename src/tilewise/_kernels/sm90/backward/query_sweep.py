"""dQ by a kernel of its own, which holds a tile of queries while keys stream past.

It repeats two of the key sweep's products, but adds nothing across programs. Deterministic gradients use it, and so
does head dim 256, where the key sweep has no registers left for dQ.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from tilewise._kernels.gluon import mailbox
from tilewise._kernels.gluon.descriptors import Port
from tilewise._kernels.gluon.fragments import row_numbers
from tilewise._kernels.gluon.key_source import KeyRings, KeySource, both_moved
from tilewise._kernels.gluon.mailbox import Work
from tilewise._kernels.gluon.rings import Ring, acquire, alongside, await_full, held, moved, release, tile_ring
from tilewise._kernels.gluon.scoring import (
    Fetched,
    Rows,
    any_huge,
    fetch,
    finished,
    score_block,
    times_slope,
    where_kept,
)
from tilewise._kernels.gluon.staged_bias import new_staged_bias, staged_rows
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule
from tilewise._kernels.shared.statistics import Stats, load_stats, row_index
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import block_count, cursor_at, step_down
from tilewise._kernels.sm90.backward.gradients import await_gradient, new_gradient, store_gradient
from tilewise._kernels.sm90.products import ROWS, as_operand, blank, start_output, start_scores
from tilewise._kernels.sm90.query_loader import Feed, Feeds, load_query_tiles
from tilewise._kernels.sm90.query_tiles import pass_over_first, pass_over_rest, share_of


class Held(NamedTuple):
    """A warpgroup's rows of q and dO, and their statistics."""

    q: Ring
    d_out: Ring
    rows: Rows
    stats: Any


@gluon.jit
def query_sweep_kernel(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
    bias: gl.base_value,
    slides: gl.tuple,
    stats: Stats,
    deltas: gl.tensor,
    dq: View,
    shape: Shape,
    schedule: Schedule,
    counter: gl.tensor,
    rule: Rule,
    config: gl.constexpr,
) -> None:
    work, letters = Work(shape, schedule, counter, rule.masks.lists), mailbox.new_mailbox(2)
    queries = Feed(Port(q, slides[0]), tile_ring(q, 2, ROWS, config.qk_width, 1))
    keys = tile_ring(k, config.key_slots, config.keys, config.qk_width, 2, 1 if bias is None else 2)
    values = tile_ring(v, config.value_slots, config.keys, config.v_width, 2)
    upstream = Feed(Port(d_out, slides[3]), tile_ring(d_out, 2, ROWS, config.v_width, 1))
    source = KeySource(Port(k, slides[1]), Port(v, slides[2]), None)
    staged = None if bias is None else new_staged_bias(bias, config.key_slots)
    feeds = Feeds(letters, queries, upstream, source, KeyRings(keys, values), staged, None)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_worker, (work, feeds, stats, deltas, dq, rule, 0, config)),
            (_worker, (work, feeds, stats, deltas, dq, rule, 1, config)),
            (load_query_tiles, (work, feeds, config)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def _worker(
    work: Work,
    feeds: Feeds,
    stats: Stats,
    deltas: gl.tensor,
    dq_view: View,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    letters, queries, rings = feeds.mailbox, moved(feeds.q.ring, GROUP), feeds.rings
    while mailbox.await_request(letters) != mailbox.DONE:
        letter = mailbox.read_letter(letters, work)
        release(letters)
        share = share_of(work, letter, rule, GROUP, config)
        rows, span = share.rows, share.rows.span
        positions = rows.first + row_numbers(blank(config.keys))
        wanted = (positions >= 0) & (positions < span.q_length)
        row_stats = load_stats(stats, deltas, row_index(work.shape, span, rows.head, positions), wanted)

        own_rings, dq = pass_over_first(rings, share, GROUP, config), new_gradient(config.qk_dim, config.qk_width)
        if share.loaded > 0:
            own = Held(queries, alongside(feeds.d_out.ring, queries), rows, row_stats)
            await_full(own.q)
            await_full(own.d_out)
            huge, cursor = any_huge(row_stats[0]), cursor_at(share.walk, share.walk.stop - 1)
            for _ in range(block_count(share.walk)):
                cursor, block = step_down(cursor)
                bias = staged_rows(feeds.bias, own_rings.k, GROUP * ROWS, ROWS, BY_KEYS=False)
                fetched = fetch(rule, rows, block, bias, blank(config.keys), config)
                dq = _step(dq, own, fetched, huge | block.masked, own_rings, rule, config)
                own_rings = both_moved(own_rings, 1)
            release(own.q)
            release(own.d_out)
            queries = moved(queries, 2)
        rings, letters = pass_over_rest(rings, share, GROUP, config), moved(letters, 1)
        corner = (span.q_row, rows.head, span.q_start + rows.first)
        store_gradient(dq_view, corner, wanted, dq, rule.scale, config.qk_dim)


@gluon.jit
def _step(
    dq: gl.tuple, own: Held, fetched: Fetched, careful: gl.tensor, rings: KeyRings, rule: Rule, config: gl.constexpr
) -> tuple:
    rounded, remainder, delta = own.stats
    block = fetched.block
    queries, d_out = held(own.q, block.place), held(own.d_out, block.place)
    keys = acquire(rings.k)
    pending_products = start_scores(queries, keys, config.qk_first, config.qk_rest)
    pending_d_weights = start_scores(d_out, acquire(rings.v), config.v_first, config.v_rest)
    products = warpgroup_mma_wait(2 if config.v_rest else 1, deps=[pending_products])
    scores = score_block(products, fetched, rule, own.rows, careful, config)
    if careful:
        tile = finished(scores, fetched, rule, own.rows, masked=True, config=config)
        weights = gl.exp2((tile - rounded[:, None]) - remainder[:, None])
    else:
        weights = gl.exp2(gl.fma(scores.tile, scores.factor, -rounded[:, None]))
    sloped = times_slope(weights, scores.slope, config)
    d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
    release(rings.v)
    if rule.dropout is not None:
        d_weights *= where_kept(rule.dropout.keep_scale, sloped, rule, own.rows, block, config)
    d_products = as_operand(sloped * (d_weights - delta[:, None]), dq[0], keys.dtype)
    dq = await_gradient(start_output(d_products, keys, dq), (d_products,))
    release(rings.k)
    return dq
