"""Runs a write to a cache by slot: directly, or one tensor at a time through a torch.library operator."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _increment_version

from tilewise import _dispatch
from tilewise._checks.serving import check_writes
from tilewise._kernels.shared.token_scales import divided
from tilewise._ops.routing import check_written, needs_operator
from tilewise._problem import Write


def write(writes: Sequence[Write], slots: Tensor) -> None:
    if not needs_operator((slots, *writes[0], *writes[-1])):
        _dispatch.writer(writes, slots)(writes, slots)
        # Autograd cannot see a kernel's write.
        _increment_version([x for _, cache, scale in writes for x in (cache, scale) if x is not None and x.ndim >= 3])
        return
    check_written("write_cache", {"slots": slots} | _by_name(writes))
    check_writes(writes, slots)
    write_rows = _write_rows
    if torch.compiler.is_dynamo_compiling():
        # It imports the whole compiler.
        from tilewise._ops.pooled_caches import write_rows
    else:
        _refuse_negated(writes)
    # All are made first, since tokens may be views of a cache.
    for (tokens, scales), (_, cache, scale) in zip([divided(x) for x in writes], writes, strict=True):
        write_rows(tokens, cache, slots)
        if scales is not None and scale is not None:
            write_rows(scales, scale[..., None], slots)


def _by_name(writes: Sequence[Write]) -> dict[str, Tensor | None]:
    names = ("k", "k_cache", "k_scale", "v", "v_cache", "v_scale")
    return dict(zip(names, [x for write in writes for x in write], strict=False))


def _refuse_negated(writes: Sequence[Write]) -> None:
    for name, (_, cache, scale) in zip("kv", writes, strict=False):
        for role, written in (("cache", cache), ("scale", scale)):
            if written is not None and written.ndim >= 3 and written.is_neg():
                raise ValueError(f"{name}_{role} is lazily negated, so it cannot be written; use its resolve_neg()")


def _write_rows(tokens: Tensor, cache: Tensor, slots: Tensor) -> None:
    torch.ops.tilewise.write_rows(tokens, cache, None, slots)


@torch.library.custom_op("tilewise::write_rows", mutates_args=("pool",))
def _write_rows_op(tokens: Tensor, pool: Tensor, place: Sequence[int] | None, slots: Tensor) -> None:
    """The cache is the pool, or lies in it at `place`: four sizes, four strides and an offset."""
    cache = pool if place is None else pool.as_strided(place[:4], place[4:8], pool.storage_offset() + place[8])
    writes = [Write(tokens, cache, None)]
    _dispatch.writer(writes, slots)(writes, slots)
