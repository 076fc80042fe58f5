"""Each backend takes and refuses just what `REFUSED` says, so that no refusal passes for a skip."""

import contextlib
import functools

import pytest
import torch

import tilewise
from tests.support.backends import REFUSED
from tests.support.caches import paged
from tests.support.fp8 import E4M3
from tests.support.memory import GuardBands


def _dense(backend, *, misalign=0, convert=None, pairs=None, **sizes):
    """`explain` chooses as a call does, and compiles nothing."""
    qkv = [GuardBands().place(x.to(convert or x.dtype), misalign=misalign) for x in backend.qkv(40, **sizes)]
    options = {name: backend.normal(40, 40, dtype=dtype) for name, dtype in (pairs or {}).items()}
    return functools.partial(tilewise.explain, *qkv, **options)


def _cached(backend, *, page_size=None, padded=False, packed=False, convert=None, dims=(64, 64), lists=None, **options):
    q, *caches = backend.qkv(1, 48, kv_heads=1, dim=dims[0], v_dim=dims[1])
    options |= {name: backend.indices(values) for name, values in (lists or {}).items()}
    caches = [cache.to(convert or cache.dtype) for cache in caches]
    if page_size:
        *caches, options["block_table"] = paged(*caches, page_size)
    if padded:
        options["left_padding"] = backend.indices([3])
    if packed:
        q, options["q_offsets"] = q[0].transpose(0, 1), backend.offsets([1])
    return functools.partial(tilewise.cached_attention, q, *caches, backend.indices([20]), **options)


def _latent(backend, **tensors):
    q, cache, _ = backend.qkv(1, 48, kv_heads=1, dim=576)
    options = {name: x.to(backend.device) for name, x in tensors.items()}
    return functools.partial(tilewise.cached_attention, q, cache, cache[..., :512], 20, **options)


# Each call, and its features. Those without any lie just inside a limit.
CALLS = {
    "fp16": (_dense, {"dtype": torch.float16}, []),
    "fp32": (_dense, {"dtype": torch.float32}, ["fp32"]),
    "fp64": (_dense, {"dtype": torch.float64}, ["fp64"]),
    "fp8": (_dense, {"convert": E4M3}, ["fp8"]),
    "head dim 256": (_dense, {"dim": 256}, []),
    "head dim 264": (_dense, {"dim": 264, "v_dim": 64}, ["head dim over 256"]),
    "value dim 512": (_dense, {"v_dim": 512}, ["head dim over 256"]),
    "on 16 bytes": (_dense, {"misalign": 8, "dim": 24}, []),
    "base off 16 bytes": (_dense, {"misalign": 4}, ["unaligned"]),
    "stride off 16 bytes": (_dense, {"dim": 20}, ["unaligned"]),
    "mask": (_dense, {"pairs": {"mask": torch.bool}}, []),
    "bias": (_dense, {"pairs": {"bias": None}}, []),
    "fp8 and mask": (_dense, {"convert": E4M3, "pairs": {"mask": torch.bool}}, ["fp8", "fp8 with a mask or a bias"]),
    "fp8 cache": (_cached, {"convert": E4M3}, ["fp8 cache"]),
    "pages of 8": (_cached, {"page_size": 8}, []),
    "pages of 3": (_cached, {"page_size": 3}, []),
    "left_padding": (_cached, {"padded": True}, []),
    "pages with left_padding": (_cached, {"page_size": 16, "padded": True}, []),
    "wide keys": (_cached, {"dims": (576, 512)}, ["wide keys apart from their values"]),
    "latent keys": (_latent, {}, []),
    "latent keys with indices": (_latent, {"indices": torch.zeros(1, 1, 1, 2, dtype=torch.int32)}, []),
    "latent keys with alibi": (_latent, {"alibi_slopes": torch.ones(2)}, ["latent keys with alibi or token scales"]),
    "indices": (_cached, {"lists": {"indices": [[[[3, 7]]]]}}, ["indices"]),
    "parents": (_cached, {"lists": {"parents": [[-1]]}}, []),
    "splits": (_cached, {"splits": 2}, []),
    "packed splits": (_cached, {"splits": 2, "packed": True}, []),
}


def test_every_stated_refusal_has_a_call():
    assert set().union(*REFUSED.values()) <= {feature for *_, features in CALLS.values() for feature in features}


@pytest.mark.parametrize(("build", "arguments", "features"), CALLS.values(), ids=CALLS)
def test_a_call_is_refused_only_as_stated(backend, build, arguments, features):
    refused = REFUSED[backend.name].intersection(features)
    if not refused:
        backend.require(*features)
    with pytest.raises(ValueError, match="cannot run this call") if refused else contextlib.nullcontext():
        build(backend, **arguments)(backend=backend.name)


def test_a_refusal_that_is_not_stated_is_no_skip(backend):
    if backend.name != "hopper" or backend.dense_only:
        pytest.skip("only the Hopper kernels refuse some caches")
    q, *caches = backend.qkv(1, 48, dtype=torch.float32)
    *pools, table = paged(*caches, 16)
    with pytest.raises((ValueError, pytest.skip.Exception), match="cannot run this call") as raised:
        backend.cached_attention(q, *pools, 20, block_table=table)
    assert raised.type is ValueError
