"""The masks and score functions of the flex suite, written as a user of FlexAttention would write them.

Sizes are given for 8192 tokens. At another length they scale with it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]

FULL_LENGTH = 8192


class Pattern(NamedTuple):
    """`by_head` says that the mask differs between heads. No mask differs between sequences."""

    mask_mod: MaskMod
    score_mod: ScoreMod | None = None
    by_head: bool = False


class Setting(NamedTuple):
    heads: int
    length: int
    device: torch.device

    def scaled(self, tokens: int) -> int:
        return max(tokens * self.length // FULL_LENGTH, 1)


def _sees_past(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return q >= k


def _causal(setting: Setting) -> Pattern:
    return Pattern(_sees_past)


def _documents(setting: Setting) -> Pattern:
    ends = torch.tensor([setting.scaled(end) for end in (300, 1500, 1900, 4700, 5200, 7400, 8192)])
    ids = torch.bucketize(torch.arange(setting.length), ends, right=True).to(setting.device, torch.int32)

    def sees(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & (ids[q] == ids[k])

    return Pattern(sees)


def _prefix(setting: Setting) -> Pattern:
    prefix = setting.scaled(2000)

    def sees(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) | (k < prefix)

    return Pattern(sees)


def _window_and_global(setting: Setting) -> Pattern:
    window, global_keys = setting.scaled(1024), setting.scaled(64)

    def sees(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & ((q - k < window) | (k < global_keys))

    return Pattern(sees)


def _neighbourhood(setting: Setting) -> Pattern:
    width, rows, columns = setting.scaled(128), 6, setting.scaled(24)

    def sees(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return ((q // width - k // width).abs() <= rows) & ((q % width - k % width).abs() <= columns)

    return Pattern(sees)


def _random_blocks(setting: Setting) -> Pattern:
    block, generator = setting.scaled(128), torch.Generator().manual_seed(0)
    diagonal = torch.eye(-(-setting.length // block), dtype=torch.bool)
    others = diagonal.numel() - len(diagonal)
    kept = diagonal.repeat(setting.heads, 1, 1)
    for of_head in kept:
        of_head[~diagonal] = torch.randperm(others, generator=generator) < others // 8
    kept = kept.to(setting.device)

    def sees(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return kept[h, q // block, k // block]

    return Pattern(sees, by_head=True)


def _relative_table(setting: Setting) -> Pattern:
    length = setting.length
    table = torch.randn(setting.heads, 2 * length, generator=torch.Generator().manual_seed(0)).to(setting.device)

    def biased(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score + table[h, q - k + length]

    return Pattern(_sees_past, biased)


def _log_length(setting: Setting) -> Pattern:
    def sharpened(score: Tensor, b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score * (0.2 * torch.log(q + 2))

    return Pattern(_sees_past, sharpened)


MASKS: dict[str, Callable[[Setting], Pattern]] = {
    "causal": _causal,
    "documents": _documents,
    "prefix": _prefix,
    "window and global": _window_and_global,
    "neighbourhood": _neighbourhood,
    "random blocks": _random_blocks,
}
PATTERNS = MASKS | {"relative table": _relative_table, "log length": _log_length}
