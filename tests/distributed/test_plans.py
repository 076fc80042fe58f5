"""Who holds which tokens and computes which pairs, for any number of ranks and with no process."""

import itertools
import random

import pytest
import torch

from tests.distributed.worker import same_document
from tilewise._problem import UNLIMITED
from tilewise.distributed._documents import positions_of, shards_of
from tilewise.distributed._ring_plan import Band, plan_documents, plan_sequence, plan_window
from tilewise.distributed._sharding import pairs_by_rank

CPU = torch.device("cpu")
CAUSAL, FULL = Band(UNLIMITED, 0), Band(UNLIMITED, UNLIMITED)


def offsets_of(lengths, first=0):
    return tuple(itertools.accumulate(lengths, initial=first))


def in_band(queries, keys, band):
    distance = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    return (distance >= -band.left) & (distance <= band.right)


def lengths_in(call):
    return zip(*([b - a for a, b in itertools.pairwise(runs.offsets)] for runs in (call.rows, call.keys)), strict=True)


def times_computed(plans, positions):
    """For each pair of the whole sequence. On the way it checks that no call holds a token in vain, or twice."""
    ranks = len(plans)
    counts = torch.zeros([sum(map(len, positions))] * 2, dtype=torch.int32)
    for rank, hops in itertools.product(range(ranks), repeat=2):
        for call in plans[rank][hops]:
            rows, keys = positions[rank][call.rows.indices(CPU)], positions[rank - hops][call.keys.indices(CPU)]
            seen = torch.block_diag(*(in_band(*lengths, call.band) for lengths in lengths_in(call)))
            assert seen.any(0).all() and seen.any(1).all()
            assert len(rows.unique()) == len(rows) and len(keys.unique()) == len(keys)
            counts[rows[:, None], keys] += seen
    return counts


def pairs_in(plan):
    total = 0
    for call in itertools.chain(*plan):
        for queries, keys in lengths_in(call):
            diagonal = torch.arange(keys - queries, keys)
            first, last = (diagonal - call.band.left).clamp(min=0), (diagonal + call.band.right).clamp(max=keys - 1)
            total += int((last - first + 1).sum())
    return total


def plans_for(offsets, band, ranks):
    return [plan_documents(offsets, -(-offsets[-1] // ranks), band, rank, ranks) for rank in range(ranks)]


def draw_band(chance):
    return Band(*(chance.choice([0, UNLIMITED, chance.randint(1, 6), chance.randint(1, 40)]) for _ in range(2)))


def test_each_visible_pair_of_documents_is_computed_once_and_no_other():
    for seed in range(120):
        chance = random.Random(seed)
        ranks, band = chance.randint(1, 5), draw_band(chance)
        lengths = [chance.randint(0, 50) for _ in range(chance.randint(0, 3))]
        lengths += [chance.randint(0, 4) for _ in range(chance.choice([1, 5, 50]))]
        chance.shuffle(lengths)
        offsets = offsets_of(lengths, chance.choice([0, 0, 3]))
        shard_length = offsets[-1] // ranks + chance.choice([1, 1, 4])
        positions = [positions_of([shard], CPU) for shard in shards_of(offsets, ranks, shard_length)]
        tokens = ranks * shard_length
        assert {len(held) for held in positions} == {shard_length}, seed
        assert torch.cat(positions).sort().values.tolist() == list(range(tokens)), seed
        plans = [plan_documents(offsets, shard_length, band, rank, ranks) for rank in range(ranks)]
        visible = same_document(offsets, tokens) & in_band(tokens, tokens, band)
        assert torch.equal(times_computed(plans, positions), visible.int()), seed


def test_each_pair_in_a_window_is_computed_once_and_no_other():
    for seed in range(80):
        chance = random.Random(seed)
        ranks, band, shard_length = chance.randint(1, 5), draw_band(chance), 2 * chance.randint(1, 9)
        tokens = ranks * shard_length
        positions = [torch.cat(pair) for pair in pairs_by_rank(torch.arange(tokens), 0, ranks)]
        plans = [plan_window(shard_length, band, rank, ranks) for rank in range(ranks)]
        assert all(len(call.rows.shifts) == 1 for plan in plans for call in itertools.chain(*plan)), seed
        assert torch.equal(times_computed(plans, positions), in_band(tokens, tokens, band).int()), seed


_CHANCE = random.Random(0)
MIXES = {
    "one document": [8191],
    "uneven": [3001, 17, 9001, 1, 0, 4099, 333, 2074],
    "one long among many short": [*(_CHANCE.randint(1, 60) for _ in range(99)), 10007, *[33] * 50],
    "all short": [_CHANCE.randint(1, 100) for _ in range(200)],
    "one too many to deal out whole": [50] * 65,
}


@pytest.mark.parametrize("band", [CAUSAL, FULL, Band(0, 0), Band(16, 0), Band(64, 64)], ids=str)
@pytest.mark.parametrize("mix", MIXES)
def test_the_ranks_compute_equally_many_pairs(mix, band):
    for ranks in (3, 4, 8):
        pairs = [pairs_in(plan) for plan in plans_for(offsets_of(MIXES[mix]), band, ranks)]
        assert max(pairs) <= 1.02 * sum(pairs) / ranks, pairs


@pytest.mark.parametrize("width", [8, 64, 512, 2048, 3000])
def test_a_window_unbalances_one_sequence_no_more_than_the_docs_say(width):
    tokens, ranks = 4096, 8
    pairs = [pairs_in(plan_window(tokens // ranks, Band(width, 0), rank, ranks)) for rank in range(ranks)]
    assert max(pairs) <= min(1 / (1 - width / (2 * tokens)), 4 / 3) * sum(pairs) / ranks


def test_under_a_narrow_window_only_neighbours_cost_a_call():
    for plan in (plan_window(64, Band(8, 0), 3, 8), plans_for(offsets_of([509]), Band(8, 0), 8)[3]):
        assert [hops for hops, calls in enumerate(plan) if calls] == [0, 1, 7]


def test_short_documents_stay_whole():
    for plan in plans_for(offsets_of([10, 30] * 40), CAUSAL, 4):
        assert [len(calls) for calls in plan] == [1, 0, 0, 0]
        assert set(lengths_in(plan[0][0])) == {(10, 10), (30, 30)}


@pytest.mark.parametrize("band", [CAUSAL, FULL], ids=str)
def test_without_a_window_a_step_is_one_call(band):
    for rank, plan in enumerate(plans_for(offsets_of([1001, 333, 700]), band, 4)):
        assert [len(calls) for calls in plan] == [1] * 4
        assert plan_documents((0, 64), 16, band, rank, 4) == plan_sequence(16, 16, band == CAUSAL, rank, 4)
