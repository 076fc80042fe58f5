"""A compiled write to caches that are views of a larger tensor, a pool.

torch.compile gets a write to such a view wrong in three ways, each of them silent:

- It rebuilds the view from its base, and loses an offset that is symbolic or differs from the traced one. So our
  operator takes the base, and cuts the view itself.
- Of two written inputs that share memory it copies one, from the wrong place. So those are written one at a time.
- It merges inputs that interleave, and reuses the graph at other offsets (https://github.com/pytorch/pytorch/issues/139789).
  So their offsets become guards.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _is_alias_of  # type: ignore[attr-defined]
from torch._C._dynamo.guards import compute_overlapping_tensors
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import TensorProperty, TensorPropertySource
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor

from tilewise._ops import operators
from tilewise._ops.schema import flatten, split_append


def append(*arguments: Any) -> Tensor:
    """Stands in for `operators.append`."""
    for cache in split_append(arguments)[0][1:3]:
        _guard(cache)
    return _append_to_bases(*arguments)


def write_rows(tokens: Tensor, cache: Tensor, slots: Tensor) -> None:
    _guard(cache)
    _write_rows_to_base(tokens, cache, slots)


def _guard(cache: Tensor) -> None:
    """`_guard_offsets` finds the cache among this function's locals."""
    comptime(_guard_offsets)


def _guard_offsets(context: ComptimeContext) -> None:
    tracked = torch._guards.TracingContext.get().fake_mode.shape_env.tracked_fakes or ()  # type: ignore[union-attr]
    # The base of an input is tracked too, though it is no input itself.
    inputs = {x.source: x.fake for x in tracked if getattr(x.source, "member", None) != "_base"}
    cache = context.get_local("cache").as_fake()
    sharing = {source: x for source, x in inputs.items() if isinstance(x, Tensor) and _is_alias_of(x, cache)}
    if compute_overlapping_tensors(list(sharing.values()), symbolic=True):
        for source in sharing:
            offset = TensorPropertySource(source, TensorProperty.STORAGE_OFFSET)
            install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))


# A graph with this function in it also stays out of the disk cache of traced graphs, whose keys lack the offsets.
@torch.compiler.allow_in_graph
def _append_to_bases(*arguments: Any) -> Tensor:
    """Runs twice. Only the second time, on functional tensors, is a view's base an input or a value of the graph."""
    tensors, options, new, interleaved = split_append(arguments)
    k, v = tensors[1:3]
    if not isinstance(k, FunctionalTensor) or not isinstance(v, FunctionalTensor):
        return operators.append(*arguments)
    k_base, v_base = (cache if get_base(cache) is None else get_base(cache) for cache in (k, v))
    in_turn = k_base is not v_base and _is_alias_of(k_base.from_functional(), v_base.from_functional())
    if k_base is k and v_base is v and not in_turn:
        return operators.append(*arguments)

    def write(k_pool: Any, v_pool: Any, tokens: tuple[Any, ...]) -> Tensor:
        call = flatten(tensors._replace(k=k_pool, v=v_pool), options)
        views = _place(k, k_base), _place(v, v_base), k.dtype, v.dtype
        return torch.ops.tilewise.append_to_pools(*views, *tokens, interleaved, *call)

    if not in_turn:
        return write(k_base, v_base, new)
    write(None, v_base, new._replace(cos=None, sin=None))
    return write(k_base, None, new)


@torch.compiler.allow_in_graph
def _write_rows_to_base(tokens: Tensor, cache: Tensor, slots: Tensor) -> Tensor:
    """Dynamo needs a tensor back."""
    base = get_base(cache) if isinstance(cache, FunctionalTensor) else None
    pool, place = (cache, None) if base is None else (base, _place(cache, base))
    torch.ops.tilewise.write_rows(tokens, pool, place, slots)
    return slots.new_empty(0)


def _place(view: Tensor, base: Tensor) -> list[Any]:
    return [*view.shape, *view.stride(), 0 if view is base else view.storage_offset() - base.storage_offset()]
