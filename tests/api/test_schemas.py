"""Exported programs call the operators by position, so a released schema may only gain defaults at its end."""

import pytest
import torch

import tilewise  # noqa: F401
from tilewise._ops.schema import flatten, split
from tilewise._problem import ONLY_MAX_SCORES, Options, Tensors

RELEASED = [
    (
        "tilewise::attention(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? "
        "alibi_slopes, Tensor? dropout_seed, Tensor? q_offsets, Tensor? k_offsets, Tensor? cache_lengths, Tensor? "
        "cache_rows, Tensor? left_padding, Tensor? block_table, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, "
        "bool causal, SymInt? left, SymInt? right, float? scale, float? softcap, float dropout_p, bool deterministic,"
        " str? backend, SymInt stat_planes, bool top_left, SymInt appended, bool batch_invariant, SymInt? splits) -> "
        "(Tensor, Tensor)"
    ),
    (
        "tilewise::attention_backward(Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool bias_gradient, "
        "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? alibi_slopes, Tensor? "
        "dropout_seed, Tensor? q_offsets, Tensor? k_offsets, Tensor? cache_lengths, Tensor? cache_rows, Tensor? "
        "left_padding, Tensor? block_table, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, bool causal, SymInt? "
        "left, SymInt? right, float? scale, float? softcap, float dropout_p, bool deterministic, str? backend, SymInt"
        " stat_planes, bool top_left, SymInt appended, bool batch_invariant, SymInt? splits) -> (Tensor, Tensor, "
        "Tensor, Tensor, Tensor)"
    ),
    (
        "tilewise::append(Tensor new_k, Tensor new_v, Tensor? cos, Tensor? sin, bool interleaved, Tensor q, "
        "Tensor(a!) k, Tensor(b!) v, Tensor? bias, Tensor? sinks, Tensor? mask, Tensor? alibi_slopes, Tensor? "
        "dropout_seed, Tensor? q_offsets, Tensor? k_offsets, Tensor? cache_lengths, Tensor? cache_rows, Tensor? "
        "left_padding, Tensor? block_table, Tensor? q_scale, Tensor? k_scale, Tensor? v_scale, bool causal, SymInt? "
        "left, SymInt? right, float? scale, float? softcap, float dropout_p, bool deterministic, str? backend, SymInt"
        " stat_planes, bool top_left, SymInt appended, bool batch_invariant, SymInt? splits) -> Tensor"
    ),
    ("tilewise::quantize_fp8(Tensor x, ScalarType dtype, bool by_block, bool rotate) -> (Tensor, Tensor)"),
]


@pytest.mark.parametrize("released", [*map(torch._C.parse_schema, RELEASED)], ids=lambda schema: schema.name)
def test_a_released_schema_is_kept(released):
    schema = getattr(torch.ops.tilewise, released.name.removeprefix("tilewise::")).default._schema
    arguments, results = str(released).split(") -> ")
    assert str(schema).startswith(arguments)
    assert str(schema).endswith(f") -> {results}")
    assert all(argument.has_default_value() for argument in schema.arguments[len(released.arguments) :])


def test_every_field_travels_under_its_own_name():
    named = (
        Tensors._make(Tensors._fields)._replace(captured=None),
        Options._make(Options._fields)._replace(functions=None),
    )
    names = tuple(argument.name for argument in torch.ops.tilewise.attention.default._schema.arguments)
    assert tuple("max_scores" if field is False else field for field in flatten(*named)) == names
    assert split(flatten(*named)) == named
    with_maxima = named[0], named[1]._replace(functions=ONLY_MAX_SCORES)
    assert split(flatten(*with_maxima)) == with_maxima
