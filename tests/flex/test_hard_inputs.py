"""Inputs on which other libraries' programmable attention has failed."""

import pytest
import torch

import tilewise
from tests.hard_inputs.test_unmapped_neighbours import fenced  # noqa: F401
from tests.support.flex import causal, check_flex, relative_bias, relative_bias_tensors
from tests.support.memory import GuardBands
from tilewise._kernels.shared.launch import compiled_kernels
from tilewise._mods import emit


def _counting(backend, queries, keys):
    """Each row of the output is the mean index of the keys that it sees."""
    q, k, v = backend.qkv(queries, keys, heads=1, dtype=torch.float16)
    return q.zero_(), k, v.copy_(torch.arange(keys)[:, None])


def _means(backend, block_mask, queries, keys):
    out = tilewise.flex_attention(*_counting(backend, queries, keys), block_mask=block_mask, backend=backend.name)
    return out[0, 0, :, 0].tolist()


def _made(backend, mask_mod, queries, keys):
    return tilewise.create_block_mask(mask_mod, None, None, queries, keys, backend.device)


@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_of_a_scalar_and_a_table(backend, frozen):
    learned = relative_bias_tensors(4, backend.device)
    found = check_flex(backend, *backend.qkv(130, batch=2, heads=4), relative_bias, learned, frozen=frozen)
    assert (found["d1"].sum(1).abs() < 0.02 * found["d1"].abs().sum(1)).all()


def test_a_result_that_ignores_the_score(backend):
    def entry_alone(score, b, h, q, k, table):
        return table[h, (q - k).clamp(-8, 8) + 8]

    found = check_flex(
        backend, *backend.qkv(130, batch=2, heads=4), entry_alone, [torch.randn(4, 17, device=backend.device)]
    )
    assert not found["dq"].any()
    assert not found["dk"].any()


def _check_two_documents(backend, place):
    documents = place((torch.arange(130, device=backend.device) >= 100).long())
    block_mask = _made(backend, lambda b, h, q, k: (q >= k) & (documents[q] == documents[k]), 130, 130)
    out = check_flex(backend, *_counting(backend, 130, 130), block_mask=block_mask)["out"]
    assert out[0, 0, [99, 100, 129], 0].tolist() == [49.5, 100, 114.5]


def test_a_mask_reads_nothing_past_the_length(backend):
    _check_two_documents(backend, GuardBands().place)


@pytest.mark.gpu
def test_a_mask_reads_a_tensor_beside_unmapped_memory(backend, fenced):  # noqa: F811
    _check_two_documents(backend, fenced)


@pytest.mark.parametrize("length", [300, 600])
def test_a_mask_made_for_another_length_is_refused(backend, length):
    with pytest.raises(ValueError, match="created for 512 queries and 512 keys"):
        _means(backend, _made(backend, causal, 512, 512), length, length)


def test_a_sliced_mask_needs_its_offset(backend):
    row = _made(backend, causal, 512, 512)[:, :, 200 // 128]
    row.seq_lengths = (1, 512)
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        _means(backend, row, 1, 512)
    row.mask_mod = lambda b, h, q, k: causal(b, h, q + 200, k)
    assert _means(backend, row, 1, 512) == [100]


def test_lists_stay_as_they_were_made(backend):
    limit = torch.tensor(100, device=backend.device)
    stale = _made(backend, lambda b, h, q, k: k < limit, 1, 512)
    limit.fill_(300)
    assert _means(backend, stale, 1, 512) == [63.5]
    assert _means(backend, _made(backend, stale.mask_mod, 1, 512), 1, 512) == [149.5]


@pytest.mark.parametrize("in_a_tensor", [False, True])
def test_a_new_closure_at_every_step(backend, in_a_tensor):
    def step(width):
        w = torch.tensor(width, device=backend.device) if in_a_tensor else width
        block_mask = _made(backend, lambda b, h, q, k: (q >= k) & (q - k < w), 300, 300)
        assert _means(backend, block_mask, 300, 300)[-1] == 299 - (width - 1) / 2
        return len(compiled_kernels), emit._jit.cache_info().currsize

    every = backend.name == "torch" or (in_a_tensor and not backend.simulated)
    compiled = [step(width) for width in (range(16, 66) if every else (16, 65))]
    assert step(16) == compiled[0 if in_a_tensor else -1]


def test_keys_that_no_query_lists_may_hold_nan(backend):
    lengths = backend.indices([128, 384])
    block_mask = tilewise.create_block_mask(
        lambda b, h, q, k: (k < lengths[b]) & (k // 128 != 1), 2, None, 130, 512, backend.device
    )
    clean = [x.requires_grad_() for x in backend.qkv(130, 512, batch=2)]
    dirty = [x.detach().clone() for x in clean]
    for x in dirty[1:]:
        x[0, :, 128:] = x[1, :, 128:256] = x[1, :, 384:] = torch.nan
    results = []
    for inputs in (clean, [x.requires_grad_() for x in dirty]):
        out = tilewise.flex_attention(*inputs, block_mask=block_mask, backend=backend.name)
        results.append((out, *torch.autograd.grad(out, inputs, torch.ones_like(out))))
    torch.testing.assert_close(*results)


def test_a_score_function_that_is_nan_where_the_mask_hides(backend):
    def by_distance(score, b, h, q, k, gain):
        # Only the reference passes tensors, and autograd there needs finite values.
        distance = (q - k).abs() if isinstance(q, torch.Tensor) else q - k
        return score * (gain * torch.log(distance + 1.0))

    gain = torch.tensor(0.2, device=backend.device)
    check_flex(backend, *backend.qkv(130), by_distance, [gain], _made(backend, causal, 130, 130))
