"""Tokens a second of vLLM's engine with tilewise and with FLASH_ATTN, on Llama-3-8B's layers with random weights.

Each backend has a process of its own. They load side by side on one GPU, and then take turns to be timed.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple


class Load(NamedTuple):
    """Prompts have from a quarter of `longest` tokens to all of them."""

    requests: int
    longest: int
    new_tokens: int


BACKENDS = ("TILEWISE", "FLASH_ATTN")
LOADS = {"chat": Load(128, 2048, 256), "long prompts": Load(16, 32768, 128), "one user": Load(1, 8192, 256)}
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 32000,
    "max_position_embeddings": 65536,
    "dtype": "bfloat16",
}


def serve(backend: str, model: str, block_size: int | None, pipe: Connection) -> None:
    """Answers each load with its tokens a second, prompts included."""
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ |= {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_LOGGING_LEVEL": "WARNING"}
    from vllm import LLM, SamplingParams

    engine = LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend=backend,
        block_size=block_size,
        max_model_len=40000,
        max_num_seqs=128,
        kv_cache_memory_bytes=14 << 30,
        gpu_memory_utilization=0.3,
        enable_prefix_caching=False,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
    )
    while True:
        load, draw = pipe.recv(), random.Random(0)
        lengths = [draw.randint(load.longest // 4, load.longest) for _ in range(load.requests)]
        prompts = [{"prompt_token_ids": draw.choices(range(32000), k=length)} for length in lengths]
        greedy = SamplingParams(temperature=0, max_tokens=load.new_tokens, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        engine.generate(prompts, greedy, use_tqdm=False)
        pipe.send((sum(lengths) + load.requests * load.new_tokens) / (time.perf_counter() - start))


def race(pipes: dict[str, Connection], load: Load, rounds: int) -> dict[str, float]:
    """Each backend's median, after a round to warm up. The order is reversed in every other round."""
    rates: dict[str, list[float]] = {backend: [] for backend in BACKENDS}
    for number in range(rounds + 1):
        for backend in BACKENDS[:: -1 if number % 2 else 1]:
            pipes[backend].send(load)
            rates[backend].append(pipes[backend].recv())
    return {backend: statistics.median(seen[1:]) for backend, seen in rates.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, choices=range(1, 10))
    parser.add_argument("--block-size", type=int, help="of both backends; by default each has its own")
    asked, context, pipes = parser.parse_args(), multiprocessing.get_context("spawn"), {}
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(LLAMA))
        for backend in BACKENDS:
            pipes[backend], far_end = context.Pipe()
            context.Process(target=serve, args=(backend, model, asked.block_size, far_end)).start()
            far_end.close()
        try:
            for name, load in LOADS.items():
                ours, theirs = race(pipes, load, asked.rounds).values()
                print(f"{name}: {ours:,.0f} tokens a second against {theirs:,.0f}, {ours / theirs:.3f}x", flush=True)
        finally:
            for process in context.active_children():
                process.kill()


if __name__ == "__main__":
    main()
