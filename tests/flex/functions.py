"""Seeded random score and mask functions, as source text so that a failure can show them."""

import torch

LEARNED = ("gain", "slopes", "table", "by_row", "by_key")


def tensors_for(sizes, device):
    """What the functions may read: the `LEARNED` tensors, and the fixed ones."""
    batch, heads, queries, keys = sizes
    shapes = (), (heads,), (heads, 17), (heads, queries), (batch, keys)
    fixed = {
        "documents": (torch.rand(batch, max(queries, keys)) < 0.02).cumsum(1),
        "padding": torch.rand(batch, keys) < 0.8,
        "blocks": torch.rand(heads, 8, 8) < 0.5,
        "offset": torch.randint(-20, 20, (), dtype=torch.int32),
    }
    return [torch.randn(shape).to(device) for shape in shapes], {name: x.to(device) for name, x in fixed.items()}


def score_function(text, fixed):
    return eval(f"lambda score, b, h, q, k, {', '.join(LEARNED)}: {text}", {"torch": torch, **fixed})


def mask_function(text, fixed):
    return eval(f"lambda b, h, q, k: {text}", {"torch": torch, **fixed})


# For each kind of value, its leaves and its rules. N is a small number. A score has no kink, since a slope that jumps
# would be judged on which side rounding had put it.
_GRAMMAR = {
    "I": (
        ["q", "k", "(q - k)", "(q - k)", "(k + h)", "(q + b)", "(q + offset)", "documents[b, q]", "documents[b, k]"],
        [
            *("(I + I)", "(I - I)", "(I - N)", "(I * N)", "(I // N)", "(I % N)", "(I // -N)", "(I % -N)", "(-I)"),
            *("I.abs()", "I.clamp(-N, N)", "torch.minimum(I, I)", "torch.maximum(I, I)", "torch.where(B, I, I)"),
            *("(I & N)", "(I >> 2)", "(I ^ I)", "I.int()", "torch.fmod(I, N)", "(I // (h + N))"),
        ],
    ),
    "B": (
        [
            *("(q >= k)", "(q + offset >= k)", "((q - k).abs() < 3 * N)", "(k < N)", "padding[b, k]"),
            *("(documents[b, q] == documents[b, k])", "blocks[h, q // 64 % 8, k // 32 % 8]", "(q // N == k // N)"),
        ],
        ["(B & B)", "(B | B)", "(B | B)", "(~B)", "(B ^ B)", "(I < I)", "(I >= N)", "(I != I)", "(I % 3 == 0)"],
    ),
    "R": (
        [
            *("gain", "slopes[h]", "by_row[h, q]", "by_key[b, k]", "table[h, (q - k).clamp(-8, 8) + 8]"),
            "(torch.log(q + 2.0) / 5)",
        ],
        [
            *("(R + R)", "(R * R)", "(R - R)", "torch.tanh(R)", "torch.sigmoid(R)", "torch.cos(R)"),
            *("table[h, I % 17]", "table[h, I.clamp(-17, 16)]", "torch.where(B, R, R)", "torch.log1p(I.abs() / N)"),
            *("torch.exp(-R**2)", "torch.sqrt(1 + R**2)", "(torch.tanh(I / N) * R)", "(R / (2 + torch.sin(R)))"),
        ],
    ),
    "S": (
        ["score"],
        [
            *("(S + R)", "(S + R)", "(S - R)", "(S * torch.tanh(R))", "(S / (1 + R**2))", "(N * torch.tanh(S / N))"),
            *("torch.where(B, S, S / 2)", "(S + torch.sigmoid(score) * R)"),
        ],
    ),
}  # fmt: skip


def _expanded(choices, symbol, depth):
    if symbol == "N":
        return str(choices.choice([1, 2, 3, 5, 8, 16, 37, 64]))
    if symbol not in _GRAMMAR:
        return symbol
    leaves, rules = _GRAMMAR[symbol]
    rule = choices.choice(leaves if depth <= 0 or (symbol != "S" and choices.random() < 0.25) else rules)
    return "".join(_expanded(choices, part, depth - 1) for part in rule)


def random_mask(choices):
    return _expanded(choices, "B", choices.randint(0, 3))


def random_score(choices):
    text = _expanded(choices, "S", choices.randint(2, 3))
    return f"torch.where({random_mask(choices)}, {text}, -torch.inf)" if choices.random() < 0.15 else text
