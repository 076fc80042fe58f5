"""Checks loaded JSON against the form that it should have, and names the place where it does not.

A form is `str`, `bool`, a `Number`, a `OneOf`, a `Nullable`, a list of one form, a `Named`, or a dict of keys and their
forms. A key that ends in `?` may be left out.
"""

import math
import reprlib
import sys
from collections.abc import Collection
from typing import Any, NamedTuple

MAX_ITEMS = 10_000
MAX_TEXT = 10_000
MAX_DEPTH = 16


class Number(NamedTuple):
    least: float
    most: float
    whole: bool = False


class OneOf(NamedTuple):
    words: Collection[str]


class Nullable(NamedTuple):
    form: Any


class Named(NamedTuple):
    """An object with any keys, whose values all have one form."""

    form: Any


class Closed(dict[str, Any]):
    """An object in which an unknown key is refused, since it may be a misspelling of one that has a default."""


# Wide enough for any measurement, and narrow enough that no figure derived from them overflows.
POSITIVE = Number(1e-12, 1e12)
COUNT = Number(0, 1e30, whole=True)
# A wrong kernel's error has no bound. One that is not finite is stored as null.
ERROR = Nullable(Number(-sys.float_info.max, sys.float_info.max))


def conform(value: Any, form: Any) -> Any:
    """The value with its keys in the form's order, then any unknown ones. Raises ValueError."""
    _check_limits(value, "", 0)
    return _conform(value, form, "")


def _check_limits(value: Any, place: str, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise ValueError(f"{place} is nested more than {MAX_DEPTH} deep")
    if isinstance(value, str) and len(value) > MAX_TEXT:
        raise ValueError(f"{place or 'it'} has a text of over {MAX_TEXT} characters")
    if isinstance(value, (list, dict)):
        if len(value) > MAX_ITEMS:
            raise ValueError(f"{place or 'it'} has over {MAX_ITEMS} items")
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_limits(key, place, depth)
            _check_limits(item, f"{place}[{key}]" if isinstance(key, int) else f"{place}.{key[:60]}", depth + 1)


def _conform(value: Any, form: Any, place: str) -> Any:
    def require(holds: bool, wanted: str) -> None:
        if not holds:
            raise ValueError(f"{place or 'it'} is {'null' if value is None else reprlib.repr(value)}, not {wanted}")

    if isinstance(form, Nullable):
        return None if value is None else _conform(value, form.form, place)
    if isinstance(form, Number):
        style = ".0f" if math.log10(form.most) < 10 else "g"
        wanted = f"a {'whole ' * form.whole}number from {form.least:{style}} to {form.most:{style}}"
        require(type(value) in (int, float) and form.least <= value <= form.most, wanted)
        require(not form.whole or value == int(value), wanted)
        return int(value) if form.whole else value
    if isinstance(form, OneOf):
        require(isinstance(value, str) and value in form.words, f"one of {', '.join(form.words)}")
        return value
    if isinstance(form, list):
        require(isinstance(value, list), "a list")
        return [_conform(item, form[0], f"{place}[{index}]") for index, item in enumerate(value)]
    if isinstance(form, Named):
        require(isinstance(value, dict), "an object")
        return {key: _conform(item, form.form, f"{place}.{key}") for key, item in value.items()}
    if isinstance(form, dict):
        require(isinstance(value, dict), "an object")
        return _conform_keys(value, form, place)
    require(isinstance(value, form), "true or false" if form is bool else "text")
    return value


def _conform_keys(value: dict[str, Any], form: dict[str, Any], place: str) -> dict[str, Any]:
    known = {}
    for written, inner in form.items():
        key = written.removesuffix("?")
        if key in value:
            known[key] = _conform(value[key], inner, f"{place}.{key}")
        elif key == written:
            raise ValueError(f"{place or 'it'} has no {key}")
    unknown = {key: item for key, item in value.items() if key not in known}
    for key in unknown:
        if isinstance(form, Closed) or f"{key.strip().lower()}?" in form:
            raise ValueError(f"{place or 'it'} has the unknown key {reprlib.repr(key)}")
    return known | unknown
