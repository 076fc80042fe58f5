"""The options that change scores, as one kernel argument. An option that is off is None, and costs no instruction."""

from collections.abc import Callable
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise import _problem
from tilewise._kernels.shared.dropout_mask import drop_threshold, keep_scale
from tilewise._kernels.shared.statistics import LOG2_E
from tilewise._kernels.shared.views import View, address, optional_view, plain_strides_of, strides_of
from tilewise._problem import Problem, Tensors, scale_grid

SCALE_BLOCK = tl.constexpr(_problem.SCALE_BLOCK)


class Dropout(NamedTuple):
    seed: Any
    threshold: Any
    keep_scale: Any


class Rule(NamedTuple):
    """A score in base 2 is `factor` times q·k, or with a softcap, `cap` times the tanh of that."""

    scale: Any
    factor: Any
    cap: Any
    slopes: Any
    sinks: Any
    mask: Any
    bias: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    dropout: Any


def plan_rule(problem: Problem, tensors: Tensors) -> Callable[[Tensors], Rule]:
    scale = float(problem.scale)
    if problem.softcap is None:
        numbers: tuple[float | None, ...] = (scale, scale * _problem.LOG2_E, None)
    else:
        numbers = (scale, scale / problem.softcap, problem.softcap * _problem.LOG2_E)
    strides = _option_strides(problem, tensors)
    if not any(strides) and tensors.dropout_seed is None:
        plain = Rule._make([*numbers, *[None] * 8])
        return lambda tensors: plain
    rates = drop_threshold(problem.dropout_p), keep_scale(problem.dropout_p)

    def make(t: Tensors) -> Rule:
        views = map(optional_view, (t.alibi_slopes, t.sinks, t.mask, t.bias, t.q_scale, t.k_scale, t.v_scale), strides)
        return Rule._make([*numbers, *views, None if t.dropout_seed is None else Dropout(t.dropout_seed, *rates)])

    return make


def _option_strides(problem: Problem, t: Tensors) -> list[tuple[Any, ...]]:
    by_head = (problem.sequences, problem.heads)
    strides = [() if x is None else plain_strides_of(x.expand(by_head)) for x in (t.alibi_slopes, t.sinks)]
    by_pair = (*by_head, problem.q_length, problem.k_length)
    strides += [() if x is None else strides_of(x.expand(by_pair)) for x in (t.mask, t.bias)]
    q_sizes, k_sizes = (problem.heads, problem.q_length), (problem.kv_heads, problem.k_length)
    for scale, sizes in ((t.q_scale, q_sizes), (t.k_scale, k_sizes), (t.v_scale, k_sizes)):
        strides.append(() if scale is None else plain_strides_of(scale_grid(scale, problem.sequences, *sizes)))
    return strides


@triton.jit
def in_base_2(by_head: View, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A head's ALiBi slope or sink."""
    return tl.load(address(by_head, sequence, head, 0)).to(tl.float32) * LOG2_E


@triton.jit
def scaled_by(x: tl.tensor, scales: View, sequence: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """x times a token's FP8 scale. `scales` may be None."""
    if scales is not None:
        x = x * tl.load(address(scales, sequence, head, token // SCALE_BLOCK))
    return x
