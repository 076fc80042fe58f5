"""The sizes of a call, and of one of its sequences, as kernels read them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise._problem import Problem


class Shape(NamedTuple):
    """The sizes of a Problem that kernels read at run time. `chunk` may be None."""

    sequences: Any
    heads: Any
    group: Any
    q_length: Any
    k_length: Any
    left: Any
    right: Any
    chunk: Any


class Span(NamedTuple):
    """A sequence's queries and keys: the outer index of their tensors, their first token, and how many there are.

    The first query lies on the key `diagonal`. `skipped` keys of a cache, which no query sees, lie before the first.
    """

    q_row: Any
    q_start: Any
    q_length: Any
    kv_row: Any
    k_start: Any
    k_length: Any
    diagonal: Any
    skipped: Any


def shape_of(problem: Problem) -> Shape:
    return Shape(*(getattr(problem, name) for name in Shape._fields))


@triton.jit
def plain_span(places: tl.tuple) -> Span:
    """From its first six members, for a sequence whose last query lies on its last key."""
    q_row, q_start, q_length, kv_row, k_start, k_length = places
    return Span(q_row, q_start, q_length, kv_row, k_start, k_length, k_length - q_length, q_row * 0)


@triton.jit
def dense_span(shape: Shape, sequence: tl.tensor) -> Span:
    return plain_span((sequence, sequence * 0, shape.q_length, sequence, sequence * 0, shape.k_length))
