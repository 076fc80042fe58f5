"""The attention calls that a rank makes in each step of the ring.

A packed call has one window for all its sequences, measured from each one's last query and last key. So what a window
shows of two pieces of a document is cut into a rectangle and a triangle, which need no number of their own.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewise._problem import UNLIMITED
from tilewise.distributed._documents import Shard, shards_of
from tilewise.distributed._runs import Runs


class Band(NamedTuple):
    """The keys seen on each side of the diagonal."""

    left: int
    right: int


_RECTANGLE, _LOWER_TRIANGLE, _UPPER_TRIANGLE = Band(UNLIMITED, UNLIMITED), Band(UNLIMITED, 0), Band(0, UNLIMITED)


class Call(NamedTuple):
    """Run i of this rank's queries attends to run i of the visiting keys. No token is in two runs."""

    rows: Runs
    keys: Runs
    band: Band


# The calls on the keys that have come 0, 1, 2... hops.
Plan = Sequence[Sequence[Call]]


def plan_sequence(queries: int, keys: int, causal: bool, rank: int, ranks: int) -> Plan:
    """Without documents or a window, each step is one call."""
    whole = Call(Runs.single(0, queries), Runs.single(0, keys), _RECTANGLE)
    if not causal:
        return [[whole]] * ranks
    # A lower rank's chunks enclose ours in the sequence, and ours enclose a higher rank's.
    of_lower = whole._replace(keys=Runs.single(0, keys // 2))
    of_higher = whole._replace(rows=Runs.single(queries // 2, queries))
    return [[whole._replace(band=_LOWER_TRIANGLE)]] + [[of_lower]] * rank + [[of_higher]] * (ranks - 1 - rank)


@functools.lru_cache(maxsize=64)
def plan_documents(offsets: tuple[int, ...], shard_length: int, band: Band, rank: int, ranks: int) -> Plan:
    """Blocks of one shape share a packed call. Every query and every key in a call is in some visible pair."""
    shards = shards_of(offsets, ranks, shard_length)
    return [_calls(_blocks_by_document(shards, band, rank, (rank - hops) % ranks)) for hops in range(ranks)]


@functools.lru_cache(maxsize=64)
def plan_window(shard_length: int, band: Band, rank: int, ranks: int) -> Plan:
    """The balanced order is that of one document. Each block is a dense call, which takes a whole batch."""
    shards = shards_of((0, shard_length * ranks), ranks, shard_length)
    steps = (_blocks_by_document(shards, band, rank, (rank - hops) % ranks) for hops in range(ranks))
    return [[_call([block]) for blocks in step for block in blocks] for step in steps]


class _Block(NamedTuple):
    rows: range
    keys: range
    band: Band


class _Held(NamedTuple):
    """Tokens of the whole sequence, and where they lie in their shard."""

    tokens: range
    places: range

    def places_of(self, tokens: range) -> range:
        return self.places[tokens.start - self.tokens.start : tokens.stop - self.tokens.start]


def _held_by_document(shard: Shard) -> dict[int, list[_Held]]:
    by_document, place = defaultdict(list), 0
    for tokens, document in shard:
        if document is not None:
            by_document[document].append(_Held(tokens, range(place, place + len(tokens))))
        place += len(tokens)
    return by_document


def _blocks_by_document(shards: Sequence[Shard], band: Band, rank: int, source: int) -> Iterator[list[_Block]]:
    own, visiting = _held_by_document(shards[rank]), _held_by_document(shards[source])
    for document, pieces in own.items():
        if source == rank and _ignores_gaps(pieces, band):
            places = range(pieces[0].places.start, pieces[-1].places.stop)
            yield [_Block(places, places, band)]
        elif document in visiting:
            blocks: list[_Block] = []
            for queries in pieces:
                for keys in visiting[document]:
                    for seen in _visible(queries.tokens, keys.tokens, band):
                        _join(blocks, _Block(queries.places_of(seen.rows), keys.places_of(seen.keys), seen.band))
            yield blocks


def _ignores_gaps(pieces: Sequence[_Held], band: Band) -> bool:
    """Whether the band shows the same pairs of these pieces when they are laid end to end."""
    span = pieces[-1].tokens.stop - pieces[0].tokens.start
    return span == sum(len(piece.tokens) for piece in pieces) or all(side == 0 or side >= span - 1 for side in band)


def _visible(rows: range, keys: range, band: Band) -> list[_Block]:
    """Of two pieces that are the same or lie apart."""
    if rows == keys:
        return [_Block(rows, keys, band)]
    if keys.start < rows.start:
        rows = range(rows.start, min(rows.stop, keys.stop + band.left))
        keys = range(max(keys.start, rows.start - band.left), keys.stop)
        # The last query sees this many keys fewer than the first.
        lost = rows.stop - 1 - band.left - keys.start
        cut = lost + 1 if lost > 0 else 0
        blocks = _Block(rows, keys[:cut], _UPPER_TRIANGLE), _Block(rows, keys[cut:], _RECTANGLE)
    else:
        rows = range(max(rows.start, keys.start - band.right), rows.stop)
        keys = range(keys.start, min(keys.stop, rows.stop + band.right))
        # The first query sees this many keys fewer than the last.
        lost = keys.stop - 1 - band.right - rows.start
        cut = lost + 1 if lost > 0 else 0
        blocks = _Block(rows[:cut], keys, _LOWER_TRIANGLE), _Block(rows[cut:], keys, _RECTANGLE)
    return [block for block in blocks if block.rows and block.keys]


def _join(blocks: list[_Block], new: _Block) -> None:
    """Adds a block. A rectangle that continues an earlier one becomes part of it."""
    for old in blocks:
        beside = old.rows == new.rows and old.keys.stop == new.keys.start
        below = old.keys == new.keys and old.rows.stop == new.rows.start
        if old.band == new.band == _RECTANGLE and (beside or below):
            blocks.remove(old)
            rows, keys = range(old.rows.start, new.rows.stop), range(old.keys.start, new.keys.stop)
            _join(blocks, _Block(rows, keys, _RECTANGLE))
            return
    blocks.append(new)


def _calls(by_document: Iterator[list[_Block]]) -> list[Call]:
    """Blocks that share a query or a key go to different calls, so each call's results are added without a race."""
    groups: dict[tuple[Band, int], list[_Block]] = defaultdict(list)
    for blocks in by_document:
        layers: list[int] = []
        for block in blocks:
            taken = {layer for layer, other in zip(layers, blocks, strict=False) if _collide(block, other)}
            layers.append(min(set(range(len(blocks))) - taken))
            groups[block.band, layers[-1]].append(block)
    return [_call(blocks) for blocks in groups.values()]


def _collide(a: _Block, b: _Block) -> bool:
    return a.band == b.band and any(x.start < y.stop and y.start < x.stop for x, y in zip(a[:2], b[:2], strict=True))


def _call(blocks: Sequence[_Block]) -> Call:
    return Call(Runs.of([block.rows for block in blocks]), Runs.of([block.keys for block in blocks]), blocks[0].band)
