"""One case of the benchmark, as plain data, and the work that it takes."""

from collections.abc import Callable
from dataclasses import dataclass, fields

import torch

from tilewise._problem import MAX_HEAD_DIM
from tilewise._tools.bench.patterns import PATTERNS

# An FP8 workload starts from bf16 tensors, which are quantised before anything is timed.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "fp8": torch.bfloat16}
# The FLOPs of each step, in forward passes.
STEPS = {"forward": 1.0, "backward": 2.5, "training": 3.5}
CALLS = ("dense", "packed", "cached")
OPTIONS = ("mask", "bias", "dropout")
DROPOUT_P = 0.1
MAX_DECODE_QUERIES = 16
# Of sequences or heads, and of a sequence's tokens.
MAX_COUNT, MAX_LENGTH = 1 << 24, 1 << 31


@dataclass(frozen=True)
class Workload:
    """`lengths` gives each sequence's keys: when packed, in an uneven cache, or before a padding mask begins.

    `window` counts the keys seen before the diagonal. `host` times the launch, not the kernel. `pattern` names
    the mask and score function of a `flex_attention` call.
    """

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    v_dim: int
    dtype: str = "bf16"
    causal: bool = True
    call: str = "dense"
    step: str = "forward"
    window: int | None = None
    option: str | None = None
    lengths: tuple[int, ...] = ()
    host: bool = False
    pattern: str | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            most = MAX_LENGTH if field.name in ("queries", "keys") else MAX_COUNT
            if field.type is int and not 1 <= value <= most:
                raise ValueError(f"{field.name} is {value}; it must be from 1 to {most}")
        for name, choices in (("dtype", DTYPES), ("step", STEPS), ("call", CALLS)):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} is {getattr(self, name)!r}; use {', '.join(choices)}")
        if self.option not in (None, *OPTIONS):
            raise ValueError(f"option is {self.option!r}; use {', '.join(OPTIONS)}")
        if max(self.dim, self.v_dim) > MAX_HEAD_DIM:
            raise ValueError(f"a head dim is {max(self.dim, self.v_dim)}; it must be at most {MAX_HEAD_DIM}")
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads is {self.kv_heads}; it must divide the {self.heads} heads")
        if self.window is not None and (not 0 <= self.window <= MAX_LENGTH or not self.causal):
            raise ValueError(f"window is {self.window}; it must be from 0 to {MAX_LENGTH}, and needs causal attention")
        if self.step != "forward" and (self.call == "cached" or self.dtype == "fp8"):
            raise ValueError(f"step is {self.step!r}, but cached and FP8 attention are forward only")
        if self.dtype == "fp8" and self.call != "dense":
            raise ValueError("fp8 is timed on dense calls; for an FP8 cache, add the contender tilewise-fp8-cache")
        if len(self.lengths) not in (0, self.batch) or not all(0 < length <= self.keys for length in self.lengths):
            raise ValueError(f"lengths must be {self.batch} counts from 1 to {self.keys}")
        if self.pattern not in (None, *PATTERNS):
            raise ValueError(f"pattern is {self.pattern!r}; use {', '.join(PATTERNS)}")
        plain = self.call == "dense" and self.dtype != "fp8" and not (self.causal or self.option or self.lengths)
        if self.pattern and not (plain and self.queries == self.keys):
            raise ValueError("a pattern needs a dense call with as many queries as keys, and no other mask or FP8")

    def __str__(self) -> str:
        heads = str(self.heads) if self.kv_heads == self.heads else f"{self.heads}/{self.kv_heads}"
        dim = str(self.dim) if self.v_dim == self.dim else f"{self.dim}/{self.v_dim}"
        length = f"{min(self.lengths)}…{max(self.lengths)}" if self.lengths else str(self.keys)
        if self.queries != self.keys:
            length = f"{self.queries}→{length}"
        words = [
            f"{self.batch}×{heads}×{length}×{dim}",
            self.dtype,
            self.hides_future and "causal",
            self.window is not None and f"window {self.window}",
            self.option,
            self.pattern and f"flex {self.pattern}",
            self.call != "dense" and self.call,
            self.step != "forward" and self.step,
        ]
        return " ".join(word for word in words if word)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def hides_future(self) -> bool:
        """A single query is the last one, so causal attention hides nothing from it."""
        return self.causal and self.queries > 1

    @property
    def decodes(self) -> bool:
        return self.call == "cached" and self.queries <= MAX_DECODE_QUERIES

    @property
    def key_counts(self) -> tuple[int, ...]:
        return self.lengths or (self.keys,) * self.batch

    @property
    def flops(self) -> float:
        """Counts the scores that are seen, as an area: a causal square is half a square. It leaves out a pattern."""
        scores = self._over_sequences(lambda keys: self._area(keys if self.call == "packed" else self.queries, keys))
        return scores * self.heads * self.flops_per_score

    @property
    def flops_per_score(self) -> float:
        return 2 * (self.dim + self.v_dim) * STEPS[self.step]

    def cache_bytes(self, fp8: bool = False) -> int:
        """The keys and values that a decoding step must read."""
        seen = self.keys if self.window is None else self.window + self.queries
        tokens = int(self._over_sequences(lambda keys: min(keys, seen)))
        return tokens * self.kv_heads * (self.dim + self.v_dim) * (1 if fp8 else DTYPES[self.dtype].itemsize)

    def _over_sequences(self, amount: Callable[[int], float]) -> float:
        return sum(map(amount, self.lengths)) if self.lengths else self.batch * amount(self.keys)

    def _area(self, queries: int, keys: int) -> float:
        def under_diagonal(width: int) -> float:
            return (max(width, 0) ** 2 - max(width - queries, 0) ** 2) / 2

        if not self.causal:
            return queries * keys
        return under_diagonal(keys) - (0 if self.window is None else under_diagonal(keys - max(self.window, 1)))
