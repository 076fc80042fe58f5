"""FP8 caches over several blocks and pieces, so that every slot in which they are widened is used again."""

import pytest
import torch

from tests.support.caches import check_cached, filled_cache, paged
from tests.support.fp8 import E4M3
from tests.support.oracle import as_mask_and_bias, compare
from tilewise.compat._qv import cached_with_qv

LENGTHS = [330, 0, 5, 64, 200]


@pytest.fixture(autouse=True)
def _reads_fp8(backend):
    if backend.dense_only or (backend.simulated and backend.name == "triton"):
        pytest.skip("it is tested through another backend")


@pytest.mark.parametrize("by_token", [False, True])
def test_a_mixed_step(backend, by_token):
    *pools, table = paged(*(filled_cache(backend, LENGTHS, 330, dim=128, dtype=E4M3) for _ in range(2)), 5)
    shape = pools[0].shape[:3] if by_token else (len(LENGTHS), 2)
    scales = {name: 0.25 + torch.rand(shape, device=backend.device) for name in ("k_scale", "v_scale")}
    options = {"block_table": table, "q_offsets": backend.offsets([1, 0, 5, 1, 40]), **scales}
    check_cached(backend, backend.normal(47, 8, 128), *pools, backend.indices(LENGTHS), **options)


def test_a_keys_own_scale_is_not_rounded_into_it(backend):
    """In 16 bits, this scale times these keys would be 1."""
    q, k = (torch.ones(1, heads, 1, 128, device=backend.device) for heads in (32, 1))
    q, k, scale = q.to(backend.half), k.to(E4M3), k.new_full((1, 1, 1), 1 + 2.0**-12)
    _, lse = backend.cached_attention(q, k, k, 1, k_scale=scale, v_scale=scale, scale=1.0, return_lse=True)
    torch.testing.assert_close(lse, torch.full_like(lse, 128.03125), atol=1e-4, rtol=0)


def test_latent_keys(backend):
    cache, q = filled_cache(backend, LENGTHS, 330, heads=1, dim=576, dtype=E4M3), backend.normal(5, 3, 2, 576)
    check_cached(backend, q, cache, cache[..., :512], backend.indices(LENGTHS), k_scale=0.5, v_scale=0.5)


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_chosen_latent_values_with_scales_for_their_columns(backend, groups):
    q, rotary = backend.normal(2, 3, 2, 576), backend.normal(2, 1, 90, 64)
    values, scales = backend.normal(2, 1, 90, 512, dtype=E4M3), 0.25 + torch.rand(2, 1, 90, groups, device=q.device)
    indices = torch.randint(-3, 93, (2, 1, 2, 200), dtype=torch.int32, device=q.device)
    options = {"indices": indices, "v_scale": scales, "causal": False, "scale": 0.05, "backend": backend.name}
    out = cached_with_qv(q[..., 512:], rotary, values, 90, qv=q[..., :512], **options)
    v = values.double() * scales.repeat_interleave(512 // groups, 3)
    compare({"out": out}, q, torch.cat([v, rotary.double()], 3), v, scale=0.05, **as_mask_and_bias(indices, 3, 90))
