"""Lets the layers of one step share the tables that divide its work."""

import threading
from collections.abc import Hashable
from typing import Any


class _Entered(threading.local):
    def __init__(self) -> None:
        self.tables: list[dict[Hashable, Any]] = []


entered = _Entered()


class SharedSchedule:
    """A context in which `cached_attention` divides a step's work once, and later calls of the same sizes reuse that.

    Make a new one for each step, and for each capture of a CUDA graph. It may be entered many times. Between those
    calls, the values in `cache_lengths`, `q_offsets`, `cache_rows`, `left_padding` and `parents` must not change.
    """

    def __init__(self) -> None:
        self._tables: dict[Hashable, Any] = {}

    def __enter__(self) -> "SharedSchedule":
        entered.tables.append(self._tables)
        return self

    def __exit__(self, *exception: object) -> None:
        entered.tables.pop()
