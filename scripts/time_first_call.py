"""Times the first attention call of a new process, with an empty compile cache and then with a filled one.

    python scripts/time_first_call.py
    python scripts/time_first_call.py --flex
    python scripts/time_first_call.py --generate

The time runs from importing tilewise to having the result. Importing torch and starting the device are left out.
With --generate, so are importing transformers and making the model: two random Llama layers with 32/8 heads, which add
32 tokens to a prompt of 512. The same is then timed with attn_implementation="sdpa", which compiles nothing.
Where Python has no cached bytecode and may write none, as with PYTHONDONTWRITEBYTECODE, the imports take longer.
"""

import argparse
import importlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor


def causal(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q >= k


def first_call(dim: int, flex: bool) -> tuple[float, str]:
    """The seconds that it took, and a few words on what ran."""
    device, length = ("cuda", 4096) if torch.cuda.is_available() else ("cpu", 64)
    q, k, v = torch.randn(3, 2, 16, length, dim, dtype=torch.bfloat16, device=device)
    q.cpu()
    start = time.perf_counter()
    tilewise = importlib.import_module("tilewise")
    if flex:
        block_mask = tilewise.create_block_mask(causal, None, None, length, length, device)
        block_mask.kv_num_blocks.cpu()
        masked = time.perf_counter() - start
        tilewise.flex_attention(q, k, v, block_mask=block_mask)[0, 0, 0, 0].item()
        return time.perf_counter() - start, f"for flex_attention, of which {masked:.2f} s until its block mask was made"
    tilewise.attention(q, k, v, causal=True)[0, 0, 0, 0].item()
    return time.perf_counter() - start, f"on the {tilewise.explain(q, k, v, causal=True).backend} backend"


def first_generate(dim: int, implementation: str) -> tuple[float, str]:
    from transformers import LlamaConfig, LlamaForCausalLM

    device, width, length = ("cuda", 32 * dim, 512) if torch.cuda.is_available() else ("cpu", 64, 32)
    sizes = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": 2, "head_dim": dim}
    config = LlamaConfig(num_attention_heads=32, num_key_value_heads=8, eos_token_id=None, **sizes)
    with torch.device(device):
        model, prompt = LlamaForCausalLM(config).bfloat16().eval(), torch.randint(config.vocab_size, (1, length))
    prompt.cpu()
    start = time.perf_counter()
    if implementation == "tilewise":
        importlib.import_module("tilewise.compat.transformers")
    model.set_attn_implementation(implementation)
    model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=32, do_sample=False).cpu()
    return time.perf_counter() - start, f"for generate with attn_implementation={implementation!r}"


def report(label: str, measure: Callable[..., tuple[float, str]], *arguments: object) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        seconds, what = process.submit(measure, *arguments).result()
    print(f"{label}: {seconds:.2f} s {what}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dim", type=int, default=128, help="the head dim")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--flex", action="store_true", help="time create_block_mask and flex_attention instead")
    instead.add_argument("--generate", action="store_true", help="time the first generate of a Llama instead")
    arguments = parser.parse_args()
    measure, variant = (first_generate, "tilewise") if arguments.generate else (first_call, arguments.flex)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        for state in ("cold", "warm"):
            report(f"{state} cache", measure, arguments.dim, variant)
    if arguments.generate:
        report("to compare", first_generate, arguments.dim, "sdpa")


if __name__ == "__main__":
    main()
