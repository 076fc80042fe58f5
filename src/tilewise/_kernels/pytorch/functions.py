"""A user's score function and block mask, applied to one tile of (sequences, kv_heads, group, rows, keys)."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard

from tilewise._mods.evaluate import evaluate, inside
from tilewise._problem import FULL, HIDDEN, PARTIAL, BlockLists, Problem, Wanted

PullBack = Callable[[Tensor], Tensor]


class ScoreFunction:
    """In a backward pass, which gives `wanted`, it also sums the gradients of the captured tensors."""

    def __init__(self, problem: Problem, captured: Sequence[Tensor], wanted: Wanted | None) -> None:
        self.program, self.backward = str(problem.functions.score), wanted is not None
        self.captured = [x.detach() for x in captured]
        self.sums = {
            i: captured[i].new_zeros(
                captured[i].numel(), dtype=torch.promote_types(captured[i].dtype, problem.stats_dtype)
            )
            for i in (wanted.captured if wanted else ())
        }

    def apply(self, scores: Tensor, inputs: dict[str, Tensor]) -> tuple[Tensor, PullBack | None]:
        if not self.backward:
            return evaluate(self.program, inputs | {"score": scores}, self.captured).to(scores.dtype).expand_as(
                scores
            ), None
        leaves, places = [scores], []

        def as_leaf(position: int, indices: Sequence[Tensor], loaded: Tensor) -> Tensor:
            if position not in self.sums:
                return loaded
            offsets = torch.zeros_like(loaded, dtype=torch.int64)
            for index, size in zip(indices, self.captured[position].shape, strict=True):
                offsets = offsets * size + inside(index, size)
            places.append((self.sums[position], offsets))
            leaves.append(loaded.expand_as(scores).detach().requires_grad_())
            return leaves[-1]

        with _recording():
            new = evaluate(self.program, inputs | {"score": scores.requires_grad_()}, self.captured, as_leaf)
            new = new.to(scores.dtype).expand_as(scores)

        def pull_back(d_new: Tensor) -> Tensor:
            if not new.requires_grad:
                return torch.zeros_like(d_new)
            with _recording():
                found = torch.autograd.grad(new, leaves, d_new, materialize_grads=True)
            # A derivative may be NaN at a hidden pair.
            d_scores, *d_loads = (gradient.detach().masked_fill(d_new == 0, 0) for gradient in found)
            for (total, offsets), d_load in zip(places, d_loads, strict=True):
                total.index_add_(0, offsets.flatten(), d_load.sum_to_size(offsets.shape).flatten())
            return d_scores

        return new.detach(), pull_back

    def gradients(self) -> tuple[Tensor | None, ...]:
        read = self.captured if self.sums else ()
        return tuple(self.sums[i].view(x.shape).to(x.dtype) if i in self.sums else None for i, x in enumerate(read))


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    """Inside an operator, the dispatcher has switched autograd off, and `enable_grad` alone does not undo that."""
    with (
        _SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        _SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


class ListedKeys:
    """Which pairs a block mask shows. An entry outside the keys counts for nothing, and a repeated one counts once."""

    def __init__(self, problem: Problem, lists: BlockLists, captured: Sequence[Tensor]) -> None:
        assert problem.functions.block_size is not None
        self.problem, self.lists, self.captured = problem, lists, captured
        self.rows_per_block, self.keys_per_block = problem.functions.block_size
        self.key_blocks = -(-problem.k_length // self.keys_per_block)
        self._latest: tuple[slice, Tensor] | None = None

    def without_unlisted(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Keys that no query lists may hold NaN, which a weight of 0 would not remove."""
        listed = self._kinds(slice(None), merged=True)[:, :, 0] != HIDDEN
        if listed.shape[1] > 1:
            listed = listed.unflatten(1, (self.problem.kv_heads, self.problem.group)).any(2)
        unlisted = ~listed[:, :, torch.arange(k.shape[2], device=k.device) // self.keys_per_block, None]
        return k.masked_fill(unlisted, 0), v.masked_fill(unlisted, 0)

    def narrowed(self, rows: slice, pieces: Iterator[slice]) -> Iterator[slice]:
        """The pieces without the blocks at their ends that none of these rows lists. It reads the lists on the host."""
        if self.problem.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            yield from pieces
            return
        listed, size = self._kinds_of(rows).flatten(0, 2).any(0).tolist(), self.keys_per_block
        for keys in pieces:
            if blocks := [i for i in range(keys.start // size, (keys.stop - 1) // size + 1) if listed[i]]:
                yield slice(max(keys.start, blocks[0] * size), min(keys.stop, (blocks[-1] + 1) * size))

    def seen(self, rows: slice, inputs: dict[str, Tensor]) -> Tensor:
        by_row = inputs["q"] // self.rows_per_block - rows.start // self.rows_per_block
        kinds = self._kinds_of(rows)[:, :, by_row, inputs["k"] // self.keys_per_block]
        kinds = kinds.unflatten(1, (self.problem.kv_heads, self.problem.group) if kinds.shape[1] > 1 else (1, 1))
        if self.problem.functions.mask is None:
            return kinds != HIDDEN
        return (kinds == FULL) | ((kinds == PARTIAL) & evaluate(self.problem.functions.mask, inputs, self.captured))

    def _kinds_of(self, rows: slice) -> Tensor:
        if self._latest is None or self._latest[0] != rows:
            size = self.rows_per_block
            self._latest = rows, self._kinds(slice(rows.start // size, (rows.stop - 1) // size + 1), merged=False)
        return self._latest[1]

    def _kinds(self, row_blocks: slice, merged: bool) -> Tensor:
        """(batch or 1, heads or 1, row blocks, key blocks). `merged` lays all the rows of blocks over each other."""
        kinds = torch.zeros((), dtype=torch.uint8, device=self.problem.device)
        for kind, (counts, blocks) in ((PARTIAL, self.lists[:2]), (FULL, self.lists[2:])):
            if counts is None or blocks is None:
                continue
            counts, blocks = counts[:, :, row_blocks, None], blocks[:, :, row_blocks]
            used = (torch.arange(blocks.shape[3], device=blocks.device) < counts) & (blocks >= 0)
            columns = torch.where(used, blocks.clamp(max=self.key_blocks), self.key_blocks).long()
            columns = columns.flatten(2)[:, :, None] if merged else columns
            marked = kinds.new_zeros(*columns.shape[:3], self.key_blocks + 1).scatter_(3, columns, kind)
            kinds = torch.maximum(kinds, marked[..., :-1])
        return kinds
