"""Times eager work beside torch's SDPA, with no CUDA graph to hide the host's share.

    python scripts/time_eager.py
    python scripts/time_eager.py vit swin --batches 32,256

`cross` is one call of 4096 queries on 77 keys, in 8 x 10 heads of 64. `vit` and `swin` are training steps of
transformers' ViT-B/16 and Swin-T, inside `replace_sdpa` and outside it. They have random weights, images of 224 pixels,
bfloat16 autocast and fused AdamW. In a small batch the host sets their pace, and in a large one the GPU.

The two sides take turns on the same tensors, and the speed-up is taken within each round. The exit status is 1 if their
results differ by more than rounding explains.
"""

import argparse
import contextlib
import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import tilewise
from tilewise._tools.bench.timing import interleave

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ALLOWED_DIFFERENCE = 0.1
CALLS_PER_TURN, STEPS_PER_TURN = 200, 3


class Side(NamedTuple):
    """`result` does the work too, and gives what the two sides should agree on."""

    work: Callable[[], object]
    result: Callable[[], Tensor]
    context: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def cross_attention(batch: int) -> tuple[Side, Side]:
    q, k, v = (torch.randn(batch, n, 10, 64, device=DEVICE).bfloat16().transpose(1, 2) for n in (4096, 77, 77))

    def ours() -> Tensor:
        return tilewise.scaled_dot_product_attention(q, k, v)

    def theirs() -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    return Side(ours, ours), Side(theirs, theirs)


def training(name: str, batch: int) -> tuple[Side, Side]:
    import transformers

    config = transformers.AutoConfig.for_model(name, num_labels=1000)
    with DEVICE:
        model = transformers.AutoModelForImageClassification.from_config(config, attn_implementation="sdpa").train()
        images, labels = torch.randn(batch, 3, 224, 224), torch.randint(1000, (batch,))
    # With a rate of 0 the update costs the same, and every round sees the same weights.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(images, labels=labels).loss
        loss.backward()
        optimizer.step()

    def gradients() -> Tensor:
        # Swin drops paths at random.
        torch.manual_seed(0)
        step()
        return torch.cat([weight.grad.flatten() for weight in model.parameters()])

    return Side(step, gradients, tilewise.replace_sdpa), Side(step, gradients)


def difference(sides: tuple[Side, Side]) -> float:
    results = []
    for side in sides:
        with side.context():
            results.append(side.result().float())
    return ((results[0] - results[1]).norm() / results[1].norm()).item()


def milliseconds(side: Side, repeats: int) -> float:
    synchronize = torch.get_device_module(DEVICE).synchronize
    with side.context():
        side.work()
        synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            side.work()
        synchronize()
        return (time.perf_counter() - start) * 1e3 / repeats


def compare_times(sides: tuple[Side, Side], repeats: int, rounds: int) -> str:
    names = ("ours", "theirs")
    timers = {name: functools.partial(milliseconds, side, repeats) for name, side in zip(names, sides, strict=True)}
    turns = [interleave(timers, rounds=1, rest_s=0, first=turn) for turn in range(rounds)]
    ours, theirs = ([turn[name] for turn in turns] for name in names)
    ratios = [their_time / our_time for our_time, their_time in zip(ours, theirs, strict=True)]
    return (
        f"tilewise {statistics.median(ours):.4g} ms, SDPA {statistics.median(theirs):.4g} ms, "
        f"speed-up {statistics.median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
    )


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def main() -> int:
    names = ["cross", "vit", "swin"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=names, help=f"any of {', '.join(names)}; all by default")
    parser.add_argument("--batches", type=counts, default=[64, 128], help="the images in a training step")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    if not set(arguments.workloads) <= set(names) or min(*arguments.batches, arguments.rounds) < 1:
        parser.error(f"the workloads are {', '.join(names)}, and --batches and --rounds must be at least 1")

    print(f"on {torch.cuda.get_device_name() if DEVICE.type == 'cuda' else 'the CPU'}, medians of {arguments.rounds}")
    agree = True
    for name in arguments.workloads:
        for batch in [8] if name == "cross" else arguments.batches:
            torch.manual_seed(0)
            sides = cross_attention(batch) if name == "cross" else training(name, batch)
            apart = difference(sides)
            agree &= apart <= ALLOWED_DIFFERENCE
            times = compare_times(sides, CALLS_PER_TURN if name == "cross" else STEPS_PER_TURN, arguments.rounds)
            print(f"{name}, batch {batch}: {times}; the results differ by {apart:.2%} of their norm", flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
