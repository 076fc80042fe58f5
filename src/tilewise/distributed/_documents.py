"""Which rank holds which tokens of packed documents.

The offsets and the size of a shard alone decide it, so one sharding serves every layer, whatever its window.
"""

import functools
import heapq
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._api.arguments import required_tensor
from tilewise.distributed._runs import Runs

# A document stays whole if a rank's work is worth this many like it. Its chunks would leave tiles mostly empty.
_WHOLE_PER_RANK = 8


class Piece(NamedTuple):
    """Consecutive tokens of the whole sequence. Padding, and tokens outside the offsets, are of no document."""

    tokens: range
    document: int | None


Shard = tuple[Piece, ...]


def read_offsets(offsets: Tensor) -> tuple[int, ...]:
    if required_tensor("offsets", offsets).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offsets is {offsets.dtype}; cast it to torch.int32")
    if offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError(f"offsets has shape {tuple(offsets.shape)}; it must be (documents + 1,)")
    if offsets.is_meta:
        raise ValueError("offsets is a meta tensor, which holds no values; pass one on the CPU")
    bounds = tuple(offsets.tolist())
    for before, bound in itertools.pairwise((0, *bounds)):
        if bound < before:
            raise ValueError(f"offsets falls from {before} to {bound}; pass the running sum of the documents' lengths")
    return bounds


def check_room(shard_name: str, shard_length: int, offsets: Sequence[int], ranks: int) -> None:
    if offsets[-1] > shard_length * ranks:
        raise ValueError(
            f"offsets ends at {offsets[-1]}, but {shard_name} has {shard_length} tokens on each of {ranks} ranks; "
            "pass the offsets of the whole sequence, as shard_sequence got them"
        )


@functools.lru_cache(maxsize=16)
def shards_of(offsets: tuple[int, ...], ranks: int, shard_length: int) -> tuple[Shard, ...]:
    """Each rank's pieces, in the order of the sequence. They cover `ranks * shard_length` tokens, once each."""
    documents = [Piece(range(*ends), number) for number, ends in enumerate(itertools.pairwise(offsets))]
    documents.sort(key=lambda document: -len(document.tokens))
    long = _count_long([len(document.tokens) for document in documents], ranks)
    dealer = _Dealer(ranks)
    for turn, document in enumerate(documents[:long]):
        dealer.fold(document, turn)
    dealer.fill(documents[long:], -(-(offsets[-1] - offsets[0]) // ranks))
    outside = range(offsets[0]), range(offsets[-1], ranks * shard_length)
    dealer.fill([Piece(tokens, None) for tokens in outside], shard_length)
    return tuple(tuple(sorted(pieces, key=lambda piece: piece.tokens.start)) for pieces in dealer.pieces)


def positions_of(shards: Sequence[Shard], device: torch.device) -> Tensor:
    """Where the tokens of these shards, laid end to end, lie in the whole sequence."""
    return Runs.of([piece.tokens for shard in shards for piece in shard]).indices(device)


def inverse_of(positions: Tensor) -> Tensor:
    return torch.empty_like(positions).scatter_(0, positions, torch.arange(len(positions), device=positions.device))


def _count_long(falling_lengths: Sequence[int], ranks: int) -> int:
    """A document's share of all pairs is at its largest under a window as long as itself, so it is judged there."""
    tokens_of_longer, pairs_of_rest = 0, sum(length * length for length in falling_lengths)
    for count, length in enumerate(falling_lengths):
        if length * length * _WHOLE_PER_RANK * ranks <= tokens_of_longer * length + pairs_of_rest:
            return count
        tokens_of_longer += length
        pairs_of_rest -= length * length
    return len(falling_lengths)


class _Dealer:
    def __init__(self, ranks: int) -> None:
        self.pieces: list[list[Piece]] = [[] for _ in range(ranks)]
        self.held = [0] * ranks

    def fold(self, document: Piece, turn: int) -> None:
        """Gives each rank an early chunk and a late one, which differ by a token at most.

        A window shows the outermost chunks the fewest keys, so the ranks take turns to get those.
        """
        ranks, rest = len(self.held), document.tokens
        even_share, spare = divmod(len(rest), ranks)
        emptiest = set(sorted(range(ranks), key=self.held.__getitem__)[:spare])
        for rank in ((turn + step) % ranks for step in range(ranks)):
            share = even_share + (rank in emptiest)
            early = (share + (turn // ranks + rank) % 2) // 2
            late_start = len(rest) - (share - early)
            self._give(rank, rest[:early], document.document)
            self._give(rank, rest[late_start:], document.document)
            rest = rest[early:late_start]

    def fill(self, pieces: Sequence[Piece], capacity: int) -> None:
        """Gives each piece to the emptiest rank, and cuts it only if that has no room for it."""
        by_load = sorted((held, rank) for rank, held in enumerate(self.held))
        for rest, document in pieces:
            while rest:
                held, rank = by_load[0]
                self._give(rank, rest[: capacity - held], document)
                rest = rest[capacity - held :]
                heapq.heapreplace(by_load, (self.held[rank], rank))

    def _give(self, rank: int, tokens: range, document: int | None) -> None:
        if tokens:
            self.pieces[rank].append(Piece(tokens, document))
            self.held[rank] += len(tokens)
