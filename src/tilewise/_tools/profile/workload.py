"""A dense call with as many KV heads as query heads, which is all that every rung takes: its inputs and its work."""

import re
from typing import NamedTuple

import torch
from torch import Tensor

from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.workloads import MAX_COUNT, MAX_LENGTH
from tilewise._tools.forms import Closed, Number, OneOf

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
_COUNT, _LENGTH = Number(1, MAX_COUNT, whole=True), Number(1, MAX_LENGTH, whole=True)
FORM = Closed(
    batch=_COUNT, heads=_COUNT, queries=_LENGTH, keys=_LENGTH, dim=_COUNT, causal=bool, dtype=OneOf(tuple(DTYPES))
)


class DenseWorkload(NamedTuple):
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    causal: bool = True
    dtype: str = "fp16"

    def __str__(self) -> str:
        length = str(self.keys) if self.queries == self.keys else f"{self.queries} of {self.keys}"
        mask = "causal" if self.causal else "full"
        return f"batch {self.batch}, {self.heads} heads, {length} × {self.dim}, {mask}, {self.dtype}"

    @property
    def flops(self) -> int:
        """Of the two products, over the scores that are seen. Work on hidden ones earns nothing."""
        hidden = self.queries * (self.queries - 1) // 2 if self.causal else 0
        return 4 * self.batch * self.heads * (self.queries * self.keys - hidden) * self.dim

    def last_query(self) -> "DenseWorkload":
        """The decoding step that would end this sequence."""
        return self._replace(queries=1)

    def inputs(self, device: torch.device | str) -> tuple[Tensor, Tensor, Tensor]:
        generator = torch.Generator(device).manual_seed(0)
        q, k, v = (
            torch.randn(
                self.batch, self.heads, length, self.dim, generator=generator, device=device, dtype=DTYPES[self.dtype]
            )
            for length in (self.queries, self.keys, self.keys)
        )
        return q, k, v


def parse_workload(shape: str, causal: bool, dtype: str = "fp16", queries: int | None = None) -> DenseWorkload:
    sizes = [int(size) if re.fullmatch(r"\s*\d{1,20}\s*", size) else 0 for size in shape.split(",")]
    if len(sizes) != 4 or min(sizes) < 1:
        raise UserError(f"--shape is {shape!r}; give batch, heads, length and head dim, as in 1,16,8192,64")
    if (dtype := dtype.strip().lower()) not in DTYPES:
        raise UserError(f"--dtype is {dtype!r}; use one of {', '.join(DTYPES)}")
    batch, heads, length, dim = sizes
    if max(batch, heads, dim) > MAX_COUNT or length > MAX_LENGTH:
        raise UserError(
            f"--shape is {shape!r}; the limits are {MAX_LENGTH} for the length and {MAX_COUNT} for the rest"
        )
    if queries is not None and not 1 <= queries <= length:
        raise UserError(f"--queries is {queries}; it must be from 1 to the length, {length}")
    return DenseWorkload(batch, heads, queries or length, length, dim, causal, dtype)
