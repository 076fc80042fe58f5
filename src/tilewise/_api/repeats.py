"""Lets a public call that repeats an earlier one go straight to that one's plan.

Whether a call is good, and how it runs, follows from its settings and from what a guard compares of its tensors. So a
call that matches in all of them has passed its checks already.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch._C import _increment_version, _is_any_autocast_enabled, is_grad_enabled  # type: ignore[attr-defined]

from tilewise import _dispatch
from tilewise._api.arguments import autocast_dtype
from tilewise._ops.guards import guard_like
from tilewise._ops.repeated_training import RepeatedTraining
from tilewise._ops.routing import is_intercepted
from tilewise._problem import HALF_DTYPES, TRAINING_STATS, NewTokens, Options, Tensors

_Given = tuple[Any, ...]

# A tensor could change its value and stay the same key.
_IMMUTABLE = {type(None), bool, int, float, str, tuple}
_MAX_ALIKE = 8


def attend(settings: tuple[Any, ...], given: _Given) -> tuple[Tensor | None, Hashable | None]:
    """The output of a call that is a repeat, or else the key to `remember` it by, or neither.

    `settings` are the call's name and all its other arguments, with any window from `int_pair`. `given` are its
    tensors, in the order of `Tensors` and `NewTokens`. Their count and dtypes must tell which they are.
    """
    q, k = given[0], given[1]
    if is_intercepted() or type(q) is not Tensor or type(k) is not Tensor:
        return None, None
    try:
        cast_to = _is_any_autocast_enabled() and autocast_dtype(q)
        # The types keep 2.0 from passing for 2.
        key = (settings, *map(type, settings), is_grad_enabled(), cast_to, len(given), q.shape, k.shape)
        alike = _dispatch.kept(key)
    except (RuntimeError, TypeError):
        # A nested tensor has no shape, and an array no hash. The checks know what to do with them.
        return None, None
    for passes, run in alike or ():
        if passes(given):
            return run(given), None
    return None, key


def remember(key: Any, given: _Given, tensors: Tensors, options: Options, new: NewTokens | None = None) -> None:
    """Notes a call that has run, if the checks handed its tensors on as they were given, and made no other."""
    # A plan for float32 also depends on torch's precision setting.
    if key is None or tensors.q.dtype not in HALF_DTYPES or not _IMMUTABLE.issuperset(map(type, key[0])):
        return
    if list(map(id, given)) != [id(x) for x in (*tensors, *(new or ())) if x is not None]:
        return
    if (guard := guard_like(given)) is not None:
        earlier = _dispatch.kept(key) or ()
        _dispatch.keep(key, ((guard, _run_of(given, tensors, options, new)), *earlier)[:_MAX_ALIKE])


def _run_of(given: _Given, tensors: Tensors, options: Options, new: NewTokens | None) -> Callable[[_Given], Tensor]:
    spread = _spread_as(tensors, given)
    if options.stat_planes == TRAINING_STATS:
        return RepeatedTraining(tensors, options, spread).attend
    forward = _dispatch.forward(tensors, options)
    if new is None:
        return lambda given: forward(spread(given))[0]
    assert new.cos is None, "a rotated q needs a plan of its own"
    append, spread_new = _dispatch.append(tensors, options, new, interleaved=False), _spread_as(new, given)

    def append_and_attend(given: _Given) -> Tensor:
        tensors = spread(given)
        append(tensors, spread_new(given))
        # Autograd cannot see a kernel's write.
        _increment_version(tensors[1:3])
        return forward(tensors)[0]

    return append_and_attend


def _spread_as(fields: Tensors | NewTokens, given: _Given) -> Callable[[_Given], Any]:
    """Puts the tensors of a later call in the fields where these went."""
    places, kind = {id(x): place for place, x in enumerate(given)}, type(fields)
    pick = operator.itemgetter(*(places.get(id(x), -1) for x in fields))
    return lambda given: tuple.__new__(kind, pick((*given, None)))
