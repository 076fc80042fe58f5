"""Checks the inputs of both calls. A bad call must fail on every rank before any transfer has started."""

from typing import Any

from torch import Tensor

from tilewise._api.arguments import DENSE, PACKED, required_tensor
from tilewise._api.dense import dense_call
from tilewise._api.varlen import packed_call
from tilewise._checks import describe
from tilewise._choice import choose
from tilewise._problem import FP8_DTYPES, Options, Problem, Tensors
from tilewise.distributed._documents import check_room, read_offsets
from tilewise.distributed._runs import on_device
from tilewise.distributed._sharding import check_halves


def sequence_call(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensors, Options, Problem]:
    """The checked call on this rank's shards of a dense batch."""
    if isinstance(q, Tensor) and q.ndim == 3 and not q.is_nested:
        raise ValueError(f"q has shape {tuple(q.shape)}; it must be {DENSE}, or come with the offsets of its documents")
    tensors, settings = dense_call(q, k, v, **options)
    return tensors, settings, describe(tensors, settings)


def documents_call(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, ranks: int, **options: Any
) -> tuple[Tensors, Options, Problem, tuple[int, ...]]:
    """The checked call on this rank's shards, as batches of one, and the values of the offsets."""
    bounds = read_offsets(offsets)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if required_tensor(name, x).ndim != 3:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; with offsets it must be {PACKED}")
    if len(q) != len(k):
        raise ValueError(f"q has {len(q)} tokens and k has {len(k)}; with offsets they must be equal")
    check_room("q", len(q), bounds, ranks)
    unset: dict[str, Any] = dict.fromkeys(["k_offsets", "chunk", "alibi_slopes", "sinks"])
    unset.update(dropout_p=0.0, return_lse=False)
    tensors, settings = packed_call(q, k, v, on_device(bounds, q.device), **unset | options)
    check_shards(q, k, ordered=False)
    problem = describe(tensors, settings)
    check_backend(problem, tensors, settings)
    return tensors, settings, problem, bounds


def check_shards(q: Tensor, k: Tensor, ordered: bool) -> None:
    """What both calls ask of their inputs, beyond what `attention` does. `ordered` asks for the balanced order."""
    if q.dtype in FP8_DTYPES:
        raise TypeError(f"q is {q.dtype}, which sharded attention does not take; use float16 or bfloat16")
    if q.numel() == 0 or k.numel() == 0:
        raise ValueError(f"q has shape {tuple(q.shape)} and k {tuple(k.shape)}; no shard may be empty")
    if ordered:
        check_halves("q", q.shape[2])
        if k.shape[2] != q.shape[2]:
            raise ValueError(
                f"q has {q.shape[2]} tokens and k has {k.shape[2]}; where positions matter they must be equal"
            )


def check_backend(problem: Problem, tensors: Tensors, options: Options) -> None:
    """Left to the first launch, a refusal would miss a rank that has nothing to compute."""
    if options.backend is not None:
        choose("forward", problem, tensors, options)
