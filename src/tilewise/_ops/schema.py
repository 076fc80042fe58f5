"""A call as the flat arguments of an operator.

Exported programs pass them by position, so none may move. A new field of `Tensors` or `Options` goes at the end of
`CALL`, with a default, and `flatten` and `split` learn its place. A user's functions have operators of their own.
"""

from collections.abc import Sequence
from typing import Any

from tilewise._problem import ONLY_MAX_SCORES, NewTokens, Options, Tensors

CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? alibi_slopes, "
    "Tensor? dropout_seed, Tensor? q_offsets, Tensor? k_offsets, Tensor? cache_lengths, Tensor? cache_rows, "
    "Tensor? left_padding, Tensor? block_table, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, "
    "bool causal, SymInt? left, SymInt? right, float? scale, float? softcap, float dropout_p, bool deterministic, "
    "str? backend, SymInt stat_planes, bool top_left, SymInt appended, bool batch_invariant, SymInt? splits, "
    "SymInt? chunk=None, Tensor? qv=None, Tensor? indices=None, Tensor? parents=None, bool max_scores=False, "
    "bool fp8_weights=False"
)
NEW_TOKENS = "Tensor new_k, Tensor new_v, Tensor? cos, Tensor? sin, bool interleaved"
_TENSORS, _OPTIONS = 17, 14
_LATER = _TENSORS + _OPTIONS
_LATER_DEFAULTS: tuple[Any, ...] = (None, None, None, False, False)


def flatten(tensors: Tensors, options: Options) -> tuple[Any, ...]:
    later = *tensors[_TENSORS:-1], options.functions is not None, options.fp8_weights
    return (*tensors[:_TENSORS], *options[:_OPTIONS], *later)


def split(call: Sequence[Any]) -> tuple[Tensors, Options]:
    """The dispatcher leaves out the last arguments if they have their defaults."""
    *later, max_scores, fp8_weights = [*call[_LATER:], *_LATER_DEFAULTS[len(call[_LATER:]) :]]
    options = Options(*call[_TENSORS:_LATER])._replace(
        functions=ONLY_MAX_SCORES if max_scores else None, fp8_weights=fp8_weights
    )
    return Tensors(*call[:_TENSORS], *later), options


def split_append(arguments: Sequence[Any]) -> tuple[Tensors, Options, NewTokens, bool]:
    """`NEW_TOKENS` and then `CALL`."""
    return *split(arguments[5:]), NewTokens(*arguments[:4]), arguments[4]
