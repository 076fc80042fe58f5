"""Checks causal attention against float64 on the q, k and v that capture_activations.py saved.

    python scripts/check_activations.py activations.pt

The first table has the error of each backend's worst row beside the allowed one. The exit status is 1 if any is over.
The second has the RMSE of each way to use FP8, beside that of bfloat16 and, if it is installed, of FlashAttention-3.
The file may be up to 8 GiB, and a layer may have up to 2^32 scores: heads × tokens × tokens.
"""

import argparse
import contextlib
import functools
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewise
from tilewise._reference import reference_attention
from tilewise._tools.bench.contenders.flash_attention import import_fa3
from tilewise._tools.bench.errors import one_line
from tilewise._tools.judge import Judge
from tilewise._tools.rounding import Arithmetic
from tilewise._tools.text import printable

FORMAT_VERSION = 1
MAX_FILE_GIB = 8
# The reference holds all of a layer's scores, in float64.
MAX_SCORES = 1 << 32
BACKENDS = ("hopper", "triton", "torch")


class Layer(NamedTuple):
    number: int
    qkv: list[Tensor]
    options: dict[str, Any]


def load(path: Path, device: torch.device) -> tuple[str, list[Layer]]:
    def refusal(why: str) -> SystemExit:
        return SystemExit(printable(f"{path} {why}; run capture_activations.py again"))

    try:
        if path.stat().st_size > MAX_FILE_GIB << 30:
            raise refusal(f"is over the limit of {MAX_FILE_GIB} GiB, so it needs fewer --layers or --tokens")
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError) as error:
        raise refusal(f"cannot be read ({error.strerror})") from error
    # torch.load has no class of error for a damaged file, and its message advises running the code in it.
    except Exception as error:
        raise refusal("is empty, cut short or not a file of tensors") from error
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if not isinstance(version, int) or version != FORMAT_VERSION:
        raise refusal(f"has format version {version}, not {FORMAT_VERSION}")
    if not isinstance(saved.get("layers"), dict) or not saved["layers"] or "model" not in saved:
        raise refusal("names no model or has no layers")
    layers = []
    for number, layer in saved["layers"].items():
        if fault := fault_in(number, layer):
            raise refusal(f"has a layer {number} {fault}")
        qkv = [layer[name].to(device) for name in "qkv"]
        layers.append(Layer(number, qkv, {"causal": True, "scale": layer["scale"]}))
    return printable(str(saved["model"])), layers


def fault_in(number: Any, layer: Any) -> str | None:
    if not isinstance(number, int) or not isinstance(layer, dict) or "scale" not in layer:
        return "that is not a numbered layer with a scale"
    q, k, v = qkv = [layer.get(name) for name in "qkv"]
    # A tensor that repeats one element can claim any size.
    if not all(isinstance(x, Tensor) and x.dim() == 4 and x.numel() and x.is_contiguous() for x in qkv):
        return "whose q, k and v are not contiguous tensors of (batch, heads, tokens, dim)"
    if math.prod(q.shape[:3]) * k.shape[2] > MAX_SCORES:
        return f"with over {MAX_SCORES} scores, the limit, so it needs fewer --tokens"
    try:
        tilewise.explain(q, k, v, scale=layer["scale"])
    except (ValueError, TypeError) as error:
        return f"that attention refuses ({error})"
    return None


def usable_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise argparse.ArgumentTypeError(one_line(error)) from error


def check_backends(layer: Layer, dtype: torch.dtype) -> bool:
    qkv = [x.to(dtype) for x in layer.qkv]
    judge, arithmetic = Judge(*qkv, **layer.options), Arithmetic.of(dtype, qkv[0].device)
    passed = True
    for backend in BACKENDS:
        row = f"{layer.number:5} {str(dtype).removeprefix('torch.'):9} {backend:7}"
        try:
            tilewise.explain(*qkv, **layer.options, backend=backend)
        except ValueError as refusal:
            print(f"{row} not run: {refusal}")
            continue
        worst = judge.worst_row("out", tilewise.attention(*qkv, **layer.options, backend=backend), arithmetic)
        error, allowed = worst.error, worst.allowed
        print(f"{row} {error:9.2e} {allowed:9.2e} {'ok' if error <= allowed else 'OVER'}", flush=True)
        passed &= error <= allowed
    return passed


