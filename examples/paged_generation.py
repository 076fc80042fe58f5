"""Generates from a paged cache under one CUDA graph, and checks each step against full recomputation.

Prompts of different lengths are packed into one prefill call. After that, every token comes from replaying one
graph: lengths and the block table live on the GPU, so the sequences grow and gain pages with no new capture.
On a CPU the same step runs without a graph. The exit status is 1 if a token or a logit differs.

    python examples/paged_generation.py
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import tilewise

# Takes a layer's index and its q, k and v, each (..., heads, dim), and returns the shape of q.
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]

VOCABULARY, LAYERS, HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 512, 2, 4, 2, 64, 16
WIDTH = HEADS * HEAD_DIM
ALLOWED_DIFFERENCE = 1e-3


class Decoder(nn.Module):
    """A small float32 decoder with random weights. Its caller supplies the attention, rotary embedding included."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.to_qkv = nn.ModuleList(nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * HEAD_DIM) for _ in range(LAYERS))
        self.from_heads = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))
        self.to_logits = nn.Linear(WIDTH, VOCABULARY)
        # With torch's smaller default, attention is nearly uniform and a wrong key would hardly show.
        for linear in (*self.to_qkv, *self.from_heads):
            nn.init.normal_(linear.weight, std=1.5 * WIDTH**-0.5)

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        x = self.embedding(tokens)
        for layer in range(LAYERS):
            heads = self.to_qkv[layer](functional.rms_norm(x, (WIDTH,))).unflatten(-1, (-1, HEAD_DIM))
            x = x + self.from_heads[layer](attention(layer, *heads.split([HEADS, KV_HEADS, KV_HEADS], -2)).flatten(-2))
        return self.to_logits(functional.rms_norm(x, (WIDTH,)))


class PagedCache:
    """One pool of pages for each layer, and a block table that all layers share."""

    def __init__(self, final_lengths: list[int], device: torch.device) -> None:
        page_counts = [pages_for(length) for length in final_lengths]
        shape = (LAYERS, sum(page_counts), KV_HEADS, PAGE_SIZE, HEAD_DIM)
        # NaN would show in the logits if a slot were read before it is written.
        self.keys, self.values = (torch.full(shape, torch.nan, device=device) for _ in range(2))
        self.lengths = torch.zeros(len(final_lengths), dtype=torch.int32, device=device)
        self.block_table = torch.zeros(len(final_lengths), max(page_counts), dtype=torch.int32, device=device)
        self.rotary = rotary_tables(max(page_counts) * PAGE_SIZE, device)
        self.free_pages = torch.randperm(sum(page_counts)).tolist()
        self.pages_held = [0] * len(final_lengths)

    def make_room(self, lengths: list[int]) -> None:
        for sequence, length in enumerate(lengths):
            while self.pages_held[sequence] < pages_for(length):
                self.block_table[sequence, self.pages_held[sequence]] = self.free_pages.pop()
                self.pages_held[sequence] += 1

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor | None = None) -> Tensor:
        """Appends and attends: one token for each sequence, or with q_offsets, packed runs of them."""
        if q_offsets is None:
            q, k, v = q[:, :, None], k[:, :, None], v[:, :, None]
        out = tilewise.cached_attention(
            q,
            self.keys[layer],
            self.values[layer],
            self.lengths,
            k=k,
            v=v,
            q_offsets=q_offsets,
            block_table=self.block_table,
            rotary=self.rotary,
        )
        return out[:, :, 0] if q_offsets is None else out


def pages_for(length: int) -> int:
    return -(-length // PAGE_SIZE)


def rotary_tables(positions: int, device: torch.device) -> tuple[Tensor, Tensor]:
    angles = torch.arange(positions)[:, None] * 10000 ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    return angles.cos().to(device), angles.sin().to(device)


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`step` as a CUDA graph. Its result lies in one buffer, which each replay overwrites."""
    graph = torch.cuda.CUDAGraph()
    # The first call compiles the kernels, which must happen before the capture.
    step()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def generate(model: Decoder, prompts: list[Tensor], new_tokens: int) -> Tensor:
    """The logits of each greedy step: (sequences, new_tokens, vocabulary)."""
    device, lengths = prompts[0].device, [len(prompt) for prompt in prompts]
    cache = PagedCache([length + new_tokens for length in lengths], device)
    cache.make_room([length + 1 for length in lengths])
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    logits = [model(torch.cat(prompts), functools.partial(cache.attend, q_offsets=offsets))[offsets[1:] - 1]]
    cache.lengths += offsets.diff()

    tokens = logits[0].argmax(1)
    # The step leaves the lengths alone, so the extra run before the capture only writes the same slots twice.
    step: Callable[[], Tensor] = functools.partial(model, tokens, cache.attend)
    if device.type == "cuda":
        step = captured(step)
    for produced in range(1, new_tokens):
        cache.make_room([length + produced for length in lengths])
        logits.append(step().clone())
        tokens.copy_(logits[-1].argmax(1))
        cache.lengths += 1
    return torch.stack(logits, 1)


def attention_without_cache(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One whole sequence, in torch alone."""
    cos, sin = rotary_tables(len(q), q.device)

    def rotate(x: Tensor) -> Tensor:
        first, second = x.transpose(0, 1).chunk(2, 2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], 2)

    out = functional.scaled_dot_product_attention(
        rotate(q), rotate(k), v.transpose(0, 1), is_causal=True, enable_gqa=True
    )
    return out.transpose(0, 1)


def recompute(model: Decoder, tokens: Tensor, new_tokens: int) -> Tensor:
    logits = []
    for _ in range(new_tokens):
        logits.append(model(tokens, attention_without_cache)[-1])
        tokens = torch.cat([tokens, logits[-1].argmax()[None]])
    return torch.stack(logits)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prompt-lengths", type=int, nargs="+", default=[1, 16, 45, 300])
    parser.add_argument("--new-tokens", type=int, default=40)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    settings = parser.parse_args(arguments)
    if min(settings.new_tokens, *settings.prompt_lengths) < 1:
        parser.error("--prompt-lengths and --new-tokens must be at least 1")

    torch.manual_seed(0)
    model = Decoder().to(settings.device)
    prompts = [torch.randint(VOCABULARY, (length,)).to(settings.device) for length in settings.prompt_lengths]
    found = generate(model, prompts, settings.new_tokens)
    wanted = torch.stack([recompute(model, prompt, settings.new_tokens) for prompt in prompts])

    for prompt, logits in zip(prompts, found, strict=True):
        print(f"after {len(prompt):4} prompt tokens: {' '.join(map(str, logits.argmax(1)[:12].tolist()))} ...")
    same_tokens, difference = torch.equal(found.argmax(2), wanted.argmax(2)), (found - wanted).abs().max().item()
    print("decoded by replaying one CUDA graph" if found.is_cuda else "decoded without a graph, which needs a GPU")
    print(f"tokens {'equal' if same_tokens else 'DIFFER from'} those of full recomputation")
    print(f"largest difference in a logit: {difference:.1e}, allowed {ALLOWED_DIFFERENCE:.0e}")
    return 0 if same_tokens and difference <= ALLOWED_DIFFERENCE else 1


if __name__ == "__main__":
    sys.exit(main())
