"""Launches every kernel on small ragged shapes, for compute-sanitizer:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 pytest tests/stress/test_every_kernel.py

Without torch's caching allocator each tensor is an allocation of its own, so memcheck sees an access just past its end.
Results are compared on the CPU, which keeps torch's own kernels out of the run.
"""

import functools
import re
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import tilewise
from tests.support.backends import CPU, Backend
from tests.support.caches import filled_cache, paged, rotary_tables
from tests.support.flex import bound, relative_bias
from tests.support.fp8 import E4M3, dequantized
from tests.support.fp8_fast import fast_cached_attention, relative_error
from tests.support.oracle import results_of
from tilewise._kernels.sm80 import fit
from tilewise._kernels.sm90 import tiles

HOST = Backend("torch", CPU)
SIZES = {"heads": 2, "kv_heads": 1, "dtype": torch.float16}


def _dense(dim=64, keys=203, **options):
    q, k, v = HOST.qkv(131, keys, dim=dim, **SIZES)
    return "attention", (q, k, v, q), {"causal": True} | options


def _with_pair_options(dim=64, keys=203):
    return _dense(dim, keys, mask=torch.rand(131, keys) < 0.8, bias=HOST.normal(2, 131, keys, dtype=torch.float16))


def _packed(**options):
    q, k, v = HOST.packed_qkv(173, 150, **SIZES)
    offsets = {"q_offsets": HOST.offsets([3, 0, 35, 135]), "k_offsets": HOST.offsets([0, 9, 131, 10])}
    return "varlen_attention", (q, k, v, q), offsets | options


def _cached(page_size=None, dtype=torch.float16):
    """One sequence decodes, and the last fills its cache to the last slot."""
    (q, k, v), lengths = HOST.packed_qkv(42, **SIZES), [600, 0, 599]
    caches = [filled_cache(HOST, lengths, 640, heads=1, dtype=dtype) for _ in range(2)]
    options = {"cache_lengths": HOST.indices(lengths), "q_offsets": HOST.offsets([1, 0, 41]), "splits": 3}
    if page_size:
        *caches, options["block_table"] = paged(*caches, page_size)
    return "cached_attention", (q, *caches), options | {"new": {"k": k, "v": v}, "rotary": rotary_tables(640, 32, CPU)}


def _chosen():
    q, k, v = HOST.qkv(5, 203, **SIZES)
    return "attention", (q, k, v, q), {"indices": torch.randint(-9, 212, (1, 1, 5, 70), dtype=torch.int32)}


def _drafts(dim):
    q, cache, _ = HOST.qkv(5, 203, dim=dim, **SIZES)
    options = {"cache_lengths": 203, "parents": HOST.indices([[-1, 0, 9, 1, -7]])}
    return "cached_attention", (q, cache, cache[..., :512]), options


def _latent_chosen(dtype=torch.float16):
    (q, cache, _), indices = HOST.qkv(2, 203, dim=576, **SIZES), torch.randint(-9, 212, (1, 1, 2, 300))
    options, cache = {"cache_lengths": 203, "indices": indices.int()}, cache.to(dtype)
    return "cached_attention", (q, cache, cache[..., :512]), options


