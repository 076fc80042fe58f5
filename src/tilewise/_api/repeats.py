"""Lets a public call that repeats an earlier one go straight to that one's plan.

Whether a call is good, and how it runs, follows from its settings and from what torch.compile's tensor guard compares:
each tensor's type, layout, dtype, device, shape, strides and need of a gradient. So a call that matches in all of them
has passed its checks already. One guard tests them in C++, sooner than Python can read the shapes and strides.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _increment_version, _is_any_autocast_enabled, is_grad_enabled  # type: ignore[attr-defined]

from tilewise import _dispatch
from tilewise._api.arguments import autocast_dtype
from tilewise._ops.routing import is_intercepted, needs_operator
from tilewise._problem import HALF_DTYPES, NO_STATS, NewTokens, Options, Tensors

# From the fields of `Tensors`, and then those of any `NewTokens`, to the output.
_Run = Callable[[tuple[Any, ...]], Tensor]

# A tensor could change its value and stay the same key.
_IMMUTABLE = {type(None), bool, int, float, str, tuple}
_MAX_ALIKE = 8


class _Earlier(NamedTuple):
    """`spread` takes None and then the given tensors, and lays them out as `run` takes them."""

    matches: Callable[..., bool]
    spread: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    run: _Run


def attend(settings: tuple[Any, ...], given: tuple[Any, ...]) -> tuple[Tensor | None, Hashable | None]:
    """The output of a call that is a repeat, or else the key to `remember` it by, or neither.

    `settings` are the call's name and all its other arguments, with any window from `int_pair`. `given` are its
    tensors, in the order of `Tensors` and `NewTokens`. Their count must tell which they are.
    """
    q, k = given[0], given[1]
    if is_intercepted() or type(q) is not Tensor or type(k) is not Tensor:
        return None, None
    # Under autograd a call looks its plan up anyway, so nothing would be saved.
    if (recording := is_grad_enabled()) and q.requires_grad:
        return None, None
    try:
        cast_to = _is_any_autocast_enabled() and autocast_dtype(q)
        # The types keep 2.0 from passing for 2.
        key = (settings, tuple(map(type, settings)), recording, cast_to, len(given), q.shape, k.shape)
        alike = _dispatch.kept(key)
    except (RuntimeError, TypeError):
        # A nested tensor has no shape, and an array no hash. The checks know what to do with them.
        return None, None
    for matches, spread, run in alike or ():
        if matches(*given) and _are_aligned(given):
            return run(spread((None, *given))), None
    return None, key


def remember(
    key: Any, given: tuple[Any, ...], tensors: Tensors, options: Options, new: NewTokens | None = None
) -> None:
    """Notes a call that has run, if the checks handed its tensors on as they were given, and made no other."""
    # A plan for float32 also depends on torch's precision setting.
    if key is None or options.stat_planes != NO_STATS or tensors.q.dtype not in HALF_DTYPES:
        return
    fields, identities = (*tensors, *(new or ())), list(map(id, given))
    if identities != [id(x) for x in fields if x is not None] or needs_operator(fields):
        return
    if not _IMMUTABLE.issuperset(map(type, key[0])):
        return
    # The guard never passes one tensor in two places.
    if len(set(identities)) < len(given) or not _are_aligned(given):
        return
    guards: Any = torch._C._dynamo.guards
    guard = guards.TensorGuards(*given, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    spread = operator.itemgetter(*(0 if x is None else 1 + identities.index(id(x)) for x in fields))
    earlier = _Earlier(guard.check, spread, _run_of(tensors, options, new))
    _dispatch.keep(key, (earlier, *(_dispatch.kept(key) or ()))[:_MAX_ALIKE])


def _run_of(tensors: Tensors, options: Options, new: NewTokens | None) -> _Run:
    forward = _dispatch.forward(tensors, options)
    if new is None:
        return lambda fields: forward(tuple.__new__(Tensors, fields))[0]
    assert new.cos is None, "a rotated q needs a plan of its own"
    append, count = _dispatch.append(tensors, options, new, interleaved=False), len(tensors)

    def append_and_attend(fields: tuple[Any, ...]) -> Tensor:
        tensors = Tensors._make(fields[:count])
        append(tensors, NewTokens._make(fields[count:]))
        _increment_version((tensors.k, tensors.v))
        return forward(tensors)[0]

    return append_and_attend


def _are_aligned(tensors: tuple[Tensor, ...]) -> bool:
    addresses = 0
    for tensor in tensors:
        addresses |= tensor.data_ptr()
    return not addresses & 15
