"""Checks causal attention against float64 on the q, k and v that capture_activations.py saved.

    python scripts/check_activations.py activations.pt

The first table has each backend's largest error beside the allowed one, and the exit status is 1 if any is over.
The second has the RMSE of each way to use FP8, beside that of bfloat16.
"""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tilewise
from tilewise._reference import allowed_error, largest_error, reference_attention

FORMAT_VERSION = 1
BACKENDS = ("hopper", "triton", "torch")


class Layer(NamedTuple):
    number: int
    qkv: list[Tensor]
    options: dict[str, Any]


def load(path: Path, device: torch.device) -> tuple[str, list[Layer]]:
    saved = torch.load(path, map_location=device, weights_only=True)
    version = saved.get("format_version") if isinstance(saved, dict) else None
    if version != FORMAT_VERSION:
        raise SystemExit(f"{path} has format version {version}, not {FORMAT_VERSION}; run capture_activations.py again")
    layers = [
        Layer(number, [layer[name] for name in "qkv"], {"causal": True, "scale": layer["scale"]})
        for number, layer in saved["layers"].items()
    ]
    return saved["model"], layers


def check_backends(layer: Layer, dtype: torch.dtype) -> bool:
    qkv = [x.to(dtype) for x in layer.qkv]
    exact = reference_attention(*qkv, **layer.options)[0]
    allowed = allowed_error(exact, reference_attention(*qkv, **layer.options, dtype=dtype)[0])
    passed = True
    for backend in BACKENDS:
        row = f"{layer.number:5} {str(dtype).removeprefix('torch.'):9} {backend:7}"
        try:
            tilewise.explain(*qkv, **layer.options, backend=backend)
        except ValueError as refusal:
            print(f"{row} not run: {refusal}")
            continue
        error = largest_error(tilewise.attention(*qkv, **layer.options, backend=backend), exact)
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


def report_precisions(layer: Layer) -> None:
    """Measured from the saved values, so that the rounding of the inputs counts for bfloat16 as it does for FP8."""
    exact = reference_attention(*layer.qkv, **layer.options)[0]
    qkv = [x.bfloat16() for x in layer.qkv]
    errors = [attend(*qkv, **layer.options).double() - exact for attend in PRECISIONS.values()]
    print(f"{layer.number:5}", *(f"{x.square().mean().sqrt():16.2e}" for x in (exact, *errors)), flush=True)


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    settings = parser.parse_args(arguments)

    model, layers = load(settings.file, settings.device)
    print(f"{model}, q of shape {tuple(layers[0].qkv[0].shape)}, on {settings.device}")
    print(f"\nLargest error\n{'layer':5} {'dtype':9} {'backend':7} {'error':>9} {'allowed':>9}")
    passed = [check_backends(layer, dtype) for layer in layers for dtype in (torch.float16, torch.bfloat16)]
    print("\nRMSE\nlayer", *(f"{name:>16}" for name in ("(output's RMS)", *PRECISIONS)))
    for layer in layers:
        report_precisions(layer)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
