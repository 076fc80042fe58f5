"""Keys of 576 columns, whose first 512 are the values."""

import pytest
import torch

import tilewise
from tests.support.caches import check_cached, filled_cache, paged
from tests.support.fp8 import E4M3
from tests.support.memory import assert_same_bits
from tilewise._kernels.shared.launch import Launch

LENGTHS = [70, 0, 33]


def latent_cache(backend, page_size=None, dtype=None):
    cache = filled_cache(backend, LENGTHS, 96, heads=1, dim=576, dtype=dtype)
    if page_size is None:
        return cache, {}
    pages, _, table = paged(cache, cache, page_size)
    return pages, {"block_table": table}


@pytest.mark.parametrize(("heads", "queries", "page_size"), [(16, 1, 32), (5, 3, None), (2, 20, 3)])
def test_decoding_and_appending(backend, heads, queries, page_size):
    (cache, options), q, k = latent_cache(backend, page_size), *(backend.normal(3, h, queries, 576) for h in (heads, 1))
    check_cached(backend, q, cache, cache[..., :512], backend.indices(LENGTHS), k=k, v=k[..., :512], **options)


def test_the_cache_is_read_once_only_while_it_holds_the_values(backend, monkeypatch):
    """Both calls have one signature, and so share a plan."""
    (cache, _), q, shared, launch = latent_cache(backend), backend.normal(3, 4, 1, 576), [], Launch.__call__

    def recording(self, *arguments):
        shared.extend(x.second_is_values for x in arguments if hasattr(x, "second_is_values"))
        shared.extend([True] * (self.kernel.fn.__name__ == "latent_kernel"))
        launch(self, *arguments)

    monkeypatch.setattr(Launch, "__call__", recording)
    for values in (cache, latent_cache(backend)[0]):
        check_cached(backend, q, cache, values[..., :512], backend.indices(LENGTHS))
    assert list(dict.fromkeys(shared)) == ([] if backend.name == "torch" else [True, False])


def test_an_fp8_cache(backend):
    (cache, options), q = latent_cache(backend, 16, E4M3), backend.normal(3, 16, 2, 576)
    check_cached(backend, q, cache, cache[..., :512], backend.indices(LENGTHS), k_scale=0.5, v_scale=0.25, **options)


def test_a_packed_step_of_a_chunk_and_decodes(backend):
    (cache, options), q = latent_cache(backend, 16), backend.normal(41, 4, 576)
    offsets = backend.offsets([40, 0, 1])
    check_cached(backend, q, cache, cache[..., :512], backend.indices(LENGTHS), q_offsets=offsets, **options)


def test_a_sequence_alone_gives_the_same_bits(backend):
    (cache, _), q, lengths = latent_cache(backend), backend.normal(3, 4, 1, 576), backend.indices(LENGTHS)
    together, alone = (
        backend.cached_attention(q[:n], cache[:n], cache[:n, ..., :512], lengths[:n], batch_invariant=True)
        for n in (3, 1)
    )
    assert_same_bits(together[:1], alone)


def test_what_is_refused():
    q, cache, tables = torch.ones(1, 1, 1, 576), torch.ones(1, 1, 4, 576), torch.ones(2, 4, 32)
    with pytest.raises(ValueError, match="rotary turns a key's first columns"):
        tilewise.cached_attention(q, cache, cache[..., :512], 0, k=2 * q, v=q[..., :512], rotary=tuple(tables))
    assert (cache == 1).all()
    with pytest.raises(ValueError, match="v_cache has head dim 576, and the limit is 512"):
        tilewise.cached_attention(q, cache, cache, 4)
    with pytest.raises(ValueError, match="q has head dim 576, and the limit is 512"):
        tilewise.attention(q, cache, cache[..., :512])
