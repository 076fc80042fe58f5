"""Persistent programs like those of `persistent.py`. No weight can overflow here, so no tile gets a second pass."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewise._kernels.gluon import mailbox, ptx, softmax
from tilewise._kernels.gluon.descriptors import Port
from tilewise._kernels.gluon.fragments import per_row, row_numbers
from tilewise._kernels.gluon.key_source import KeyRings, KeySource
from tilewise._kernels.gluon.mailbox import Work
from tilewise._kernels.gluon.rings import await_full, moved, new_ring, release, tile_buffers, tile_ring
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.rule import Rule, scaled_by
from tilewise._kernels.shared.schedule import Schedule
from tilewise._kernels.shared.sequences import Pages
from tilewise._kernels.shared.statistics import Stats, row_index, store_stats
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import block_count
from tilewise._kernels.sm90.forward.fp8.bank import banks_in
from tilewise._kernels.sm90.forward.fp8.key_loop import Totals, attend, before_any_block
from tilewise._kernels.sm90.forward.fp8.transposing import transpose_values, with_columns_in_order
from tilewise._kernels.sm90.forward.fp8.weights import LEVEL_WEIGHT, new_ones
from tilewise._kernels.sm90.forward.results import Results, store_output
from tilewise._kernels.sm90.products import ROWS
from tilewise._kernels.sm90.query_loader import Feed, Feeds, load_query_tiles
from tilewise._kernels.sm90.query_tiles import Share, pass_over_first, pass_over_rest, share_of


@gluon.jit
def fp8_kernel(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    out: gl.base_value,
    slides: gl.tuple,
    out_view: View,
    stats: Stats,
    shape: Shape,
    schedule: Schedule,
    counter: gl.tensor,
    rule: Rule,
    pages: Pages,
    config: gl.constexpr,
) -> None:
    work = Work(shape, schedule, counter, None)
    letters = mailbox.new_mailbox(config.groups + 1 if config.loaded_slots else config.groups)
    queries = Feed(Port(q, slides[0]), tile_ring(q, config.groups * config.query_slots, ROWS, config.qk_width, 1))
    keys = tile_ring(k, config.key_slots, config.keys, config.qk_width, config.groups)
    if config.loaded_slots:
        loaded = tile_ring(v, config.loaded_slots, config.keys, config.v_width, 1)
        SHAPE: gl.constexpr = [config.value_slots, config.v_width, config.keys]
        slots = gl.allocate_shared_memory(v.dtype, SHAPE, gl.NVMMASharedLayout(config.keys, 8, 2))
        values = new_ring(slots, config.value_slots, 1, config.groups)
    else:
        loaded = tile_ring(v, config.value_slots, config.v_width, config.keys, config.groups)
        values = loaded
    source = KeySource(Port(k, slides[1]), Port(v, slides[2]), pages)
    loading = Feeds(letters, queries, None, source, KeyRings(keys, loaded), None, None)
    feeds = Feeds(letters, queries, None, source, KeyRings(keys, values), None, None)
    staging = tile_buffers(out, config.groups * (2 if config.wide_bank else 1), ROWS, config.v_width)
    results = Results(Port(out, slides[3]), staging, out_view, stats)
    ones = new_ones(config.keys)
    fence_async_shared()
    ptx.await_earlier_kernels()
    if config.loaded_slots:
        gl.warp_specialize(
            [
                (_worker, (work, feeds, results, ones, rule, 0, config)),
                (_worker, (work, feeds, results, ones, rule, 1, config)),
                (transpose_values, (work, letters, loaded, values, config)),
                (load_query_tiles, (work, loading, config)),
            ],
            [4, config.transposing_warps, 1],
            [224, 40, 24] if config.transposing_warps == 4 else [232, 40, 40],
        )
    elif config.groups == 2:
        gl.warp_specialize(
            [
                (_worker, (work, feeds, results, ones, rule, 0, config)),
                (_worker, (work, feeds, results, ones, rule, 1, config)),
                (load_query_tiles, (work, feeds, config)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_worker, (work, feeds, results, ones, rule, 0, config)),
                (_worker, (work, feeds, results, ones, rule, 1, config)),
                (_worker, (work, feeds, results, ones, rule, 2, config)),
                (load_query_tiles, (work, feeds, config)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _worker(
    work: Work,
    feeds: Feeds,
    results: Results,
    ones: gl.shared_memory_descriptor,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    letters, queries, rings = feeds.mailbox, moved(feeds.q.ring, GROUP), feeds.rings
    bank = banks_in(results.staging, config).index(GROUP)
    while mailbox.await_request(letters) != mailbox.DONE:
        share = share_of(work, mailbox.read_letter(letters, work), rule, GROUP, config)
        release(letters)
        own_rings = pass_over_first(rings, share, GROUP, config)
        level, totals = before_any_block(config)
        if block_count(share.walk) > 0:
            level, totals = attend(share.walk, share.rows, queries, own_rings, bank, ones, rule, config)
        elif share.loaded > 0:
            await_full(queries)
            release(queries)
        _finish(level, totals, share, results, work.shape, rule, GROUP, config)

        queries = moved(queries, gl.where(share.loaded > 0, config.groups, 0))
        rings, letters = pass_over_rest(rings, share, GROUP, config), moved(letters, 1)
    tma.store_wait(0)


@gluon.jit
def _finish(
    level: gl.tensor,
    totals: Totals,
    share: Share,
    results: Results,
    shape: Shape,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    """Normalises the rows, and stores them and their statistics."""
    rows, out = share.rows, totals.out
    positions = rows.first + row_numbers(out)
    wanted = (positions >= 0) & (positions < rows.span.q_length)
    level = gl.convert_layout(level, positions.type.layout, assert_trivial=True)
    divisor = _row_sums(totals.rounded_sums, level) * (1 / LEVEL_WEIGHT)
    factors = scaled_by(1 / LEVEL_WEIGHT, rule.v_scale, rows.sequence, rows.kv_head, 0)
    factors /= gl.where(divisor == 0.0, 1.0, divisor)
    if config.sums_exact:
        row_sum = _row_sums(totals.exact_sums, level)
        inverse, level, total = softmax.finish_rows(level, row_sum, rule, rows.sequence, rows.head)
        store_stats(results.stats, row_index(shape, rows.span, rows.head, positions), wanted, level, total)
        if rule.sinks is not None:
            # Equal scores are all rounded the same way, which cancels among them but not against a sink.
            factors *= row_sum * inverse
    out = (out * per_row(factors, out)).to(results.staging.dtype)
    if config.loaded_slots:
        out = with_columns_in_order(out)
    stage = GROUP * (2 if config.wide_bank else 1)
    store_output((out,), results, rows, wanted, block_count(share.walk) > 0, stage, config)


@gluon.jit
def _row_sums(lane_sums: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(lane_sums, 1), like.type.layout, assert_trivial=True)
