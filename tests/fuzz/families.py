"""What a kernel is compiled for. A kernel takes seconds to compile, so many cases share each of these."""

from dataclasses import dataclass

import torch

from tests.support.fp8 import E4M3, E5M2

FP16, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32

_SCORES = ("window", "chunk", "softcap", "alibi", "sinks")
_TRAINING = ("gradient", "deterministic", "dropout")
# "latent" makes the values the first columns of the keys.
_CHOSEN = ("indices", "latent")
_CACHES = ("rows", "padding", "fp8", "token-scales")
# Each trait, and those that cannot go with it.
_EXCLUDES = {
    "indices": {"mask", "bias", "dropout", "tree", "deterministic"},
    "tree": {"packed"},
    "latent": {"rotary"},
    "token-scales": {"append"},
}
# "few" keeps the queries few enough to decode, and "by-key" makes a mask or a bias the same for every query.
TRAITS = {
    "dense": (*_SCORES, *_TRAINING, "unaligned", "few", "mask", "bias", "by-key", *_CHOSEN),
    "packed": (*_SCORES, *_TRAINING, "unaligned"),
    "cached": (*_SCORES, *_CHOSEN, *_CACHES, "unaligned", "few", "packed", "append", "rotary", "interleaved", "tree"),
    "fp8": (*_SCORES, "e5m2", "wide-values"),
    "fp8_fast": (*_SCORES, "e5m2", "wide-values"),
    "fp8_fast_cached": (*_SCORES, "fp8", "rows", "padding", "packed", "append"),
    "quantize": ("unaligned", "e5m2", "rotate"),
    "merge": ("gradient",),
    "sdpa": ("gradient", "mask", "bias"),
}


@dataclass(frozen=True)
class Family:
    call: str
    backend: str | None
    dtype: torch.dtype
    dims: tuple[int, int]
    traits: str = ""
    page_size: int | None = None

    def __post_init__(self):
        assert set(self.traits.split()) <= set(TRAITS[self.call]), f"{self.call} lacks one of: {self.traits}"

    def __contains__(self, trait):
        return trait in self.traits.split()

    def __str__(self):
        dtype, pages = str(self.dtype).removeprefix("torch."), [f"pages{self.page_size}"] * bool(self.page_size)
        words = [self.call, self.backend or "chosen", dtype, "x".join(map(str, self.dims)), *self.traits.split()]
        return "-".join(words + pages)

    @property
    def fp8_dtype(self):
        return E5M2 if "e5m2" in self else E4M3


