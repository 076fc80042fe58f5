"""Trains a small model on packed documents, with a relative bias that it learns through flex_attention.

The tokens are random, and the task is to repeat the one from 5 places earlier in the same document. The bias is the
model's only way to find that place, so a second model, which has none, does little better than to guess.
The exit status is 1 if a document's tokens change the result for another.

    python examples/packed_documents.py
    python examples/packed_documents.py --tokens 8192    # for a GPU
"""

import argparse
import sys

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask

import tilewise

VOCABULARY, HEAD_DIM, LAG, MEAN_DOCUMENT_LENGTH = 32, 64, 5, 64
STEPS_PER_LINE = 10
# The bias must grow to several units before one key stands out, so it takes larger steps than the weights.
WEIGHTS_RATE, BIAS_RATE = 3e-3, 0.2


class Model(nn.Module):
    """One layer of attention, with no positional embedding."""

    def __init__(self, heads: int, distances: int, biased: bool) -> None:
        super().__init__()
        width = heads * HEAD_DIM
        self.to_qkv = nn.Sequential(nn.Embedding(VOCABULARY, width), nn.Linear(width, 3 * width, bias=False))
        self.to_logits = nn.Linear(width, VOCABULARY)
        self.by_distance = nn.Parameter(torch.zeros(heads, distances)) if biased else None

    def add_bias(self, score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score + self.by_distance[h, (q - k).clamp(min=0)]

    def forward(self, tokens: Tensor, block_mask: BlockMask) -> Tensor:
        with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
            q, k, v = self.to_qkv(tokens).unflatten(2, (3, -1, HEAD_DIM)).permute(2, 0, 3, 1, 4)
            score_mod = None if self.by_distance is None else self.add_bias
            heads = tilewise.flex_attention(q, k, v, score_mod, block_mask)
            return self.to_logits(heads.transpose(1, 2).flatten(2)).float()


def packed_batch(settings: argparse.Namespace) -> tuple[Tensor, Tensor, BlockMask]:
    """Tokens, each one's document, and the mask. New documents are new values in a tensor, so nothing recompiles."""
    shape, device = (settings.batch, settings.tokens), settings.device
    document = (torch.rand(shape, device=device) < 1 / MEAN_DOCUMENT_LENGTH).cumsum(1)

    def earlier_in_document(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (document[b, q] == document[b, k]) & (q >= k)

    block_mask = tilewise.create_block_mask(earlier_in_document, shape[0], None, shape[1], shape[1], device)
    return torch.randint(VOCABULARY, shape, device=device), document, block_mask


def loss_of(logits: Tensor, tokens: Tensor, document: Tensor) -> Tensor:
    """The first tokens of a document have nothing to repeat, and do not count."""
    counted = document[:, LAG:] == document[:, :-LAG]
    return functional.cross_entropy(logits[:, LAG:][counted], tokens[:, :-LAG][counted])


@torch.no_grad()
def leak(model: Model, tokens: Tensor, document: Tensor, block_mask: BlockMask) -> float:
    """The most that a logit moves when every other document is rewritten."""
    kept = document % 2 == document[:, -1:] % 2
    rewritten = torch.where(kept, tokens, (tokens + 1) % VOCABULARY)
    return (model(rewritten, block_mask) - model(tokens, block_mask))[kept].abs().max().item()


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    settings = parser.parse_args(arguments)
    if settings.tokens <= LAG or min(settings.steps, settings.batch, settings.heads) < 1:
        parser.error(f"--tokens must be more than {LAG}, and --steps, --batch and --heads at least 1")

    torch.manual_seed(0)
    models = nn.ModuleList(Model(settings.heads, settings.tokens, biased) for biased in (True, False))
    biased = models.to(settings.device)[0]
    weights = [x for x in models.parameters() if x is not biased.by_distance]
    optimizer = torch.optim.Adam([{"params": weights}, {"params": biased.by_distance, "lr": BIAS_RATE}], WEIGHTS_RATE)

    print(f"batches of {settings.batch} x {settings.tokens} tokens, on {settings.device}")
    print(f"{'step':>5} {'with bias':>10} {'without':>10}")
    for step in range(1, settings.steps + 1):
        tokens, document, block_mask = packed_batch(settings)
        losses = [loss_of(model(tokens, block_mask), tokens, document) for model in models]
        torch.autograd.backward(losses)
        optimizer.step()
        optimizer.zero_grad()
        if step in (1, settings.steps) or step % STEPS_PER_LINE == 0:
            print(f"{step:5} {losses[0].item():10.4f} {losses[1].item():10.4f}", flush=True)

    print(f"each head's bias is largest at distance {biased.by_distance.argmax(1).tolist()}")
    moved = leak(biased, *packed_batch(settings))
    print(f"documents {'stay apart' if moved == 0 else 'LEAK'}: rewriting some moves the others' logits by {moved:.3g}")
    return 0 if moved == 0 else 1


if __name__ == "__main__":
    sys.exit(main())
