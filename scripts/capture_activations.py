"""Saves the q, k and v that a few layers of a pretrained model compute while it reads real text.

    python scripts/capture_activations.py activations.pt

It runs on a CPU and needs transformers and tilewise. check_activations.py reads the file, and needs only tilewise.
"""

import argparse
import io
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModel, AutoTokenizer

from tilewise._tools import files
from tilewise._tools.bench.errors import UserError

FORMAT_VERSION = 1
MAX_TEXT_MIB = 16


def capture(model_name: str, text: str, tokens: int, layers: list[int]) -> dict[int, dict[str, Any]]:
    """For each layer, the scale and q, k and v after any rotary embedding: (1, heads, tokens, dim), in float16."""
    captured = {}
    sdpa = AttentionInterface()["sdpa"]

    def record(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *rest: Any, **options: Any) -> Any:
        if module.layer_idx in layers:
            tensors = {name: x.half().contiguous() for name, x in zip("qkv", (q, k, v), strict=True)}
            captured[module.layer_idx] = {**tensors, "scale": options.get("scaling")}
        return sdpa(module, q, k, v, *rest, **options)

    AttentionInterface.register("record", record)
    ids = AutoTokenizer.from_pretrained(model_name)(text, truncation=True, max_length=tokens, return_tensors="pt")
    if ids.input_ids.shape[1] < tokens:
        raise SystemExit(f"the text has only {ids.input_ids.shape[1]} tokens; give a longer one, or lower --tokens")
    model = AutoModel.from_pretrained(model_name, attn_implementation="record", dtype=torch.float32)
    if missing := [layer for layer in layers if not 0 <= layer < model.config.num_hidden_layers]:
        raise SystemExit(f"--layers holds {missing}, but the model has 0 to {model.config.num_hidden_layers - 1}")
    with torch.no_grad():
        model(ids.input_ids, use_cache=False)
    return captured


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a causal language model")
    parser.add_argument(
        "--text",
        type=Path,
        help=f"UTF-8, up to {MAX_TEXT_MIB} MiB; by default, a chapter of Python's language reference",
    )
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 10, 20, 29])
    settings = parser.parse_args(arguments)

    try:
        files.check_writable(settings.out)
        text = files.read(settings.text, MAX_TEXT_MIB).decode("utf-8-sig") if settings.text else topics["execmodel"]
        layers = capture(settings.model, text, settings.tokens, settings.layers)
        saved = io.BytesIO()
        torch.save({"format_version": FORMAT_VERSION, "model": settings.model, "layers": layers}, saved)
        files.write(settings.out, saved.getvalue())
    except UnicodeDecodeError as error:
        raise SystemExit(f"{settings.text} is not UTF-8 at byte {error.start}; save it as that") from error
    except UserError as error:
        raise SystemExit(str(error)) from error
    print(f"saved layers {list(layers)} to {settings.out}: {saved.tell() / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
