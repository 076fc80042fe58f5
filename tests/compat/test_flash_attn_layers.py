"""flash-attn's padding helpers and rotary embedding."""

import numpy as np
import pytest
import torch

from tests.compat.flash_helpers import assert_close, int32, spans, tables, turned
from tilewise.compat.flash_attn import bert_padding
from tilewise.compat.flash_attn.layers import rotary
from tilewise.compat.flash_attn.ops.triton.rotary import apply_rotary

pairings = pytest.mark.parametrize("interleaved", [False, True])


def test_unpad_then_pad_keeps_the_marked_tokens_and_their_gradient(device):
    x = torch.randn(3, 4, 2, 5, device=device, requires_grad=True)
    mask = torch.tensor([[0, 1, 1, 1], [0, 0, 0, 0], [1, 0, 1, 0]], device=device)
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == (
        [1, 2, 3, 8, 10],
        [0, 3, 3, 5],
        3,
        [3, 0, 2],
    )
    assert offsets.dtype == used.dtype == torch.int32
    padded = bert_padding.pad_input(tokens, indices, 3, 4)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)


def test_unused_tokens_are_packed_but_not_counted():
    mask, unused = torch.tensor([[1, 0, 0], [1, 1, 0]]), torch.tensor([[0, 1, 1], [0, 0, 0]])
    tokens, _, offsets, longest, used = bert_padding.unpad_input(torch.arange(6).view(2, 3), mask, unused)
    assert (tokens.tolist(), offsets.tolist(), longest, used.tolist()) == ([0, 1, 2, 3, 4], [0, 3, 5], 3, [1, 2])
    with pytest.raises(ValueError, match="attention_mask has shape"):
        bert_padding.unpad_input(torch.zeros(2, 4, 1), mask)


def test_rows_of_concatenated_sequences():
    lengths = torch.tensor([[1, 2, 0, 0], [4, 0, 0, 0]])
    tokens, _, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        torch.arange(8).view(2, 4), lengths
    )
    assert (tokens.tolist(), offsets.tolist(), longest) == ([0, 1, 2, 4, 5, 6, 7], [0, 1, 3, 7], 4)


@pairings
@pytest.mark.parametrize("starts", [2, [0, 5]])
def test_rotary_on_part_of_each_head(device, starts, interleaved):
    x, (cos, sin) = torch.randn(2, 4, 3, 10), tables(9, 4)
    given, each = (starts, [starts] * 2) if isinstance(starts, int) else (int32(starts, device), starts)
    out = rotary.apply_rotary_emb(x.to(device), cos.to(device), sin.to(device), interleaved, seqlen_offsets=given)
    for row, start in enumerate(each):
        assert_close(out[row].cpu(), turned(x[row], cos, sin, range(start, start + 4), interleaved))


@pairings
def test_rotary_on_packed_sequences_and_back(interleaved):
    x, table, offsets, starts = torch.randn(7, 2, 8), tables(9, 4), int32([0, 3, 3, 7]), [1, 0, 4]
    out = apply_rotary(x, *table, int32(starts), offsets, 4, interleaved)
    for span, start in zip(spans(offsets), starts, strict=True):
        assert_close(out[span], turned(x[span], *table, range(start, start + len(x[span])), interleaved))
    assert apply_rotary(out, *table, int32(starts), offsets, 4, interleaved, inplace=True, conjugate=True) is out
    assert_close(out, x)


@pairings
def test_the_plain_formulas(interleaved):
    x, table = torch.randn(1, 5, 2, 8), tables(5, 4)
    assert_close(rotary.apply_rotary_emb_torch(x, *table, interleaved)[0], turned(x[0], *table, range(5), interleaved))
    right_angle = turned(x[0], torch.zeros(5, 4), torch.ones(5, 4), range(5), interleaved)
    assert_close(rotary.rotate_half(x, interleaved)[0], right_angle)


def test_in_place_on_an_output_of_unbind_has_the_right_gradient():
    leaf, table, d_out = torch.randn(1, 5, 3, 2, 8, requires_grad=True), tables(5, 4), torch.randn(5, 2, 8)
    q = leaf.clone().unbind(2)[0]
    out = rotary.apply_rotary_emb(q, *table, inplace=True)
    wanted = turned(leaf[0, :, 0], *table, range(5), False)
    assert_close(q[0], wanted)
    assert_close(torch.autograd.grad(out[0], leaf, d_out), torch.autograd.grad(wanted, leaf, d_out))


