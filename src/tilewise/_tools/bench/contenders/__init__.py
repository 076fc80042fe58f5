"""Who can run a workload, and which of them a run asks for."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch.nn.attention import SDPBackend

from tilewise._tools.bench.contenders import (
    cudnn_dense,
    cudnn_flex,
    flash_attention,
    flash_mla,
    flex,
    ours,
    pytorch,
    vllm,
)
from tilewise._tools.bench.contenders.call import Call, refuse_if
from tilewise._tools.bench.errors import UserError, one_line
from tilewise._tools.bench.inputs import Inputs
from tilewise._tools.bench.user_function import load_function

OURS = "tilewise"


@dataclass(frozen=True)
class Contender:
    """Only a peer counts towards a ratio, and only a peer may be wrong without failing the run.

    `compiles` says that it builds kernels on first use, and keeps them on disk. `serves` says that it may be given
    pages, a tree, indices or a latent cache.
    """

    name: str
    label: str
    prepare: Callable[[Inputs], Call]
    peer: bool = False
    needs_gpu: bool = False
    load: Callable[[], object] | None = None
    compiles: bool = False
    serves: bool = False

    def call_on(self, inputs: Inputs) -> Call:
        refuse_if(inputs.workload.serves and not self.serves, "it is given no pages, tree, indices or latent cache")
        return self.prepare(inputs)


def _variant(name: str, label: str, prepare: Callable[..., Call], **options: object) -> Contender:
    prepare, forced = functools.partial(prepare, **options), "backend" in options
    return Contender(f"{OURS}-{name}", f"{OURS}, {label}", prepare, needs_gpu=forced, compiles=True, serves=forced)


def _serving_peer(name: str, label: str, prepare: Callable[[Inputs], Call], load: Callable[[], object]) -> Contender:
    return Contender(name, label, prepare, peer=True, needs_gpu=True, load=load, serves=True)


def _cute_peer(name: str, label: str, prepare: Callable[[Inputs], Call], load: Callable[[], object]) -> Contender:
    return Contender(name, label, prepare, peer=True, needs_gpu=True, load=load, compiles=True)


def _sdpa_backend(name: str, label: str, backend: SDPBackend) -> Contender:
    return Contender(name, label, functools.partial(pytorch.sdpa, backend=backend), peer=True, needs_gpu=True)


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(OURS, OURS, ours.default, compiles=True, serves=True),
        Contender(f"{OURS}-scheduled", f"{OURS}, shared schedule", ours.scheduled, compiles=True, serves=True),
        _variant("triton", "portable kernel", ours.default, backend="triton"),
        _variant("deterministic", "deterministic", ours.default, deterministic=True),
        _variant("paged", "pages of 16", ours.paged, page_size=16),
        _variant("paged-256", "pages of 256", ours.paged, page_size=256),
        _variant("fp8-cache", "FP8 cache", ours.fp8_cache),
        _variant("dense", "no cache", ours.unquantized),
        Contender(
            f"{OURS}-fp8-fast",
            f"{OURS}, both products in FP8",
            ours.fp8_fast,
            needs_gpu=True,
            compiles=True,
            serves=True,
        ),
        _variant("quantize", "with quantising", ours.quantizing),
        _variant("bf16", "bf16", ours.unquantized),
        _variant("causal", "built-in causal", ours.built_in_causal),
        _variant("mask", "dense mask", ours.mask_as_tensor),
        Contender("fa3", "FlashAttention-3", flash_attention.fa3, True, True, flash_attention.import_fa3),
        _serving_peer("vllm-fa3", "vLLM's FA3", vllm.fa3, vllm.import_fa3),
        _serving_peer("vllm-fa3-scheduled", "vLLM's FA3, scheduled ahead", vllm.fa3_scheduled_ahead, vllm.import_fa3),
        _serving_peer("flashmla", "FlashMLA", flash_mla.flash_mla, flash_mla.import_flash_mla),
        _cute_peer("fa4", "FlashAttention-4", flash_attention.fa4, flash_attention.import_fa4),
        _sdpa_backend("cudnn", "cuDNN", SDPBackend.CUDNN_ATTENTION),
        _cute_peer("cudnn-cute", "cuDNN CuTe", cudnn_dense.dense, cudnn_dense.import_front_end),
        Contender("flex", "FlexAttention", flex.on_triton, peer=True, needs_gpu=True, compiles=True),
        _cute_peer("flex-fa4", "FlexAttention on FA4", flex.on_fa4, flash_attention.import_fa4),
        _cute_peer("cudnn-flex", "cuDNN Flex", cudnn_flex.flex, cudnn_flex.import_flex),
        _sdpa_backend("flash", "SDPA flash", SDPBackend.FLASH_ATTENTION),
        _sdpa_backend("efficient", "SDPA efficient", SDPBackend.EFFICIENT_ATTENTION),
        Contender("sdpa", "SDPA", pytorch.sdpa, peer=True),
        Contender("textbook", "textbook PyTorch", pytorch.textbook, peer=True),
    )
}


def label(name: str) -> str:
    return CONTENDERS[name].label if name in CONTENDERS else name


def in_order(names: Sequence[str]) -> list[str]:
    """Without repeats, and in the same order in every table and plot."""
    return [name for name in CONTENDERS if name in names] + sorted(set(names) - set(CONTENDERS))


class Selection:
    """What `--contenders` asks for: plain names replace a case's peers, `+name` adds, and `-name` takes away."""

    def __init__(self, words: Sequence[str], on_gpu: bool) -> None:
        self.absent: dict[str, str] = {}
        self._on_gpu = on_gpu
        self._known = dict(CONTENDERS)
        for word in words:
            name = word.lstrip("+-")
            if ":" in name:
                self._known[name] = _from_user(name)
            elif name not in CONTENDERS:
                raise UserError(
                    f"there is no contender named {name!r}; use {', '.join(CONTENDERS)}, or module:function"
                )
        self._removed = {word[1:] for word in words if word.startswith("-")}
        self._added = [word.lstrip("+") for word in words if not word.startswith("-")]
        self._replaces_peers = any(word in CONTENDERS for word in words)
        if OURS in self._removed:
            raise UserError(f"every ratio is taken from {OURS}, so it cannot be left out")

    def of(self, rivals: Sequence[str]) -> list[Contender]:
        if not self._on_gpu:
            rivals = [*(name for name in rivals if not CONTENDERS[name].needs_gpu), "sdpa"]
        kept = [name for name in rivals if not (self._replaces_peers and CONTENDERS[name].peer)]
        names = [name for name in in_order([OURS, *kept, *self._added]) if name not in self._removed]
        return [self._known[name] for name in names if self._is_present(self._known[name])]

    def _is_present(self, contender: Contender) -> bool:
        if contender.needs_gpu and not self._on_gpu:
            self.absent[contender.name] = "it needs a GPU"
        elif contender.load is not None and contender.name not in self.absent:
            try:
                contender.load()
            except Exception as error:
                self.absent[contender.name] = f"it cannot be imported ({one_line(error)})"
        return contender.name not in self.absent


def _from_user(target: str) -> Contender:
    function = load_function(target)

    def prepare(inputs: Inputs) -> Call:
        workload = inputs.workload
        special = workload.lengths or workload.option or workload.window is not None or workload.dtype == "fp8"
        refuse_if(special or workload.pattern, "a user's function gets only q, k, v and causal")
        return Call(functools.partial(function, causal=workload.hides_future), (inputs.q, inputs.k, inputs.v))

    return Contender(target, target, prepare)
