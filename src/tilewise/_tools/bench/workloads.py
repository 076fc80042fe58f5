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
LATENT_DIM, LATENT_V_DIM = 576, 512
FP8_LATENT_TOKEN_BYTES = 656
# About what an H100 multiplies in the time that it reads a byte.
_FLOPS_PER_BYTE = 200


@dataclass(frozen=True)
class Workload:
    """`lengths` gives each sequence's keys: when packed, in an uneven cache, or before a padding mask begins.

    `window` counts the keys seen before the diagonal. `host` times the launch, not the kernel. `pattern` names
    the mask and score function of a `flex_attention` call.

    With `page_size` the cache lies in shuffled pages, the block table has room for at least `table_keys`, and
    `query_lengths` packs the queries. `tree` makes the queries a binary tree of drafts. With `top_k`, each query sees
    that many keys, drawn at random.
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
    page_size: int | None = None
    table_keys: int | None = None
    query_lengths: tuple[int, ...] = ()
    fp8_cache: bool = False
    tree: bool = False
    top_k: int | None = None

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
        if max(self.dim, self.v_dim) > MAX_HEAD_DIM and not self.latent:
            raise ValueError(
                f"a head dim is {max(self.dim, self.v_dim)}; it must be at most {MAX_HEAD_DIM}, "
                f"or {LATENT_DIM} with {LATENT_V_DIM} for V"
            )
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
        if self.serves:
            self._check_serving()

    def _check_serving(self) -> None:
        masked = self.window is not None or self.option or self.pattern
        if masked or self.host or self.step != "forward" or self.dtype == "fp8" or self.call == "packed":
            raise ValueError(
                "pages, trees, top-k and latent attention are timed forward, in dense or cached calls with no window, "
                "option, pattern or FP8 queries"
            )
        for name in ("page_size", "table_keys"):
            if (value := getattr(self, name)) is not None and not 1 <= value <= MAX_LENGTH:
                raise ValueError(f"{name} is {value}; it must be from 1 to {MAX_LENGTH}")
        if (self.table_keys or self.query_lengths or self.fp8_cache) and not self.page_size:
            raise ValueError("table_keys, query_lengths and fp8_cache need a page_size")
        if (self.page_size or self.tree) and self.call != "cached":
            raise ValueError("pages and trees need a cached call")
        if len(self.query_lengths) not in (0, self.batch) or not all(0 < n <= self.queries for n in self.query_lengths):
            raise ValueError(f"query_lengths must be {self.batch} counts from 1 to {self.queries}")
        even = not (self.lengths or self.query_lengths)
        if self.tree and not (even and self.causal and self.queries <= self.keys):
            raise ValueError("a tree needs causal attention, an even batch, and a key for each draft")
        if self.top_k is not None and not (even and not self.causal and 1 <= self.top_k <= self.keys):
            raise ValueError(f"top_k is {self.top_k}; it must be from 1 to {self.keys}, in an even batch, not causal")

    def __str__(self) -> str:
        heads = str(self.heads) if self.kv_heads == self.heads else f"{self.heads}/{self.kv_heads}"
        dim = str(self.dim) if self.v_dim == self.dim else f"{self.dim}/{self.v_dim}"
        length = f"{min(self.lengths)}…{max(self.lengths)}" if self.lengths else str(self.keys)
        if len(set(self.query_lengths)) > 1:
            length = f"{min(self.query_lengths)}…{max(self.query_lengths)}→{length}"
        elif self.queries != self.keys:
            length = f"{self.queries}→{length}"
        words = [
            f"{self.batch}×{heads}×{length}×{dim}",
            self.dtype,
            "tree" if self.tree else self.hides_future and "causal",
            self.top_k and f"top {self.top_k}",
            self.window is not None and f"window {self.window}",
            self.option,
            self.pattern and f"flex {self.pattern}",
            f"pages of {self.page_size}" if self.page_size else self.call != "dense" and self.call,
            self.fp8_cache and "FP8 cache",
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
    def latent(self) -> bool:
        """The values are the first columns of the keys."""
        return (self.dim, self.v_dim) == (LATENT_DIM, LATENT_V_DIM)

    @property
    def serves(self) -> bool:
        """Whether it needs something that only a serving kernel has."""
        sized = (self.page_size, self.table_keys, self.top_k) != (None, None, None)
        return sized or bool(self.query_lengths) or self.fp8_cache or self.tree or self.latent

    @property
    def memory_bound(self) -> bool:
        """Whether its speed is told in bytes. With many heads, even latent decoding is bound by its products."""
        if self.decodes and not self.latent:
            return True
        return self.call == "cached" and self.flops < _FLOPS_PER_BYTE * self.cache_bytes()

    @property
    def query_counts(self) -> tuple[int, ...]:
        return self.key_counts if self.call == "packed" else self.query_lengths or (self.queries,) * self.batch

    @property
    def key_counts(self) -> tuple[int, ...]:
        return self.lengths or (self.keys,) * self.batch

    @property
    def flops(self) -> float:
        """Counts the scores that are seen, as an area: a causal square is half a square. It leaves out a pattern."""
        return self._over_sequences(self._area) * self.heads * self.flops_per_score

    @property
    def flops_per_score(self) -> float:
        return 2 * (self.dim + self.v_dim) * STEPS[self.step]

    def cache_bytes(self, fp8: bool = False) -> int:
        """The keys and values that a step must read. A key counts once, however many queries see it."""
        itemsize = 1 if fp8 or self.fp8_cache else DTYPES[self.dtype].itemsize
        if self.latent:
            token_bytes = FP8_LATENT_TOKEN_BYTES if self.fp8_cache else self.dim * itemsize
        else:
            token_bytes = (self.dim + self.v_dim) * itemsize
        return round(self._over_sequences(self._keys_read)) * self.kv_heads * token_bytes

    def _over_sequences(self, amount: Callable[[int, int], float]) -> float:
        """The sum of an amount that follows from a sequence's queries and keys."""
        if self.lengths or self.query_lengths:
            return sum(map(amount, self.query_counts, self.key_counts))
        return self.batch * amount(self.keys if self.call == "packed" else self.queries, self.keys)

    def _keys_read(self, queries: int, keys: int) -> float:
        if self.top_k:
            # On average, since each query draws its own.
            return keys * (1 - (1 - self.top_k / keys) ** queries)
        return keys if self.window is None else min(keys, self.window + queries)

    def _area(self, queries: int, keys: int) -> float:
        def under_diagonal(width: int) -> float:
            return (max(width, 0) ** 2 - max(width - queries, 0) ** 2) / 2

        if not self.causal:
            return queries * (self.top_k or keys)
        if self.tree:
            # A draft sees the keys before the drafts, and its path. As in a causal square, its own key counts half.
            levels = queries.bit_length()
            paths = (queries + 1) * levels - 2**levels + 1
            return queries * (keys - queries) + paths - queries / 2
        return under_diagonal(keys) - (0 if self.window is None else under_diagonal(keys - max(self.window, 1)))
