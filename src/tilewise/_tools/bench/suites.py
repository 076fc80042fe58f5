"""The named lists of cases. The same list is checked and timed."""

import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tilewise._tools.bench.errors import UserError
from tilewise._tools.bench.patterns import FULL_LENGTH, MASKS, PATTERNS
from tilewise._tools.bench.timing import SUSTAINED_S
from tilewise._tools.bench.workloads import LATENT_DIM, LATENT_V_DIM, MAX_DECODE_QUERIES, Workload

_TRITON = "tilewise-triton"
_FASTEST = ("cudnn", "cudnn-cute", "fa3", "fa4")
_SERVERS = ("tilewise-scheduled", "vllm-fa3", "vllm-fa3-scheduled")
_HEADLINE = ((4, 32, 4096, 64), (2, 16, 8192, 128), (1, 8, 16384, 256))
# The FlashAttention-3 paper's approximate TFLOP/s for these shapes, in fp16 on an H100.
_PAPER = (420.0, 602.0, 642.0)
_CPU_SHRINK, _CPU_LONGEST = 32, 1024
_CPU_LATENT_HEADS_SHRINK = 8


@dataclass(frozen=True)
class Case:
    """A workload, who runs it besides `tilewise`, and the workload of the same suite that its time is set against.

    With `sustained_s`, each contender is also timed in turns of that many seconds.
    """

    workload: Workload
    rivals: tuple[str, ...]
    versus: Workload | None = None
    paper_tflops: float | None = None
    suite: str = "custom"
    sustained_s: float = 0.0

    def __str__(self) -> str:
        return f"{self.suite}: {self.workload}"


def suite(name: str, on_gpu: bool) -> list[Case]:
    """A suite's cases. Without a GPU they are small copies, and none is sustained."""
    if name not in SUITES:
        raise UserError(f"there is no suite named {name!r}; use {', '.join(SUITES)}, or all")
    cases = [replace(case, suite=name) for case in SUITES[name]()]
    if on_gpu:
        return cases
    small = [Case(_shrunk(c.workload), c.rivals, c.versus and _shrunk(c.versus), suite=name) for c in cases]
    return list({case.workload: case for case in small}.values())


def custom(workload: Workload) -> Case:
    if workload.latent:
        return Case(workload, ("flashmla",))
    if workload.dtype == "fp8":
        return Case(workload, ("tilewise-fp8-fast", "tilewise-quantize", "tilewise-bf16", "fa3"))
    return Case(workload, ("efficient", "textbook") if workload.dtype == "fp32" else ("flash", *_FASTEST))


def _shape(batch: int, heads: int, length: int, dim: int, **changes: Any) -> Workload:
    return replace(Workload(batch, heads, heads, length, length, dim, dim), **changes)


def _cache(batch: int, heads: int, kv_heads: int, keys: int, dim: int, queries: int = 1, **changes: Any) -> Workload:
    return Workload(batch, heads, kv_heads, queries, keys, dim, dim, call="cached", **changes)


def _doublings(first: int, last: int) -> list[int]:
    return [1 << power for power in range(first.bit_length() - 1, last.bit_length())]


def _shuffled(lengths: list[int]) -> tuple[int, ...]:
    return tuple(random.Random(0).sample(lengths, len(lengths)))


