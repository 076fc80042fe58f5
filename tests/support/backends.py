"""The `backend` fixture, which runs one test on every backend that this machine has."""

import contextlib
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import tilewise
from tests.emulator import emulated_hopper
from tests.support.memory import trim_allocator
from tilewise import _dispatch
from tilewise._kernels.sm90 import tiles
from tilewise._problem import FP8_DTYPES

HAS_GPU = torch.cuda.is_available()
CPU, CUDA = torch.device("cpu"), torch.device("cuda")

# Each backend must take every call that has none of its features here, and must refuse every other.
REFUSED = {
    "torch": set(),
    "triton": {"fp64"},
    "hopper": {
        "fp64",
        "fp32",
        "head dim over 256",
        "unaligned",
        "fp8 with a mask or a bias",
        "indices",
        "wide keys apart from their values",
        "latent keys with alibi or token scales",
    },
}
# The last three depend on the machine. Latent keys with indices count as having none of these.
_FEATURES = set().union(*REFUSED.values(), {"fp8", "fp8 cache", "gpu"})


@dataclass(frozen=True)
class Backend:
    """A backend and where it runs. The name None stands for automatic choice."""

    name: str | None
    device: torch.device
    context: Callable = contextlib.nullcontext
    dense_only: bool = False

    @property
    def simulated(self):
        """Whether GPU kernels run on the CPU: slowly, and without bfloat16 or FP8."""
        return self.name in ("triton", "hopper") and self.device.type == "cpu"

    @property
    def half(self):
        """The 16-bit dtype that most tests share, so that few kernel variants are compiled."""
        return torch.float16 if self.simulated else torch.bfloat16

    def size(self, on_cpu, on_gpu):
        """Lengths on the CPU stay under 700, which a simulated kernel can manage."""
        return on_gpu if self.device.type == "cuda" else on_cpu

    def takes(self, *features):
        assert set(features) <= _FEATURES, f"unknown features in {features}"
        return not (
            REFUSED.get(self.name, set()).intersection(features)
            or ({"fp8", "fp8 cache"}.intersection(features) and (self.simulated or not _has_fp8(self.device)))
            or ("gpu" in features and self.device.type != "cuda")
        )

    def require(self, *features):
        if not self.takes(*features):
            pytest.skip(f"{self.name} on {self.device} lacks one of: {', '.join(features)}")

    def normal(self, *shape, dtype=None):
        return torch.randn(shape, device=self.device).to(dtype or self.half)

    def qkv(self, queries, keys=None, *, batch=1, heads=2, kv_heads=None, dim=64, v_dim=None, dtype=None):
        keys, kv_heads = queries if keys is None else keys, kv_heads or heads
        return (
            self.normal(batch, heads, queries, dim, dtype=dtype),
            self.normal(batch, kv_heads, keys, dim, dtype=dtype),
            self.normal(batch, kv_heads, keys, v_dim or dim, dtype=dtype),
        )

    def packed_qkv(self, queries, keys=None, **sizes):
        return tuple(x[0].transpose(0, 1).contiguous() for x in self.qkv(queries, keys, **sizes))

    def indices(self, values):
        return torch.as_tensor(values, dtype=torch.int32, device=self.device)

    def offsets(self, lengths):
        return self.indices([0, *lengths]).cumsum(0, dtype=torch.int32)

    def attention(self, *arguments, **options):
        return tilewise.attention(*arguments, **options, backend=self.name)

    def _skip_if_dense_only(self):
        if self.dense_only:
            pytest.skip("it differs from another backend only in dense calls")

    def varlen_attention(self, *arguments, **options):
        self._skip_if_dense_only()
        return tilewise.varlen_attention(*arguments, **options, backend=self.name)

    def cached_attention(self, q, k_cache, v_cache, *arguments, **options):
        self._skip_if_dense_only()
        try:
            return tilewise.cached_attention(q, k_cache, v_cache, *arguments, **options, backend=self.name)
        except ValueError as error:
            if "cannot run this call" in str(error):
                self.require(*_cache_features(k_cache, v_cache, options))
            raise


def _cache_features(k_cache, v_cache, options):
    """What a backend may refuse a cache for, so that a test of many caches need not say it for each."""
    wide, by_token = k_cache.shape[3] > 512, getattr(options.get("k_scale"), "ndim", 0) > 2
    present = {
        "fp8 cache": k_cache.dtype in FP8_DTYPES,
        "indices": not wide and options.get("indices") is not None,
        "wide keys apart from their values": wide and k_cache.stride() != v_cache.stride(),
        "latent keys with alibi or token scales": wide and (by_token or "alibi_slopes" in options),
    }
    return [feature for feature, found in present.items() if found]


def _has_fp8(device):
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 9)


@contextlib.contextmanager
def never_short(within=contextlib.nullcontext):
    """Most tests are small enough for the short kernel, and the persistent one must pass them too."""
    with within(), mock.patch.object(tiles, "SHORT_KEYS", -math.inf), mock.patch.object(_dispatch, "_plans", {}):
        yield


AUTOMATIC = Backend(None, CUDA if HAS_GPU else CPU)

CPU_BACKENDS = {"torch": Backend("torch", CPU), "triton": Backend("triton", CPU)}
if not HAS_GPU:
    CPU_BACKENDS["emulated"] = Backend("hopper", CPU, emulated_hopper)
    CPU_BACKENDS["emulated-persistent"] = Backend(
        "hopper", CPU, functools.partial(never_short, emulated_hopper), dense_only=True
    )

# Every entry here runs every test that takes `backend`.
BACKENDS = [
    *(
        [pytest.param(Backend("triton", CUDA), id="triton")]
        if HAS_GPU
        else [
            pytest.param(backend, id=name, marks=[pytest.mark.simulated] * backend.simulated)
            for name, backend in CPU_BACKENDS.items()
        ]
    ),
    pytest.param(Backend("hopper", CUDA), id="hopper", marks=pytest.mark.hopper),
    pytest.param(
        Backend("hopper", CUDA, never_short, dense_only=True), id="hopper-persistent", marks=pytest.mark.hopper
    ),
]


def entered(backend):
    with backend.context():
        yield backend
    trim_allocator()


@pytest.fixture(params=BACKENDS)
def backend(request):
    yield from entered(request.param)
