"""How the Hopper serving kernels cut a step into pieces, and the sharing of that between layers."""

import collections
import random

import pytest
import torch

import tilewise
from tests.support.caches import check_cached, filled_cache
from tests.support.graphs import captured
from tests.support.memory import assert_same_bits
from tilewise._kernels.shared import pieces
from tilewise._kernels.shared.gpu import required_gpu
from tilewise._kernels.shared.launch import Launch

KEYS, ROWS, KV_HEADS, GROUP = 128, 128, 2, 4
Entry = collections.namedtuple("Entry", "sequence kv_head first_row rows slot parts start whole_start whole_stop stop")


@pytest.fixture
def tables(backend, monkeypatch):
    """Those that calls make."""
    if backend.name != "hopper" or backend.dense_only:
        pytest.skip("only the Hopper serving kernels have such a schedule")
    made, launch = [], Launch.__call__

    def recording(self, programs, *arguments):
        launch(self, programs, *arguments)
        if self.kernel.fn.__name__ == "cutting_kernel" and not any(arguments[0] is table for table in made):
            made.append(arguments[0])

    monkeypatch.setattr(Launch, "__call__", recording)
    monkeypatch.setattr("tilewise._dispatch._plans", {})
    return made


def entries_for(backend, tables, monkeypatch, counts, lengths):
    """Only the schedule is made, so the step may be as large as an engine's."""
    launch = Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda self, *x: "cutting" in self.kernel.fn.__name__ and launch(self, *x))
    q, page = backend.normal(sum(counts), KV_HEADS * GROUP, 64), backend.normal(1, KV_HEADS, 128, 64)
    options = {"q_offsets": backend.offsets(counts), "block_table": backend.indices([[0] * 1024] * len(counts))}
    backend.cached_attention(q, page, page, backend.indices(lengths), **options)
    return entries_of(tables.pop())


def entries_of(table):
    header, *rows = table.view(-1, pieces.FIELDS.value).tolist()
    return [Entry(*row[: len(Entry._fields)]) for row in rows[: header[pieces.PIECES.value]]]


@pytest.mark.parametrize("sequences", [1, 2, 7, 126, 127, 300])
def test_pieces_cover_what_each_tile_sees_once(backend, tables, monkeypatch, sequences):
    draw = random.Random(sequences)
    counts = [1, *(draw.choice([0, 1, 1, 1, 8, 33, 200]) for _ in range(sequences - 1))]
    lengths = [count + draw.choice([0, 100, 3000, 100_000]) for count in counts]
    entries = entries_for(backend, tables, monkeypatch, counts, lengths)

    found = collections.defaultdict(list)
    for entry in sorted(entries, key=lambda entry: entry.start):
        found[entry[:4]] += range(entry.start, entry.stop)
    wanted = {}
    for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        for first_row in range(0, count * GROUP, ROWS):
            rows = min(count * GROUP - first_row, ROWS)
            last_key = length - count + (first_row + rows - 1) // GROUP
            wanted |= {(sequence, head, first_row, rows): [*range(last_key // KEYS + 1)] for head in range(KV_HEADS)}
    assert found == wanted
    slots = [entry.slot for entry in entries if entry.parts > 1]
    assert sorted(slots) == [*range(len(slots))]


def test_one_long_sequence_among_short_ones_is_shared_out(backend, tables, monkeypatch):
    entries = entries_for(backend, tables, monkeypatch, [1] * 64, [500] * 40 + [131_072] + [500] * 23)
    ends = [0] * required_gpu(backend.device).processors
    for entry in entries:
        ends[ends.index(min(ends))] += entry.stop - entry.start
    assert max(ends) < 1.25 * sum(ends) / len(ends)


@pytest.mark.parametrize("invariant", [False, True])
def test_offsets_that_overlap_stay_inside_the_room_for_parts(backend, tables, monkeypatch, invariant):
    rooms, launch = [], Launch.__call__
    monkeypatch.setattr(Launch, "__call__", lambda self, *x: (rooms.extend(filter(is_room, x)), launch(self, *x)))
    (q, *caches), offsets = backend.qkv(1, 2100, heads=1), backend.indices([0, 1] * 8)
    options = {"q_offsets": offsets, "cache_rows": offsets[1:] * 0, "batch_invariant": invariant}
    backend.cached_attention(q[0], *caches, backend.indices([2100] * 15), **options)
    entries = entries_of(tables.pop())
    assert 0 < len(entries) <= rooms[0].entries
    assert all(entry.slot + entry.parts <= rooms[0].slots for entry in entries if entry.parts > 1 and not entry.start)


def is_room(argument):
    return hasattr(argument, "most_parts")


def step(backend):
    lengths = [300, 0, 41]
    caches = [filled_cache(backend, lengths, 320) for _ in range(2)]
    return backend.normal(3, 16, 3, 64), *caches, backend.indices(lengths)


def test_layers_share_a_schedule_only_where_it_is_the_same(backend, tables):
    *tensors, lengths = step(backend)
    trees = backend.indices([[-1, 0, 0]]), backend.indices([[-1, -1, 1]])
    kinds = [{}, {"window": (9, 0)}, {"causal": False}, {"parents": trees[0]}, {"parents": trees[1]}]
    with tilewise.SharedSchedule():
        for options in kinds * 2:
            check_cached(backend, *tensors, lengths, **options)
        check_cached(backend, *tensors, lengths // 2)
    assert len(tables) == len(kinds) + 1
    lengths //= 3
    check_cached(backend, *tensors, lengths)


@pytest.mark.gpu
def test_a_graph_makes_its_shared_schedule_at_each_replay(backend):
    (*tensors, lengths), schedule = step(backend), tilewise.SharedSchedule()

    def layers():
        with schedule:
            return [backend.cached_attention(*tensors, lengths) for _ in range(3)]

    layers()
    graph, outputs = captured(layers)
    lengths //= 2
    graph.replay()
    assert_same_bits(torch.stack(outputs), check_cached(backend, *tensors, lengths)["out"].expand(3, -1, -1, -1, -1))