COMPILED = [
    Family("dense", "hopper", BF16, (64, 64), "gradient"),
    Family("dense", "hopper", BF16, (128, 128), "gradient"),
    Family("dense", "hopper", BF16, (256, 256), "gradient"),
    Family("dense", "hopper", FP16, (80, 80), "gradient deterministic window softcap alibi sinks"),
    Family("dense", "hopper", BF16, (192, 128), "gradient window"),
    Family("packed", "hopper", BF16, (128, 128), "gradient"),
    Family("packed", "hopper", FP16, (40, 64), "gradient deterministic window alibi sinks"),
    Family("dense", "hopper", BF16, (24, 56), "gradient dropout window"),
    Family("packed", "hopper", BF16, (128, 128), "gradient dropout"),
    Family("dense", "hopper", FP16, (256, 256), "gradient dropout softcap"),
    Family("dense", "hopper", BF16, (128, 128), "gradient mask"),
    Family("dense", "hopper", BF16, (128, 128), "gradient bias"),
    Family("dense", "hopper", BF16, (64, 64), "gradient window mask bias"),
    Family("dense", "hopper", FP16, (192, 128), "gradient dropout mask bias by-key"),
    Family("packed", "hopper", BF16, (128, 128), "gradient chunk"),
    Family("dense", "hopper", BF16, (64, 64), "gradient window chunk"),
    Family("cached", "hopper", BF16, (128, 128), "packed append chunk", page_size=16),
    Family("cached", "triton", BF16, (64, 64), "few append window chunk padding"),
    Family("dense", "triton", BF16, (64, 64), "gradient window"),
    Family("dense", "triton", FP32, (24, 40), "gradient window softcap alibi sinks"),
    Family("packed", "triton", BF16, (128, 128), "gradient window chunk softcap alibi sinks dropout"),
    Family("sdpa", None, BF16, (64, 64), "gradient"),
    Family("sdpa", None, BF16, (64, 64), "mask"),
    Family("dense", "hopper", FP16, (64, 64), "window softcap"),
    Family("dense", "hopper", FP16, (64, 64), "window softcap alibi sinks"),
    Family("dense", "triton", BF16, (64, 64), "window mask bias by-key"),
    Family("dense", "triton", FP16, (30, 7), "gradient unaligned mask bias dropout"),
    Family("cached", "triton", FP32, (20, 12), "few unaligned append rotary interleaved rows padding", page_size=3),
    Family("dense", "triton", BF16, (320, 512), "window"),
    Family("dense", "triton", BF16, (64, 64), "few window"),
    Family("cached", "hopper", BF16, (64, 64), "append rows padding"),
    Family("cached", "hopper", BF16, (128, 128), "packed append rotary window", page_size=16),
    Family("cached", "hopper", FP16, (96, 96), "softcap alibi sinks", page_size=256),
    Family("cached", "triton", BF16, (128, 128), "few append rotary window", page_size=16),
    Family("cached", "triton", BF16, (64, 64), "few append fp8 window softcap alibi sinks"),
    Family("cached", "triton", FP16, (64, 64), "packed append window padding", page_size=1),
    Family("cached", "triton", BF16, (576, 512), "few latent append", page_size=64),
    Family("cached", "triton", BF16, (576, 512), "packed latent fp8 token-scales window", page_size=16),
    Family("cached", "triton", FP16, (528, 64), "few fp8 sinks"),
    Family("cached", "triton", FP16, (128, 128), "few fp8 token-scales padding"),
    Family("cached", "triton", BF16, (576, 512), "packed latent indices fp8", page_size=64),
    Family("cached", "triton", FP16, (64, 64), "indices append window chunk alibi sinks padding rows"),
    Family("cached", "triton", BF16, (128, 128), "tree append rotary window alibi", page_size=16),
    Family("cached", "triton", FP16, (64, 64), "tree chunk padding sinks"),
    Family("cached", "hopper", BF16, (128, 128), "packed", page_size=1),
    Family("cached", "hopper", FP16, (64, 64), "packed append window softcap alibi sinks padding", page_size=5),
    Family("cached", "hopper", BF16, (192, 128), "few rows"),
    Family("cached", "hopper", BF16, (256, 256), "packed window", page_size=16),
    Family("cached", "hopper", BF16, (128, 128), "packed append fp8", page_size=16),
    Family("cached", "hopper", FP16, (64, 64), "fp8 window sinks padding"),
    Family("cached", "hopper", BF16, (256, 256), "fp8 softcap", page_size=64),
    Family("cached", "hopper", BF16, (128, 128), "packed fp8 token-scales", page_size=16),
    Family("cached", "hopper", BF16, (128, 128), "tree append rotary window alibi", page_size=16),
    Family("cached", "hopper", FP16, (80, 80), "tree chunk padding sinks"),
    Family("cached", "hopper", BF16, (576, 512), "few latent append", page_size=64),
    Family("cached", "hopper", FP16, (544, 512), "packed latent window softcap sinks padding", page_size=3),
    Family("cached", "hopper", BF16, (576, 512), "latent tree fp8", page_size=16),
    Family("cached", "hopper", BF16, (576, 512), "packed latent indices fp8", page_size=64),
    Family("cached", "hopper", FP16, (576, 512), "latent indices append window chunk sinks padding rows"),
    Family("dense", "hopper", BF16, (576, 512), "gradient latent indices"),
    Family("dense", "triton", BF16, (576, 512), "gradient latent indices"),
    Family("dense", "triton", FP16, (80, 64), "gradient indices window softcap alibi sinks"),
    Family("fp8", "hopper", BF16, (128, 128)),
    Family("fp8", "hopper", FP16, (64, 64), "e5m2 wide-values window softcap sinks"),
    Family("fp8", "triton", BF16, (128, 128), "window"),
    Family("fp8_fast", "hopper", BF16, (64, 64)),
    Family("fp8_fast", "hopper", BF16, (128, 128)),
    Family("fp8_fast", "hopper", BF16, (256, 256), "wide-values window"),
    Family("fp8_fast", "hopper", FP16, (96, 48), "e5m2 window chunk softcap alibi sinks"),
    Family("fp8_fast_cached", "hopper", BF16, (128, 128), "fp8 packed append", page_size=16),
    Family("fp8_fast_cached", "hopper", FP16, (64, 64), "fp8 rows padding window softcap sinks"),
    Family("fp8_fast_cached", "hopper", BF16, (192, 256), "fp8 chunk alibi", page_size=256),
    Family("quantize", None, BF16, (128, 128), "rotate"),
    Family("quantize", None, FP32, (50, 50), "unaligned e5m2"),
    Family("merge", None, BF16, (24, 24), "gradient"),
]


def any_family(random, call, backend):
    """For a backend that compiles nothing, where each case can have a family of its own."""
    if call.startswith("fp8_fast"):
        return _any_fast_family(random, call)
    chances = {"gradient": 0.7, "append": 0.7} | dict.fromkeys(_EXCLUDES, 0.2)
    traits = [trait for trait in TRAITS[call] if random.random() < chances.get(trait, 0.35)]
    lacking = set() if backend.takes("unaligned") else {"unaligned"}
    lacking |= set() if backend.takes("fp8 cache") else {"fp8"}
    if backend.name == "hopper":
        lacking |= {"alibi", "token-scales"} if "latent" in traits else {"indices"}
    lacking |= set() if "fp8" in set(traits) - lacking else {"token-scales"}
    lacking |= set() if call == "cached" or "indices" in traits else {"latent"}
    for trait, others in _EXCLUDES.items():
        lacking |= others if trait in set(traits) - lacking else set()
    dtypes = [FP16] + [BF16] * (not backend.simulated) + [FP32] * (call != "fp8" and backend.takes("fp32"))
    unit = 16 if call == "fp8" or "rotate" in traits else 8 if backend.name == "hopper" else 1
    dims = [-(-random.choice([2, 7, 16, 30, 64, 80, 128, 136]) // unit) * unit for _ in range(2)]
    page_size = random.choice([None, None, 1, 5, 16, 128]) if call == "cached" else None
    traits = " ".join(trait for trait in traits if trait not in lacking)
    dims = (random.choice([520, 576]), 512) if "latent" in traits else (dims[0], random.choice(dims))
    return Family(call, backend.name, random.choice(dtypes), dims, traits, page_size)


def _any_fast_family(random, call):
    """Triton's interpreter can neither append to an FP8 cache nor decode from one."""
    cached = call == "fp8_fast_cached"
    page_size = random.choice([None, 8, 48, 128]) if cached else None
    lacking = {"fp8", "append", "packed", *["padding"] * bool(page_size)}
    traits = ["fp8"] * cached + [trait for trait in TRAITS[call] if trait not in lacking and random.random() < 0.35]
    dims = tuple(random.choice([16, 64, 80, 128, 144, 256]) for _ in range(2))
    return Family(call, "hopper", FP16, dims, " ".join(traits), page_size)
