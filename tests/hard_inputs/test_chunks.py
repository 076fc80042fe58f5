"""Chunked attention, whose chunks are counted from a sequence's first key."""

import itertools

import pytest
import torch

from tests.support.oracle import check_dense, check_packed


@pytest.mark.parametrize("cuts", [[0, 110], [0, 50, 110], [0, 57, 58, 59, 109, 110]], ids=str)
def test_chunks_start_after_the_left_padding(backend, cuts):
    """https://github.com/huggingface/transformers/pull/40324"""
    zeros = torch.zeros(2, 1, 110, 64, dtype=torch.float16, device=backend.device)
    counting = zeros + torch.arange(110, device=backend.device)[:, None]
    caches, outputs = (zeros.clone(), zeros.clone()), []
    for start, stop in itertools.pairwise(cuts):
        q, new = zeros[:, :, start:stop], {"k": zeros[:, :, start:stop], "v": counting[:, :, start:stop]}
        outputs.append(
            backend.cached_attention(q, *caches, start, **new, chunk=48, left_padding=backend.indices([0, 10]))
        )
    assert torch.cat(outputs, 2)[:, 0, [57, 58, 109], 0].tolist() == [[52.5, 53, 102.5], [33.5, 58, 107.5]]


@pytest.mark.parametrize(("queries", "keys", "chunk", "causal"), [(300, 300, 130, True), (200, 70, 48, False)])
def test_dense_chunks(backend, queries, keys, chunk, causal):
    check_dense(backend, *backend.qkv(queries, keys, heads=1), chunk=chunk, causal=causal)


def test_each_packed_sequence_has_its_own_chunks(backend):
    check_packed(backend, *backend.packed_qkv(200, heads=1, dim=128), backend.offsets([30, 170]), chunk=50, causal=True)


@pytest.mark.parametrize("chunk", [0, -3])
def test_a_chunk_must_hold_a_key(backend, chunk):
    with pytest.raises(ValueError, match=f"chunk is {chunk}"):
        backend.attention(*backend.qkv(8), chunk=chunk)