def test_tables_that_are_too_short_are_refused():
    with pytest.raises(ValueError, match="cos covers 5 positions"):
        rotary.apply_rotary_emb(torch.zeros(1, 4, 1, 8), *tables(5, 4), seqlen_offsets=2)


@pytest.mark.parametrize("scale_base", [None, 4])
@pytest.mark.parametrize("layout", ["stacked", "grouped", "apart"])
def test_the_module_turns_q_and_k_in_place(layout, scale_base):
    qkv, module = torch.randn(1, 5, 3, 2, 8), rotary.RotaryEmbedding(8, 100, scale_base=scale_base)
    pairs, positions = torch.arange(4) / 4, torch.arange(7)[:, None]
    angles = positions / 100**pairs
    decay = 1 if scale_base is None else ((pairs + 0.4) / 1.4) ** ((positions - 3) / scale_base)
    wanted = qkv.clone()
    for part, factor in enumerate((decay, 1 / decay)):
        wanted[0, :, part] = turned(qkv[0, :, part], angles.cos() * factor, angles.sin() * factor, range(2, 7), False)
    given = {"stacked": [qkv], "grouped": [qkv.flatten(2, 3)], "apart": [qkv[:, :, 0], qkv[:, :, 1:]]}[layout]
    module(*given, seqlen_offset=2, num_heads_q=2)
    assert_close(qkv, wanted)


def test_the_names_that_models_import():
    qkv, table = torch.randn(1, 5, 3, 2, 8), tables(7, 4)
    wanted = qkv.clone()
    for part in range(2):
        wanted[0, :, part] = turned(qkv[0, :, part], *table, range(2, 7), True)
    assert rotary.apply_rotary is apply_rotary
    assert_close(rotary.ApplyRotaryEmb.apply(qkv[:, :, 0], *table, True, False, np.int64(2)), wanted[:, :, 0])
    assert_close(rotary.ApplyRotaryEmbKV_.apply(qkv[:, :, 1:].clone(), *table, True, 2), wanted[:, :, 1:])
    assert_close(rotary.ApplyRotaryEmbQKV_.apply(qkv, *table, None, None, True, torch.tensor(2)), wanted)


def test_the_scale_buffer_sets_the_decay():
    assert rotary.RotaryEmbedding(8).scale is None
    module = rotary.RotaryEmbedding(8, scale_base=1)
    assert_close(dict(module.named_buffers())["scale"], (torch.arange(4) / 4 + 0.4) / 1.4)
    assert not module.state_dict()
    module.scale.fill_(2)
    # The decay is centred on the second of two tokens, and the first is not turned.
    assert module(torch.ones(1, 2, 3, 1, 8))[0, 0, :, 0, 0].tolist() == [0.5, 2, 1]


def test_tables_made_in_inference_mode_are_made_again_for_training():
    module, x = rotary.RotaryEmbedding(8), torch.ones(5, 4, requires_grad=True)
    with torch.inference_mode():
        module(torch.ones(1, 5, 3, 1, 8))
        held = module._cos_cached
        module(torch.ones(1, 5, 3, 1, 8))
        assert module._cos_cached is held
    module._update_cos_sin_cache(5, x.device, x.dtype)
    assert_close(torch.autograd.grad((x * module._cos_cached).sum(), x)[0], held)


@pairings
def test_rotary_and_padding_leave_autocast_out(device, interleaved):
    qkv = torch.randn(1, 5, 3, 2, 8, device=device).bfloat16() * 1e5
    table = [x.to(qkv) for x in tables(5, 2)]

    def run():
        q, kv = qkv[:, :, 0].clone(), qkv[:, :, 1:].clone()
        return [
            rotary.rotate_half(q, interleaved),
            rotary.apply_rotary_emb_torch(q, *table, interleaved),
            rotary.RotaryEmbedding(4, interleaved=interleaved, scale_base=4)(qkv.clone()),
            rotary.RotaryEmbedding(4, interleaved=interleaved)(q, kv),
            bert_padding.pad_input(qkv[0], torch.arange(5, device=device), 2, 3),
        ]

    with torch.autocast(device.type, torch.float16):
        found = run()
    torch.testing.assert_close(found, run(), atol=0, rtol=0)


def test_rotary_and_padding_compile_whole():
    module, qkv, indices = rotary.RotaryEmbedding(4, scale_base=4), torch.randn(1, 5, 3, 2, 8), torch.arange(5)

    def run(qkv):
        return bert_padding.pad_input(module(qkv.clone(), seqlen_offset=2)[0], indices, 2, 3)

    wanted = run(qkv)
    assert_close(torch.compile(run, fullgraph=True, backend="aot_eager")(qkv), wanted)
