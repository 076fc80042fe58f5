"""Times a Llama-shaped model with attn_implementation="tilewise" beside "sdpa": prefill, training and generate.

The weights are random, in bfloat16, and the layers have the shape of Llama 3 8B's. One model serves both
implementations, which take turns. The exit status is 1 if their logits differ by more than rounding explains.

    python examples/time_llama.py
    python examples/time_llama.py --tokens 64 --heads 4 --layers 1 --new-tokens 4 --rounds 1    # for a CPU
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel

import tilewise.compat.transformers  # noqa: F401

IMPLEMENTATIONS = ("tilewise", "sdpa")
HEAD_DIM, GROUP = 128, 4
ALLOWED_DIFFERENCE = 0.1


def random_llama(settings: argparse.Namespace) -> PreTrainedModel:
    width = settings.heads * HEAD_DIM
    config = LlamaConfig(
        vocab_size=8 * width,
        hidden_size=width,
        intermediate_size=width * 7 // 2,
        num_hidden_layers=settings.layers,
        num_attention_heads=settings.heads,
        num_key_value_heads=settings.heads // GROUP,
        max_position_embeddings=settings.tokens + settings.new_tokens,
        eos_token_id=None,
    )
    with settings.device:
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def workloads(model: PreTrainedModel, tokens: Tensor, new_tokens: int) -> dict[str, Callable[[], Tensor]]:
    # With a rate of 0 the update costs the same, and every round sees the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}

    @torch.no_grad()
    def prefill() -> Tensor:
        return model.eval()(**inputs, logits_to_keep=1).logits

    def train() -> Tensor:
        loss = model.train()(**inputs, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def generate() -> Tensor:
        return model.eval().generate(**inputs, max_new_tokens=new_tokens, do_sample=False)

    return {"prefill": prefill, "training step": train, f"generate {new_tokens}": generate}


def seconds(work: Callable[[], Tensor], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def compare_times(model: PreTrainedModel, name: str, work: Callable[[], Tensor], rounds: int) -> None:
    times: dict[str, list[float]] = {implementation: [] for implementation in IMPLEMENTATIONS}
    for turn in range(rounds + 1):
        for implementation in IMPLEMENTATIONS[:: -1 if turn % 2 else 1]:
            model.set_attn_implementation(implementation)
            times[implementation].append(seconds(work, model.device))
    # The first round compiles kernels, so it is left out.
    ours, theirs = (times[implementation][1:] for implementation in IMPLEMENTATIONS)
    ratios = [their_time / our_time for our_time, their_time in zip(ours, theirs, strict=True)]
    print(
        f"{name:14} {statistics.median(ours) * 1e3:11.2f} {statistics.median(theirs) * 1e3:9.2f} "
        f"{statistics.median(ratios):8.3f}x  ({min(ratios):.3f} to {max(ratios):.3f})",
        flush=True,
    )


def logit_difference(model: PreTrainedModel, prefill: Callable[[], Tensor]) -> float:
    logits = []
    for implementation in IMPLEMENTATIONS:
        model.set_attn_implementation(implementation)
        logits.append(prefill().float())
    return ((logits[0] - logits[1]).norm() / logits[1].norm()).item()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=32, help=f"a multiple of {GROUP}")
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    settings = parser.parse_args(arguments)
    if settings.heads < GROUP or settings.heads % GROUP or settings.rounds < 1:
        parser.error(f"--heads must be a multiple of {GROUP}, and --rounds at least 1")

    torch.manual_seed(0)
    model = random_llama(settings)
    tokens = torch.randint(model.config.vocab_size, (1, settings.tokens), device=settings.device)
    named = workloads(model, tokens, settings.new_tokens)
    print(
        f"{settings.layers} layers, {settings.heads}/{settings.heads // GROUP} heads of {HEAD_DIM}, "
        f"{settings.tokens} tokens, on {torch.cuda.get_device_name(model.device) if tokens.is_cuda else model.device}"
    )
    difference = logit_difference(model, named["prefill"])
    print(f"the logits differ by {difference:.2%} of their norm, allowed {ALLOWED_DIFFERENCE:.0%}")
    print(f"{'median of ' + str(settings.rounds):14} {'tilewise ms':>11} {'sdpa ms':>9} {'speed-up':>9}", flush=True)
    for name, work in named.items():
        compare_times(model, name, work, settings.rounds)
    return 0 if difference <= ALLOWED_DIFFERENCE else 1


if __name__ == "__main__":
    sys.exit(main())
