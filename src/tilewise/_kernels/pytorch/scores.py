"""The scores of one tile, with every option applied. The forward and backward passes both take them from here."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from tilewise._kernels.pytorch.functions import ListedKeys, PullBack, ScoreFunction
from tilewise._kernels.shared import dropout_mask
from tilewise._problem import LOG2_E, Problem

ROWS_PER_TILE, KEYS_PER_BLOCK = 256, 512


@dataclass
class Batch:
    """Sequences of one shape, in the dtype of the arithmetic. Query heads are split into (kv_heads, group)."""

    problem: Problem
    q: Tensor  # (sequences, kv_heads, group, queries, dim)
    k: Tensor  # (sequences, kv_heads, keys, dim)
    v: Tensor
    mask: Tensor | None  # (sequences, heads, queries, keys)
    bias: Tensor | None
    slopes: Tensor | None  # (sequences, heads)
    seed: Tensor | None
    sequences: Tensor  # Their places in the call, for dropout
    diagonal: int  # The key on which the first query lies
    score_function: ScoreFunction | None
    listed: ListedKeys | None
    indices: Tensor | None  # (sequences, kv_heads or 1, queries, count)
    levels: Tensor | None  # Of a tree of drafts

    def by_group(self, x: Tensor) -> Tensor:
        return x.unflatten(1, self.q.shape[1:3])

    def row_tiles(self) -> Iterator[slice]:
        return _pieces(0, self.q.shape[3], ROWS_PER_TILE)

    def key_blocks(self, rows: slice) -> Iterator[slice]:
        """The blocks in which these rows see a key."""
        rows = rows if self.levels is None else slice(0, rows.stop)
        start = max(rows.start + self.diagonal - self.problem.left, 0)
        stop = min(rows.stop + self.diagonal + self.problem.right, self.k.shape[2])
        if chunk := self.problem.chunk:
            start = max(start, (rows.start + self.diagonal) // chunk * chunk)
            stop = min(stop, ((rows.stop - 1 + self.diagonal) // chunk + 1) * chunk)
        blocks = _pieces(start, stop, KEYS_PER_BLOCK)
        return blocks if self.listed is None else self.listed.narrowed(rows, blocks)

    def scores(self, rows: slice, keys: slice) -> tuple[Tensor, PullBack | None]:
        """Scores in base 2, -inf where hidden. If they are not linear in q·k, also the way back for their gradient."""
        problem = self.problem
        scores = grouped_product(self.q[..., rows, :], self.k[:, :, keys].mT)
        pull_back = None
        if self.score_function is not None:
            scores, pull_back = self.score_function.apply(scores * problem.scale, self._inputs(rows, keys))
            scores = _in_base_2(scores)
        elif problem.softcap is None:
            scores = scores * (problem.scale * LOG2_E)
        else:
            squashed = torch.tanh(scores * (problem.scale / problem.softcap))
            scores = squashed * (problem.softcap * LOG2_E)
            pull_back = functools.partial(_through_tanh, squashed)
        own_keys, key_positions = self._positions(rows)[:, None] + self.diagonal, self._positions(keys)
        if self.levels is not None:
            own_keys, key_positions = self._along_tree(self.levels[:, None, None], rows, key_positions)
        distance = key_positions - own_keys
        if self.slopes is not None:
            scores -= self.by_group(self.slopes)[..., None, None] * LOG2_E * distance.abs()
        if self.bias is not None:
            scores += _in_base_2(self.by_group(self.bias[..., rows, keys]).to(scores.dtype))
        hidden = (distance < -problem.left) | (distance > problem.right)
        if problem.chunk is not None:
            hidden = hidden | (key_positions // problem.chunk != own_keys // problem.chunk)
        if self.mask is not None:
            hidden = hidden | ~self.by_group(self.mask[..., rows, keys])
        if self.listed is not None:
            hidden = hidden | ~self.listed.seen(rows, self._inputs(rows, keys))
        if self.indices is not None:
            hidden = hidden | (times_chosen(self.indices[:, :, None, rows], keys) == 0)
        return scores.masked_fill_(hidden, -torch.inf), pull_back

    def _along_tree(self, levels: Tensor, rows: slice, keys: Tensor) -> tuple[Tensor, Tensor]:
        """A draft's position follows its depth. To each query, the drafts off its own path lie in the future."""
        own_keys = levels.diagonal(0, 3, 4)[..., rows, None] + self.diagonal
        drafts = keys - self.diagonal
        of_keys = levels[..., rows, drafts.clamp(min=0)]
        on_path = of_keys >= max(-self.diagonal, 0)
        return own_keys, keys.where(drafts < 0, (of_keys + self.diagonal).where(on_path, own_keys + 1))

    def counted(self, weights: Tensor, rows: slice, keys: slice) -> Tensor:
        """A key counts as often as it is chosen."""
        return weights if self.indices is None else weights * times_chosen(self.indices[:, :, None, rows], keys)

    def drop(self, weights: Tensor, rows: slice, keys: slice) -> Tensor:
        if self.seed is None:
            return weights
        kept = dropout_mask.kept(self.seed, self.problem.dropout_p, *self._inputs(rows, keys).values())
        return weights * kept * dropout_mask.keep_scale(self.problem.dropout_p)

    def _inputs(self, rows: slice, keys: slice) -> dict[str, Tensor]:
        """Where each score of a tile lies, under the names that a user's function knows."""
        heads = self.by_group(self._positions(slice(0, self.problem.heads)).view(1, -1, 1, 1))
        sequences = self.sequences.view(-1, 1, 1, 1, 1)
        return {"b": sequences, "h": heads, "q": self._positions(rows)[:, None], "k": self._positions(keys)}

    def _positions(self, piece: slice) -> Tensor:
        return torch.arange(piece.start, piece.stop, device=self.q.device)


def times_chosen(indices: Tensor, keys: slice) -> Tensor:
    """How often each of these keys occurs along the last axis."""
    count = keys.stop - keys.start
    columns = (indices - keys.start + 1).clamp(0, count + 1)
    return indices.new_zeros(*indices.shape[:-1], count + 2).scatter_add_(-1, columns, torch.ones_like(columns))[
        ..., 1:-1
    ]


def grouped_product(by_query: Tensor, shared: Tensor) -> Tensor:
    """(.., group, rows, n) times (.., n, m), without repeating the second for each head of the group."""
    return (by_query.flatten(2, 3) @ shared).unflatten(2, by_query.shape[2:4])


def _in_base_2(x: Tensor) -> Tensor:
    """The lowest finite number, a common stand-in for a mask, must not overflow to -inf."""
    return (x * LOG2_E).clamp(min=torch.finfo(x.dtype).min).masked_fill(x.isneginf(), -torch.inf)


def _through_tanh(squashed: Tensor, d_scores: Tensor) -> Tensor:
    return d_scores * (1 - squashed * squashed)


def _pieces(start: int, stop: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, stop)) for first in range(start, stop, size))
