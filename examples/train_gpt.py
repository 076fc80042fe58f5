"""Trains one small GPT twice, with tilewise and with torch's SDPA, and compares loss curves and step times.

The two runs start from the same weights and read the same batches: bytes of Python's own standard library.
The exit status is 1 if the curves differ.

    python examples/train_gpt.py
    python examples/train_gpt.py --steps 40 --context 64 --layers 1 --heads 1    # small enough for a CPU
"""

import argparse
import functools
import statistics
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import tilewise

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

ATTENTIONS: dict[str, Attention] = {
    "tilewise": functools.partial(tilewise.attention, causal=True),
    "sdpa": functools.partial(functional.scaled_dot_product_attention, is_causal=True),
}
HEAD_DIM = 64
BYTE_VALUES = 256
CURVE_POINTS = 10
# Rounding alone makes two bf16 runs drift apart, so they cannot be asked for the same digits.
ALLOWED_GAP = 0.02


class Block(nn.Module):
    def __init__(self, width: int, attention: Attention) -> None:
        super().__init__()
        self.attention = attention
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.from_heads = nn.Linear(width, width, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (3, -1, HEAD_DIM)).unbind(2)
        q, k = (part * cos + part.roll(HEAD_DIM // 2, 3) * signed_sin for part in (q, k))
        heads = self.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        x = x + self.from_heads(heads.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    """Positions are rotary, with which attention starts to lower the loss within the first hundred steps."""

    def __init__(self, layers: int, heads: int, context: int, attention: Attention) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.embedding = nn.Embedding(BYTE_VALUES, width)
        self.blocks = nn.ModuleList(Block(width, attention) for _ in range(layers))
        self.to_logits = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))
        angles = torch.arange(context)[:, None, None] * 10000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        self.cos = nn.Buffer(torch.cat([angles.cos(), angles.cos()], 2).bfloat16())
        self.signed_sin = nn.Buffer(torch.cat([-angles.sin(), angles.sin()], 2).bfloat16())

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, self.cos, self.signed_sin)
        return self.to_logits(x)


class Run:
    """One model in training, with the loss and the time of each step so far."""

    def __init__(self, attention: Attention, settings: argparse.Namespace, device: torch.device) -> None:
        torch.manual_seed(0)
        self.model = GPT(settings.layers, settings.heads, settings.context, attention).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), settings.learning_rate, (0.9, 0.95), fused=True)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min(10 * (step + 1) / settings.steps, 1 - step / settings.steps)
        )
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, batch: Tensor) -> None:
        start = time.perf_counter()
        with torch.autocast(batch.device.type, torch.bfloat16):
            loss = functional.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        # Reading the loss waits for the GPU, so the clock covers the whole step.
        self.losses.append(loss.item())
        self.seconds.append(time.perf_counter() - start)

    def curve(self) -> Tensor:
        return torch.stack([part.mean() for part in torch.tensor(self.losses).tensor_split(CURVE_POINTS)])


def standard_library_bytes() -> Tensor:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return torch.frombuffer(bytearray(b"".join(file.read_bytes() for file in files)), dtype=torch.uint8)


def report(ours: Run, theirs: Run) -> bool:
    """Prints both runs, and says whether their curves agree."""
    gaps = (ours.curve() / theirs.curve() - 1).abs()
    print(f"{'steps':>9} {'tilewise':>9} {'sdpa':>9} {'gap':>7}")
    spans = torch.arange(1, len(ours.losses) + 1).tensor_split(CURVE_POINTS)
    for span, our_loss, their_loss, gap in zip(spans, ours.curve(), theirs.curve(), gaps, strict=True):
        print(f"{f'{span[0]}-{span[-1]}':>9} {our_loss:9.4f} {their_loss:9.4f} {gap:7.2%}")
    our_time, their_time = statistics.median(ours.seconds), statistics.median(theirs.seconds)
    print(f"median step: tilewise {our_time * 1e3:.2f} ms, sdpa {their_time * 1e3:.2f} ms")
    agree = bool((gaps <= ALLOWED_GAP).all())
    print(f"the curves {'agree' if agree else 'DIFFER'}: largest gap {gaps.max():.2%}, allowed {ALLOWED_GAP:.0%}")
    return agree


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    settings = parser.parse_args(arguments)
    if settings.steps < CURVE_POINTS:
        parser.error(f"--steps must be at least {CURVE_POINTS}")

    windows = standard_library_bytes().to(settings.device).unfold(0, settings.context + 1, 1)
    runs = {name: Run(attention, settings, settings.device) for name, attention in ATTENTIONS.items()}
    print(
        f"{settings.layers} layers, {settings.heads} heads of {HEAD_DIM}, "
        f"batches of {settings.batch} x {settings.context} bytes, on {settings.device}",
        flush=True,
    )
    for starts in torch.randint(len(windows), (settings.steps, settings.batch)).to(settings.device):
        batch = windows[starts].long()
        # Taking turns gives both runs the same clock speed and temperature.
        for run in runs.values():
            run.step(batch)
    return 0 if report(runs["tilewise"], runs["sdpa"]) else 1


if __name__ == "__main__":
    sys.exit(main())