def scaled_by_tensor(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    quantized = []
    for name, x in zip("qkv", (q, k, v), strict=True):
        options[f"{name}_scale"] = scale = x.abs().max().float() / torch.finfo(torch.float8_e4m3fn).max
        quantized.append((x.float() / scale).to(torch.float8_e4m3fn))
    return tilewise.attention(*quantized, **options)


def scaled_by_block(q: Tensor, k: Tensor, v: Tensor, *, rotate: bool, **options: Any) -> Tensor:
    q, q_scale = tilewise.quantize_fp8(q, rotate=rotate)
    k, k_scale = tilewise.quantize_fp8(k, rotate=rotate)
    v, v_scale = tilewise.quantize_fp8(v)
    return tilewise.attention(q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, **options)


PRECISIONS: dict[str, Callable[..., Tensor]] = {
    "bfloat16": tilewise.attention,
    "FP8 per tensor": scaled_by_tensor,
    "FP8 per block": functools.partial(scaled_by_block, rotate=False),
    "block, rotated": functools.partial(scaled_by_block, rotate=True),
    'precision="fp8"': functools.partial(tilewise.attention, precision="fp8"),
}


def fast_by_head(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """From the very tensors that FlashAttention-3 gets."""
    (q, q_scale), (k, k_scale), (v, v_scale) = scaled_by_head(q, k, v)
    return tilewise.attention(
        q, k, v, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale, precision="fp8_fast", **options
    )


def flash_attention_3(q: Tensor, k: Tensor, v: Tensor, *, causal: bool, scale: float | None) -> Tensor:
    tensors, scales = zip(*scaled_by_head(q, k, v), strict=True)
    descales = dict(zip(("q_descale", "k_descale", "v_descale"), scales, strict=True))
    tokens_first = (x.transpose(1, 2).contiguous() for x in tensors)
    return import_fa3().flash_attn_func(*tokens_first, softmax_scale=scale, causal=causal, **descales).transpose(1, 2)


def scaled_by_head(q: Tensor, k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Keys and values are repeated, since FlashAttention-3 has one scale for all the queries of a group."""
    return [tilewise.quantize_fp8(x.repeat_interleave(q.shape[1] // x.shape[1], 1), per="head") for x in (q, k, v)]


def precisions_on(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    precisions = dict(PRECISIONS)
    if device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0):
        precisions['"fp8_fast"'] = functools.partial(tilewise.attention, precision="fp8_fast")
        precisions["fast, per head"] = fast_by_head
        with contextlib.suppress(ImportError):
            import_fa3()
            precisions["FA3, per head"] = flash_attention_3
    return precisions


def report_precisions(layer: Layer) -> None:
    """Measured from the saved values, so that the rounding of the inputs counts for bfloat16 as it does for FP8."""
    exact = reference_attention(*layer.qkv, **layer.options)[0]
    qkv = [x.bfloat16() for x in layer.qkv]
    errors = [attend(*qkv, **layer.options).double() - exact for attend in precisions_on(exact.device).values()]
    print(f"{layer.number:5}", *(f"{x.square().mean().sqrt():16.2e}" for x in (exact, *errors)), flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", type=usable_device, default="cuda" if torch.cuda.is_available() else "cpu")
    settings = parser.parse_args(arguments)

    model, layers = load(settings.file, settings.device)
    print(f"{model}, q of shape {tuple(layers[0].qkv[0].shape)}, on {settings.device}")
    print(f"\nLargest error\n{'layer':5} {'dtype':9} {'backend':7} {'error':>9} {'allowed':>9}")
    passed = [check_backends(layer, dtype) for layer in layers for dtype in (torch.float16, torch.bfloat16)]
    print("\nRMSE\nlayer", *(f"{name:>16}" for name in ("(output's RMS)", *precisions_on(settings.device))))
    for layer in layers:
        report_precisions(layer)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
