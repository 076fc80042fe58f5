"""The forward kernel: persistent programs of one loading warp and two or three warpgroups of 64 queries each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewise._kernels.gluon import mailbox, ptx, softmax
from tilewise._kernels.gluon.descriptors import Port
from tilewise._kernels.gluon.fragments import row_numbers
from tilewise._kernels.gluon.key_source import KeyRings, KeySource
from tilewise._kernels.gluon.mailbox import Work
from tilewise._kernels.gluon.rings import Ring, moved, release, slot_of, tile_buffers, tile_ring
from tilewise._kernels.gluon.staged_bias import new_staged_bias
from tilewise._kernels.shared.extents import Shape
from tilewise._kernels.shared.rule import Rule
from tilewise._kernels.shared.schedule import Schedule
from tilewise._kernels.shared.sequences import Pages
from tilewise._kernels.shared.statistics import Stats, row_index, store_stats
from tilewise._kernels.shared.versions import reinterpret
from tilewise._kernels.shared.views import View
from tilewise._kernels.shared.walks import block_count
from tilewise._kernels.sm90.baton import pass_baton, take_baton
from tilewise._kernels.sm90.forward.key_loops import Attended, attend
from tilewise._kernels.sm90.forward.results import Results, store_output
from tilewise._kernels.sm90.products import ROWS, scaled_output
from tilewise._kernels.sm90.query_loader import Feed, Feeds, load_query_tiles
from tilewise._kernels.sm90.query_tiles import Share, pass_over_first, pass_over_rest, share_of


@gluon.jit
def forward_kernel(
    q: gl.base_value,
    k: gl.base_value,
    v: gl.base_value,
    out: gl.base_value,
    bias: gl.base_value,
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
    work, letters = Work(shape, schedule, counter, rule.masks.lists), mailbox.new_mailbox(config.groups)
    queries = Feed(Port(q, slides[0]), tile_ring(q, config.groups * config.query_slots, ROWS, config.qk_width, 1))
    keys = tile_ring(k, config.key_slots, config.keys, config.qk_width, config.groups, 1 if bias is None else 2)
    values = tile_ring(v, config.value_slots, config.keys, config.v_width, config.groups)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    verdicts = gl.allocate_shared_memory(gl.int8, [mailbox.LETTERS * config.groups, ROWS], PLAIN)
    source = KeySource(Port(k, slides[1]), Port(v, slides[2]), pages)
    staged = None if bias is None else new_staged_bias(bias, config.key_slots)
    feeds = Feeds(letters, queries, None, source, KeyRings(keys, values), staged, verdicts)
    if out is None:
        results = Results(None, None, out_view, stats)
    elif config.out_through_queries:
        COUNT: gl.constexpr = queries.ring.slots.shape[0] * config.qk_width // config.v_width
        staging = reinterpret(queries.ring.slots, out.dtype, [COUNT, 1, 1, ROWS, config.v_width], out.layout)
        results = Results(Port(out, slides[3]), staging, out_view, stats)
    else:
        results = Results(Port(out, slides[3]), tile_buffers(out, config.groups, ROWS, config.v_width), out_view, stats)
    fence_async_shared()
    ptx.await_earlier_kernels()
    if config.groups == 2:
        gl.warp_specialize(
            [
                (_worker, (work, feeds, results, rule, 0, config)),
                (_worker, (work, feeds, results, rule, 1, config)),
                (load_query_tiles, (work, feeds, config)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_worker, (work, feeds, results, rule, 0, config)),
                (_worker, (work, feeds, results, rule, 1, config)),
                (_worker, (work, feeds, results, rule, 2, config)),
                (load_query_tiles, (work, feeds, config)),
            ],
            [4, 4, 1],
            [160, 160, 32],
        )


@gluon.jit
def _worker(work: Work, feeds: Feeds, results: Results, rule: Rule, GROUP: gl.constexpr, config: gl.constexpr) -> None:
    letters, queries, rings = feeds.mailbox, moved(feeds.q.ring, GROUP), feeds.rings
    if GROUP == config.groups - 1:
        pass_baton(GROUP, config)
    request = mailbox.await_request(letters)
    while request != mailbox.DONE:
        share = share_of(work, mailbox.read_letter(letters, work), rule, GROUP, config)
        own_rings = pass_over_first(rings, share, GROUP, config)
        attended = attend(share, request == mailbox.FRESH, queries, own_rings, feeds.bias, rule, GROUP, config)

        wanted = _judge(attended, share, letters, request, feeds.verdicts, GROUP, config)
        release(letters)
        _finish(attended, share, wanted, request, queries, results, work.shape, rule, GROUP, config)

        queries = _done_with_queries(queries, share, config)
        rings, letters = pass_over_rest(rings, share, GROUP, config), moved(letters, 1)
        request = mailbox.await_request(letters)
    if GROUP == 0:
        take_baton(GROUP, config)
    tma.store_wait(0)


@gluon.jit
def _judge(
    attended: Attended,
    share: Share,
    letter: Ring,
    request: gl.tensor,
    verdicts: gl.shared_memory_descriptor,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> gl.tensor:
    """Marks the rows that want a second pass, and returns those to write now.

    A second pass writes only the rows that went wrong, so that no row depends on a key that it cannot see.
    """
    positions = share.rows.first + row_numbers(attended.out[0])
    wanted = (positions >= 0) & (positions < share.rows.span.q_length)
    if request != mailbox.FRESH:
        wanted &= verdicts.index((request - mailbox.AGAIN) * config.groups + GROUP).load(wanted.type.layout) != 0
    was_optimistic = attended.was_optimistic & config.optimistic
    wrong = wanted & was_optimistic & softmax.went_wrong(attended.row_max, attended.row_sum)
    verdicts.index(slot_of(letter) * config.groups + GROUP).store(wrong.to(gl.int8))
    return wanted


@gluon.jit
def _finish(
    attended: Attended,
    share: Share,
    wanted: gl.tensor,
    request: gl.tensor,
    queries: Ring,
    results: Results,
    shape: Shape,
    rule: Rule,
    GROUP: gl.constexpr,
    config: gl.constexpr,
) -> None:
    """Normalises the rows, and stores them and their statistics."""
    rows = share.rows
    inverse, row_max, row_sum = softmax.finish_rows(attended.row_max, attended.row_sum, rule, rows.sequence, rows.head)
    by_tma = (request == mailbox.FRESH) & (block_count(share.walk) > 0)
    stage = slot_of(queries) * (config.qk_width // config.v_width) if config.out_through_queries else GROUP
    store_output(scaled_output(attended.out, inverse), results, rows, wanted, by_tma, stage, config)
    positions = rows.first + row_numbers(attended.out[0])
    store_stats(results.stats, row_index(shape, rows.span, rows.head, positions), wanted, row_max, row_sum)


@gluon.jit
def _done_with_queries(queries: Ring, share: Share, config: gl.constexpr) -> Ring:
    """A tile without blocks has loaded none. A key loop lets go of its own, unless the output leaves through them."""
    if share.loaded > 0:
        if config.out_through_queries:
            tma.store_wait(0)
            release(queries)
        queries = moved(queries, config.groups)
    return queries