def _spread(count: int, shortest: int, longest: int) -> tuple[int, ...]:
    return _shuffled([shortest + (longest - shortest) * index // (count - 1) for index in range(count)])


def _engine_step(queries: tuple[int, ...], keys: tuple[int, ...]) -> Workload:
    step = _cache(len(keys), 32, 8, max(keys), 128, max(queries), lengths=keys if keys[1:] else ())
    return replace(step, page_size=16, table_keys=131072, query_lengths=queries)


def _shrunk(workload: Workload) -> Workload:
    def shorter(length: int) -> int:
        return length if length <= MAX_DECODE_QUERIES else min(max(length // _CPU_SHRINK, 8), _CPU_LONGEST)

    batch, kv_heads = min(workload.batch, 2), min(workload.kv_heads, 2)
    sequences = sorted(zip(workload.query_counts, workload.key_counts, strict=True))
    query_lengths, lengths = zip(*(map(shorter, kept) for kept in (sequences[-1], sequences[0])[:batch]), strict=True)
    return replace(
        workload,
        batch=batch,
        heads=kv_heads * workload.group // (_CPU_LATENT_HEADS_SHRINK if workload.latent else 1),
        kv_heads=kv_heads,
        queries=shorter(workload.queries),
        keys=shorter(workload.keys),
        window=workload.window and shorter(workload.window),
        lengths=workload.lengths and lengths,
        query_lengths=workload.query_lengths and query_lengths,
        table_keys=workload.table_keys and shorter(workload.table_keys),
        top_k=workload.top_k and shorter(workload.top_k),
    )


def _headline() -> Iterator[Case]:
    rivals = (_TRITON, "flash", "flex", *_FASTEST)
    for shape in _HEADLINE:
        yield Case(_shape(*shape), rivals, sustained_s=SUSTAINED_S)
    for shape, paper in zip(_HEADLINE, _PAPER, strict=True):
        yield Case(_shape(*shape, dtype="fp16"), rivals, _shape(*shape), paper, sustained_s=SUSTAINED_S)


def _sweep() -> Iterator[Case]:
    for dim, causal, length in itertools.product((64, 128, 256), (True, False), _doublings(512, 16384)):
        yield Case(_shape(16384 // length, 2048 // dim, length, dim, causal=causal), _FASTEST)


def _models() -> Iterator[Case]:
    for workload in (
        _shape(2, 32, 8192, 128, kv_heads=8),
        _shape(4, 32, 4096, 80),
        _shape(4, 32, 4096, 96),
        _shape(2, 16, 8192, 192, v_dim=128),
        _shape(4, 32, 3001, 128, kv_heads=8),
        _shape(8, 20, 1500, 64, causal=False),
        _shape(1, 32, 1024, 128, kv_heads=8),
        _shape(8, 10, 4096, 64, keys=77, causal=False),
        _shape(256, 12, 197, 64, causal=False),
    ):
        yield Case(workload, _FASTEST)


def _backward() -> Iterator[Case]:
    for shape in _HEADLINE:
        yield Case(_shape(*shape, step="backward"), ("tilewise-deterministic", "flash", *_FASTEST))
    for shape in _HEADLINE:
        yield Case(_shape(*shape, step="training"), _FASTEST)
    yield Case(_shape(2, 16, 8192, 192, v_dim=128, step="training"), ("sdpa", *_FASTEST))


def _packed() -> Iterator[Case]:
    lengths = _shuffled([round(16 * 512 ** (index / 31)) for index in range(32)])
    packed = _shape(len(lengths), 16, max(lengths), 128, call="packed", lengths=lengths)
    rivals = ("flash", "fa3", "fa4")
    for changes in ({}, {"causal": False}, {"dim": 64, "v_dim": 64}, {"step": "training"}):
        yield Case(replace(packed, **changes), rivals)
    windowed = _shape(2, 16, 16384, 128, window=1024)
    shorter = _shape(8, 16, 4096, 128, window=1024)
    yield Case(shorter, rivals)
    yield Case(windowed, (*rivals, "flex"), shorter)
    yield Case(replace(windowed, window=None), ("fa3",), windowed)


def _options() -> Iterator[Case]:
    for dim, step in ((64, "forward"), (128, "forward"), (128, "training")):
        plain = _shape(4, 16, 4096, dim, step=step, causal=False)
        for workload in (
            replace(plain, option="mask", lengths=(4096, 3500, 2900, 2300)),
            replace(plain, option="bias"),
            replace(plain, option="dropout", causal=True),
        ):
            yield Case(workload, ("efficient", "cudnn"))


def _flex() -> Iterator[Case]:
    for step, pattern in itertools.product(("forward", "training"), PATTERNS):
        built_in = ["tilewise-causal"] if pattern == "causal" else []
        as_tensor = ["tilewise-mask"] if pattern in MASKS and step == "forward" else []
        workload = _shape(2, 16, FULL_LENGTH, 128, causal=False, step=step, pattern=pattern)
        masks_only = ["cudnn-flex"] if pattern in MASKS else []
        yield Case(workload, (*built_in, *as_tensor, "flex", "flex-fa4", *masks_only))
    for pattern in ("causal", "documents"):
        yield Case(_shape(1, 8, 256, 128, causal=False, host=True, pattern=pattern), ("flex",))


def _memory() -> Iterator[Case]:
    for step, length in itertools.product(("forward", "training"), (16384, 163840)):
        yield Case(_shape(1, 2, length, 128, step=step), ("cudnn",))


def _decode() -> Iterator[Case]:
    rivals = ("tilewise-paged", "cudnn", "fa3")
    yield Case(_cache(1, 16, 16, 65536, 64), rivals)
    yield Case(_cache(1, 32, 8, 8192, 128), (*rivals, "flash"))
    yield Case(_cache(1, 32, 8, 131072, 128), ("tilewise-fp8-cache", *rivals, "flash"))
    yield Case(_cache(64, 32, 8, 4096, 128), (*rivals, "fa4"))
    yield Case(_cache(1, 16, 16, 65536, 64, dtype="fp32"), ("efficient", "textbook"))

    even = _cache(32, 32, 8, 4096, 128)
    short = [max(round(32768 * 0.75**index), 16) for index in range(1, even.batch)]
    lengths = _shuffled([even.batch * even.keys - sum(short), *short])
    yield Case(even, ("cudnn", "fa3"))
    yield Case(replace(even, keys=32768, lengths=lengths), ("tilewise-paged", "fa3"), even)

    chunk = _cache(1, 32, 8, 16384, 128, queries=4096)
    yield Case(chunk, ("tilewise-paged", "tilewise-paged-256", "tilewise-dense", "fa3", "fa4"))


def _serving() -> Iterator[Case]:
    decode = _engine_step((1,) * 64, _spread(64, 500, 8000))
    one_long = _engine_step((1,) * 64, (100_000, *_spread(63, 100, 1000)))
    drafts = _engine_step((8,) * 64, decode.lengths)
    mixed = _engine_step((*(1,) * 63, 1024, 700), (*_spread(63, 500, 8000), 6000, 700))
    chunk = _engine_step((2048,), (16384,))
    one_user = _engine_step((1,), (8192,))
    for step in (decode, one_long, drafts, mixed, chunk, one_user):
        yield Case(step, _SERVERS)
    for step in (decode, chunk):
        yield Case(replace(step, page_size=1), _SERVERS)
    yield Case(replace(decode, fp8_cache=True), _SERVERS)
    for step in (mixed, chunk):
        yield Case(replace(step, fp8_cache=True), ("tilewise-fp8-fast", *_SERVERS))

    chain = _cache(32, 32, 8, 4096, 128, queries=32)
    for workload in (_cache(64, 64, 4, 4096, 128, queries=8), chain):
        yield Case(workload, ("fa3", *_SERVERS))
    yield Case(replace(chain, tree=True), (), chain)


def _latent() -> Iterator[Case]:
    def cached(batch: int, heads: int, queries: int, keys: int, **changes: Any) -> Workload:
        return Workload(
            batch, heads, 1, queries, keys, LATENT_DIM, LATENT_V_DIM, call="cached", page_size=64, **changes
        )

    for workload in (
        cached(128, 16, 1, 4096),
        cached(16, 16, 1, 8192),
        cached(128, 128, 1, 4096),
        cached(128, 128, 2, 4096),
        cached(1, 128, 1, 65536),
        Workload(1, 128, 1, 4096, 32768, LATENT_DIM, LATENT_V_DIM, causal=False, top_k=2048),
        cached(128, 128, 2, 8192, causal=False, top_k=2048, fp8_cache=True),
    ):
        yield Case(workload, ("tilewise-scheduled", "flashmla") if workload.call == "cached" else ("flashmla",))


def _fp8() -> Iterator[Case]:
    for shape in _HEADLINE:
        yield custom(_shape(*shape, dtype="fp8"))


def _host() -> Iterator[Case]:
    yield Case(_shape(1, 8, 256, 128, host=True), ("sdpa", "fa3"))
    yield Case(_cache(1, 32, 8, 256, 128, host=True), ("sdpa", "fa3"))


def _lengths() -> Iterator[Case]:
    for length in _doublings(256, 16384):
        yield Case(_shape(4, 32, length, 64), ("textbook", "flash", "cudnn"))


def _causal_against_full() -> Iterator[Case]:
    for length in _doublings(512, 16384):
        full = _shape(2, 16, length, 128, causal=False)
        yield Case(full, ())
        yield Case(replace(full, causal=True), (), full)


def _decode_lengths() -> Iterator[Case]:
    for keys in _doublings(1024, 131072):
        yield Case(_cache(1, 32, 8, keys, 128), ("flash", "cudnn", "fa3"))


def _small_head() -> Iterator[Case]:
    for heads, length in ((16, 8192), (8, 1024)):
        yield Case(_shape(1, heads, length, 16, dtype="fp16"), ("textbook", "flash", "cudnn"))


SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    "headline": _headline,
    "sweep": _sweep,
    "models": _models,
    "backward": _backward,
    "packed": _packed,
    "options": _options,
    "flex": _flex,
    "memory": _memory,
    "decode": _decode,
    "serving": _serving,
    "latent": _latent,
    "fp8": _fp8,
    "host": _host,
    "lengths": _lengths,
    "causal-against-full": _causal_against_full,
    "decode-lengths": _decode_lengths,
    "small-head": _small_head,
}
