"""dQ by a kernel of its own, which holds a tile of queries while keys stream past.

It repeats two of the key sweep's products, but adds nothing across programs. Deterministic gradients use it, and so
does head dim 256, where the key sweep has no registers left for dQ.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from tilewise._kernels.shared.blocks import Shape
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule
from tilewise._kernels.shared.statistics import Stats, load_stats, row_index
from tilewise._kernels.shared.views import View
from tilewise._kernels.sm90 import mailbox, ptx
from tilewise._kernels.sm90.descriptors import Port
from tilewise._kernels.sm90.mailbox import Work
from tilewise._kernels.sm90.pipeline import ROWS, accumulator_layout, acquire, await_full, held, release, tile_ring
from tilewise._kernels.sm90.products import start_scores
from tilewise._kernels.sm90.query_tiles import Feed, Feeds, load_query_tiles, loaded_blocks, pass_over, share_of
from tilewise._kernels.sm90.scoring import Rows, any_huge, capped, edge_scores, where_kept
from tilewise._kernels.sm90.stores import store_rows


@gluon.jit
def query_sweep_kernel(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    d_out: gl.base_value,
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
    work = Work(shape, schedule, counter, mailbox.new_mailbox(2))
    queries = Feed(Port(q, slides[0]), tile_ring(q, 2, ROWS, config.qk_width, 1))
    keys = Feed(Port(k, slides[1]), tile_ring(k, config.key_slots, config.keys, config.qk_width, 2))
    values = Feed(Port(v, slides[2]), tile_ring(v, config.value_slots, config.keys, config.v_width, 2))
    upstream = Feed(Port(d_out, slides[3]), tile_ring(d_out, 2, ROWS, config.v_width, 1))
    feeds = Feeds(queries, upstream, keys, values, None, None)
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
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator_layout(config.keys))
    letter, held_turn, turn = gl.to_tensor(0), gl.to_tensor(GROUP), gl.to_tensor(0)
    while mailbox.await_request(work, letter) != mailbox.DONE:
        tile = mailbox.posted_tile(work, letter)
        release(work.mailbox, letter)
        loaded = loaded_blocks(work, tile, config)
        rows, blocks = share_of(work, tile, loaded, GROUP, config)
        positions = rows.first + gl.arange(0, ROWS, BY_ROW)
        wanted = (positions >= 0) & (positions < tile.span.q_length)
        row_stats = load_stats(stats, deltas, row_index(work.shape, tile.span, tile.head, positions), wanted)

        last_turn = turn + loaded.stop - 1
        pass_over(feeds, turn, last_turn + 1 - blocks.stop, GROUP, config)
        dq = gl.zeros([ROWS, config.qk_width], gl.float32, accumulator_layout(config.qk_width))
        if loaded.stop > loaded.start:
            await_full(feeds.q.ring, held_turn)
            await_full(feeds.d_out.ring, held_turn)
            huge = any_huge(row_stats[0])
            for step in range(blocks.stop - blocks.start):
                block = blocks.stop - 1 - step
                careful = huge | (block < blocks.whole_start) | (block >= blocks.whole_stop)
                dq = _step(dq, held_turn, row_stats, rows, block, last_turn - block, careful, feeds, rule, config)
            release(feeds.q.ring, held_turn)
            release(feeds.d_out.ring, held_turn)
            held_turn += 2
        turn = last_turn + 1 - loaded.start
        pass_over(feeds, last_turn + 1 - blocks.start, turn, GROUP, config)
        first = tile.span.q_start + rows.first
        store_rows(dq_view, tile.span.q_row, tile.head, first, wanted, dq * rule.scale, config.qk_dim)
        letter += 1


@gluon.jit
def _step(
    dq: gl.tensor,
    held_turn: gl.tensor,
    row_stats: gl.tuple,
    rows: Rows,
    block: gl.tensor,
    turn: gl.tensor,
    careful: gl.tensor,
    feeds: Feeds,
    rule: Rule,
    config: gl.constexpr,
) -> gl.tensor:
    rounded, remainder, delta = row_stats
    queries, d_out = held(feeds.q.ring, held_turn, block), held(feeds.d_out.ring, held_turn, block)
    keys = acquire(feeds.k.ring, turn)
    pending_products = start_scores(queries, keys, config.qk_first, config.qk_rest)
    values = acquire(feeds.v.ring, turn)
    pending_d_weights = start_scores(d_out, values, config.v_first, config.v_rest)
    products = warpgroup_mma_wait(2 if config.v_rest else 1, deps=[pending_products])
    products, factor, cap_slope = capped(products, rule.factor, rule)
    if rule.slopes is not None or careful:
        scores = edge_scores(products * factor, rule, rows, block * config.keys, False, config.windowed)
        weights = gl.exp2((scores - rounded[:, None]) - remainder[:, None])
    else:
        weights = gl.exp2(gl.fma(products, factor, -rounded[:, None]))
    weights *= cap_slope
    d_weights = warpgroup_mma_wait(0, deps=[pending_d_weights])
    release(feeds.v.ring, turn)
    if rule.dropout is not None:
        d_weights *= where_kept(rule.dropout.keep_scale, weights, rule, rows, block * config.keys, False)
    d_products = ptx.as_operand(weights * (d_weights - delta[:, None]), dq, keys.dtype)
    dq, _ = warpgroup_mma_wait(0, deps=[warpgroup_mma(d_products, keys, dq, is_async=True), d_products])
    release(feeds.k.ring, turn)
    return dq
