"""Lays a workload's keys and values in pages."""

import torch
from torch import Tensor

from tilewise._tools.bench.inputs import Inputs


class Pages:
    """They lie in a random order, as they come to in a server. Past a sequence's end, `table` names page 0."""

    def __init__(self, inputs: Inputs, size: int) -> None:
        self._inputs, self._size = inputs, size
        workload = inputs.workload
        counts = [-(-keys // size) for keys in workload.key_counts]
        self._count = sum(counts)
        order = torch.randperm(self._count, generator=torch.Generator().manual_seed(0))
        table = torch.zeros(workload.batch, -(-max(workload.keys, workload.table_keys or 0) // size), dtype=torch.int32)
        for row, pages in zip(table, order.split(counts), strict=True):
            row[: len(pages)] = pages
        self.table = table.to(inputs.device)

    def slots(self, sequence: int, positions: Tensor) -> Tensor:
        """Where a sequence's keys lie, counted in tokens from the start of the first page."""
        return self.table[sequence][positions // self._size] * self._size + positions % self._size

    def holding(self, x: Tensor) -> Tensor:
        """What is laid out like the inputs' k, as (pages, page size, kv_heads, dim)."""
        # As bytes, since not every torch can index FP8.
        source = x.view(torch.uint8)
        tokens = source.new_zeros(self._count * self._size, x.shape[1], source.shape[3])
        for sequence, length in enumerate(self._inputs.workload.key_counts):
            batch, _, keys = self._inputs.span(sequence)
            tokens[self.slots(sequence, torch.arange(length, device=x.device))] = source[batch, :, keys].transpose(0, 1)
        return tokens.view(x.dtype).view(self._count, self._size, x.shape[1], x.shape[3])
