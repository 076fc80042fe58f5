"""The options that change scores, as one kernel argument. An option that is off is None, and costs no instruction."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise import _problem
from tilewise._kernels.shared.dropout_mask import drop_threshold, keep_scale
from tilewise._kernels.shared.masks import NO_MASKS, Masks, MaskTraits
from tilewise._kernels.shared.statistics import LN_2, LOG2_E
from tilewise._kernels.shared.views import View, address, optional_view, plain_strides_of, strides_of, varies_by_row
from tilewise._mods.emit import KernelFunctions, kernel_functions
from tilewise._problem import Problem, Tensors, scale_grid, token_scales

SCALE_BLOCK = tl.constexpr(_problem.SCALE_BLOCK)
# Under half a rounding step of the lowest float32.
_LOWEST_CONVERTED = tl.constexpr(-1e31)


class Dropout(NamedTuple):
    seed: Any
    threshold: Any
    keep_scale: Any


class Rule(NamedTuple):
    """A score in base 2 is `factor` times q·k. A softcap takes that product's tanh, and a user's function its value.

    `reads` holds what that function reads.
    """

    scale: Any
    factor: Any
    cap: Any
    slopes: Any
    sinks: Any
    bias: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    dropout: Any
    reads: Any
    masks: Masks


@dataclass(frozen=True, kw_only=True)
class ScoreTraits:
    """What a kernel knows of its Rule when it is compiled, besides which members are None.

    Scores are `linear` if they are the products times one number. `steady` ones do not, as a matter of course, climb
    by more than 88 from one block to the next, or fall to -inf.
    """

    linear: bool
    steady: bool
    bias_by_row: bool
    score_function: Any


def traits_of(problem: Problem, tensors: Tensors, masks: MaskTraits) -> dict[str, Any]:
    """The fields that a kernel's configuration has from ScoreTraits and MaskTraits."""
    functions = score_functions(problem, tensors)
    plain = tensors.alibi_slopes is None and tensors.bias is None and functions is None
    traits = ScoreTraits(
        linear=plain and problem.softcap is None,
        steady=plain,
        bias_by_row=tensors.bias is not None and varies_by_row(tensors.bias),
        score_function=functions and functions.function,
    )
    return vars(traits) | vars(masks)


def score_functions(problem: Problem, tensors: Tensors) -> KernelFunctions | None:
    if problem.functions.score is None or tensors.captured is None:
        return None
    return kernel_functions(problem.functions.score, tensors.captured.by_score, problem.pairs_shape)


def plan_rule(
    problem: Problem, tensors: Tensors, masks: Callable[[Tensors], Masks] | None = None
) -> Callable[[Tensors], Rule]:
    scale, functions = float(problem.scale), score_functions(problem, tensors)
    numbers: tuple[float | None, ...] = (scale, scale * _problem.LOG2_E if functions is None else scale, None)
    if problem.softcap is not None:
        numbers = (scale, scale / problem.softcap, problem.softcap * _problem.LOG2_E)
    strides = _option_strides(problem, tensors)
    if not any(strides) and tensors.dropout_seed is None and tensors.mask is None and tensors.captured is None:
        plain = Rule._make([*numbers, *[None] * 8, NO_MASKS])
        return lambda tensors: plain
    rates = drop_threshold(problem.dropout_p), keep_scale(problem.dropout_p)

    def make(t: Tensors) -> Rule:
        views = map(optional_view, (t.alibi_slopes, t.sinks, t.bias, t.q_scale, t.k_scale, t.v_scale), strides)
        dropout = None if t.dropout_seed is None else Dropout(t.dropout_seed, *rates)
        reads = None if functions is None or t.captured is None else functions.arguments(t.captured.by_score)
        return Rule._make([*numbers, *views, dropout, reads, NO_MASKS if masks is None else masks(t)])

    return make


def _option_strides(problem: Problem, t: Tensors) -> list[tuple[Any, ...]]:
    by_head = (problem.sequences, problem.heads)
    strides = [() if x is None else plain_strides_of(x.expand(by_head)) for x in (t.alibi_slopes, t.sinks)]
    strides.append(() if t.bias is None else strides_of(t.bias.expand(problem.pairs_shape)))
    q_sizes, k_sizes = (problem.heads, problem.q_length), (problem.kv_heads, problem.k_length)
    for scale, sizes in ((t.q_scale, q_sizes), (t.k_scale, k_sizes), (t.v_scale, k_sizes)):
        # Scales for each token belong to the key source.
        scale = None if token_scales(scale, problem.cached) is not None else scale
        strides.append(() if scale is None else plain_strides_of(scale_grid(scale, problem.sequences, *sizes)))
    return strides


@triton.jit
def in_base_2(by_head: View, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    """A head's ALiBi slope or sink."""
    return tl.load(address(by_head, sequence, head, 0)).to(tl.float32) * LOG2_E


@triton.jit
def plus_bias(scores: tl.tensor, factor: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """In base e, from scores that times `factor` are in base 2. Every kernel must round a huge bias alike."""
    return tl.fma(scores, factor * LN_2, bias.to(tl.float32))


@triton.jit
def from_base_e(scores: tl.tensor) -> tl.tensor:
    """The lowest finite number, a common stand-in for a mask, must not overflow to -inf, so only part is converted."""
    return tl.fma(tl.maximum(scores, _LOWEST_CONVERTED), LOG2_E - 1.0, scores)


@triton.jit
def scaled_by(x: tl.tensor, scales: View, sequence: tl.tensor, head: tl.tensor, token: tl.tensor) -> tl.tensor:
    """x times a token's FP8 scale. `scales` may be None."""
    if scales is not None:
        x = x * tl.load(address(scales, sequence, head, token // SCALE_BLOCK))
    return x