def _flex():
    _, arguments, _ = _dense()
    return "flex_attention", arguments, {"bias": torch.randn(2, 17), "documents": torch.arange(203) // 70}


def _flex_attention(backend, q, k, v, bias, documents):
    """The table goes by the name of a bias, so that `results_of` takes its gradient."""
    block_mask = tilewise.create_block_mask(lambda b, h, q, k: documents[q] == documents[k], 1, 1, 131, 203, q.device)
    score_mod = bound(relative_bias, (bias.new_ones(()), bias))
    return tilewise.flex_attention(q, k, v, score_mod, block_mask, enable_gqa=True, backend=backend.name)


def _fp8():
    return "attention", [x.to(E4M3) for x in HOST.qkv(131, 203, dim=128, **SIZES)], {"v_scale": 0.5}


TABLE, DELTA, CAST = "shared.schedule.table", "shared.rowwise.delta", "shared.rowwise.cast"
SHORT, QUANTIZE, BIAS = "sm90.forward.short.short", "portable.quantize.quantize", "portable.backward.extras.bias"
FORWARD, KEYS, QUERIES = "{forward}.forward", "{key_sweep}.key_sweep", "{query_sweep}.query_sweep"
LISTS, WRITE = "shared.listing.list", "portable.write.write"
SPREAD, SURVEY, CAPTURED = "shared.kinds.spread", "shared.kinds.survey", "portable.backward.extras.captured"
FAST = {f"sm90.forward.fp8.{name}" for name in ("arranging.measure", "arranging.arrange", "kernel.fp8")}
APPEND = "portable.append.append"
ONE_TILE = {"portable.backward.one_tile.one_tile", "portable.backward.one_tile.sum"}
CACHED = [APPEND, "{step}", "{grouped}", "{merge}"]
MODULES = {
    "triton": {
        "forward": "portable.forward",
        "key_sweep": "portable.backward.sweeps",
        "query_sweep": "portable.backward.sweeps",
        "step": TABLE,
        "grouped": "portable.decode.decode",
        "latent": "portable.decode.decode",
        "chosen": "portable.chosen.chosen",
        "merge": "portable.decode.merge",
    },
    "hopper": {
        "forward": "sm90.forward.persistent",
        "key_sweep": "sm90.backward.key_sweep",
        "query_sweep": "sm90.backward.query_sweep",
        "step": "sm90.serving.cutting.cutting",
        "grouped": "sm90.serving.grouped.grouped",
        "latent": "sm90.serving.latent.latent",
        "chosen": "sm90.serving.latent.latent",
        "merge": "shared.merging.merging",
    },
}

# Each step, the features that it needs, and kernels that it must launch.
STEPS = {
    "dense": (_dense, [], [FORWARD, DELTA, KEYS]),
    "dense long": (functools.partial(_dense, keys=1031), [], [FORWARD, KEYS]),
    "dense 128": (functools.partial(_dense, dim=120, window=(70, 0)), [], [FORWARD, KEYS]),
    "dense 256": (functools.partial(_dense, dim=256), [], [FORWARD, KEYS, QUERIES]),
    "mask and bias": (_with_pair_options, [], [FORWARD, BIAS]),
    "staged bias": (functools.partial(_with_pair_options, dim=128, keys=200), [], [FORWARD, KEYS, BIAS]),
    "flex": (_flex, [], [SPREAD, LISTS, FORWARD, KEYS, CAPTURED]),
    "packed": (_packed, [], [TABLE, FORWARD, KEYS]),
    "packed deterministic": (functools.partial(_packed, deterministic=True), [], [TABLE, FORWARD, KEYS, QUERIES]),
    "cached": (_cached, [], CACHED),
    "paged": (functools.partial(_cached, 16), [], CACHED),
    "fp8 pages": (functools.partial(_cached, 5, E4M3), ["fp8 cache"], CACHED),
    "chosen": (_chosen, ["indices"], ["portable.chosen.chosen", "portable.backward.chosen.chosen_gradients"]),
    "drafts": (functools.partial(_drafts, 128), [], ["shared.trees.levels", "{grouped}"]),
    "latent drafts": (functools.partial(_drafts, 576), [], ["shared.trees.levels", "{latent}"]),
    "latent chosen": (_latent_chosen, [], ["{chosen}"]),
    "fp8 latent chosen": (functools.partial(_latent_chosen, E4M3), ["fp8 cache"], ["{chosen}"]),
    "fp8": (_fp8, ["fp8"], [CAST, FORWARD]),
}
SM80_FORWARD, SM80_KEYS = "sm80.forward.sm80_forward", "sm80.key_sweep.sm80_key_sweep"
SM80_STEPS = {
    "dense 128": {SM80_FORWARD, SM80_KEYS, "sm80.dq_sum.finish_dq"},
    "packed deterministic": {SM80_FORWARD, SM80_KEYS, "sm80.query_sweep.sm80_query_sweep"},
}


def _named(kernels, backend_name):
    return {kernel.format(**MODULES[backend_name]) for kernel in kernels}


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that run."""
    launch, names = pytest.importorskip("tilewise._kernels.shared.launch").Launch, set()
    original = launch.__call__

    def recording(self, *arguments):
        module = self.kernel.fn.__module__.removeprefix("tilewise._kernels.")
        names.add(f"{module}.{self.kernel.fn.__name__.removesuffix('_kernel')}")
        original(self, *arguments)

    monkeypatch.setattr(launch, "__call__", recording)
    monkeypatch.setattr("tilewise._dispatch._plans", {})
    return names


def _run(backend, call, arguments, options):
    arguments, options = tree_map_only(torch.Tensor, lambda x: x.to(backend.device, copy=True), (arguments, options))
    function = functools.partial(_flex_attention, backend) if call == "flex_attention" else getattr(backend, call)
    if call == "cached_attention" and arguments[1].shape[3] > 512:
        arguments = (*arguments[:2], arguments[1][..., :512])
    call = functools.partial(function, **options.pop("new", {}))
    return {name: x.cpu().float() for name, x in results_of(call, *arguments, **options).items()}


@pytest.mark.parametrize("step", STEPS)
def test_attention_kernels(backend, launched, step, monkeypatch):
    monkeypatch.setattr(fit, "CAPABILITIES", ())
    build, features, kernels = STEPS[step]
    if backend.name == "torch":
        pytest.skip("it has no kernels")
    backend.require(*features)
    call = build()
    found = _run(backend, *call)
    short = step in ("dense", "mask and bias") and backend.name == "hopper" and tiles.SHORT_KEYS > 0
    assert _named([SHORT if short and kernel == FORWARD else kernel for kernel in kernels], backend.name) <= launched
    assert (SHORT in launched) == short
    assert SURVEY in launched or (step, backend.name) != ("staged bias", "hopper")
    torch.testing.assert_close(found, _run(HOST, *call), atol=0.02, rtol=0.02)


def test_kernels_for_one_tile(device, launched):
    q, k, v = HOST.qkv(49, batch=3, dim=32, dtype=torch.float16)
    call = "attention", (q, k, v, q), {"bias": HOST.normal(2, 49, 49, dtype=torch.float16)}
    torch.testing.assert_close(_run(Backend("triton", device), *call), _run(HOST, *call), atol=0.02, rtol=0.02)
    assert ONE_TILE <= launched


@pytest.mark.parametrize("step", SM80_STEPS)
def test_sm80_kernels(card, launched, step):
    call = STEPS[step][0]()
    found = _run(card, *call)
    assert SM80_STEPS[step] <= launched
    torch.testing.assert_close(found, _run(HOST, *call), atol=0.02, rtol=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("per", ["block", "head"])
def test_quantize_kernel(device, launched, per):
    Backend(None, device).require("fp8")
    x = HOST.normal(2, 3, 131, 96)
    found = dequantized(*(part.cpu() for part in tilewise.quantize_fp8(x.to(device), per=per, rotate=True)))
    assert launched == {QUANTIZE}
    torch.testing.assert_close(
        found, dequantized(*tilewise.quantize_fp8(x, per=per, rotate=True)), atol=0.01, rtol=0.13
    )


@pytest.mark.hopper
def test_kernels_with_both_products_in_fp8(device, launched):
    q, k, v = HOST.qkv(131, 1163, dim=96, **SIZES)
    exact = tilewise.attention(q, k, v, causal=True).double()
    dense = tilewise.attention(*(x.to(device) for x in (q, k, v)), causal=True, precision="fp8_fast")
    cached = fast_cached_attention(q.to(device), *(x.to(E4M3).to(device) for x in (k, v)), 1163)
    assert launched == FAST | {QUANTIZE, TABLE}
    assert relative_error(dense.cpu(), exact) < 0.08 and relative_error(cached.cpu(), exact) < 0.08


@pytest.mark.gpu
def test_write_kernel(device, launched):
    k, slots = HOST.normal(4, 3, 24), HOST.indices([14, -1, 15, 0])
    found, wanted = (torch.zeros(3, 3, 5, 24, dtype=k.dtype, device=place) for place in (device, CPU))
    tilewise.write_cache(k.to(device), None, found, None, slots.to(device))
    tilewise.write_cache(k, None, wanted, None, slots)
    assert launched == {WRITE}
    assert torch.equal(found.cpu(), wanted)


def test_no_kernel_is_left_out():
    root = Path(tilewise.__file__).parent / "_kernels"
    defined = {
        ".".join([*path.relative_to(root).with_suffix("").parts, name])
        for path in root.rglob("*.py")
        for name in re.findall(r"^@\w+\.jit.*\ndef (\w+)_kernel\(", path.read_text(), re.MULTILINE)
    }
    listed = {name for _, _, kernels in STEPS.values() for backend in MODULES for name in _named(kernels, backend)}
    assert defined == listed.union({QUANTIZE, SHORT, SURVEY, WRITE}, FAST, ONE_TILE, *SM80_STEPS.values())
