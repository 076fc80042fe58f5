"""The inputs of a kernel that reads by pointer, and not by TMA, as its arguments."""

from collections.abc import Callable
from typing import Any, NamedTuple

from tilewise._kernels.shared.sequences import Pages, plan_pages
from tilewise._kernels.shared.views import View, optional_view, plain_strides_of, strides_of
from tilewise._problem import Problem, Tensors, token_scales


class KeySource(NamedTuple):
    """The scales are None unless there is one for each token."""

    k: View
    v: View
    pages: Pages | None
    k_scales: View | None
    v_scales: View | None


class Indices(NamedTuple):
    view: View
    count: Any


def plan_key_source(problem: Problem, tensors: Tensors) -> Callable[[Tensors], KeySource]:
    k_strides, v_strides, pages = strides_of(tensors.k), strides_of(tensors.v), plan_pages(tensors)
    by_token = token_scales(tensors.k_scale, problem.cached), token_scales(tensors.v_scale, problem.cached)
    of_k_scale, of_v_scale = (() if scale is None else plain_strides_of(scale) for scale in by_token)

    def make(t: Tensors) -> KeySource:
        k_scales, v_scales = optional_view(t.k_scale, of_k_scale), optional_view(t.v_scale, of_v_scale)
        return KeySource(View(t.k, *k_strides), View(t.v, *v_strides), pages(t), k_scales, v_scales)

    return make


def plan_indices(tensors: Tensors) -> Callable[[Tensors], Indices | None]:
    if tensors.indices is None:
        return lambda tensors: None
    strides, count = plain_strides_of(tensors.indices), tensors.indices.shape[3]
    return lambda tensors: Indices(View(tensors.indices, *strides), count)


def plan_second_queries(problem: Problem, tensors: Tensors) -> Callable[[Tensors], View | None]:
    """Those of a score's second product."""
    if problem.front:
        strides = strides_of(tensors.q)
        return lambda tensors: View(tensors.q, *strides)
    strides = () if tensors.qv is None else strides_of(tensors.qv)
    return lambda tensors: optional_view(tensors.qv, strides)
