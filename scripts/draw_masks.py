"""Draws the pictures of docs/flex.md from the page's own code. It needs no GPU.

A picture that follows a block of code is named after the mask function that the block defines.
"""

import re
from collections.abc import Callable
from pathlib import Path

import torch
from matplotlib.image import imsave
from torch import Tensor

import tilewise

PAGE = Path(__file__).parents[1] / "docs" / "flex.md"
CODE_AND_PICTURE = re.compile(r"```python\n([^`]*)```\s*!\[.*\]\((.*)\)")
LENGTH, BLOCK_SIZE, PIXELS_PER_BLOCK = 2048, 128, 16
HIDDEN, FULL, PARTIAL_UNSEEN, PARTIAL_SEEN, GAP = range(5)
COLOURS = torch.tensor([(228, 230, 233), (36, 99, 168), (253, 220, 176), (226, 122, 24), (255, 255, 255)]).byte()


def listed_pixels(counts: Tensor, blocks: Tensor) -> Tensor:
    """True in the blocks that one of a BlockMask's lists names."""
    used = torch.arange(blocks.shape[3]) < counts[0, 0, :, None]
    listed = torch.zeros_like(used).scatter(1, blocks[0, 0].long(), used)
    return listed.repeat_interleave(PIXELS_PER_BLOCK, 0).repeat_interleave(PIXELS_PER_BLOCK, 1)


def picture(mask_mod: Callable[..., Tensor]) -> Tensor:
    """As in a call, the lists decide each block, and the function matters only in the partial ones."""
    block_mask = tilewise.create_block_mask(mask_mod, 1, 1, LENGTH, LENGTH, "cpu", BLOCK_SIZE)
    positions, first = torch.arange(0, LENGTH, BLOCK_SIZE // PIXELS_PER_BLOCK), torch.tensor(0)
    pairs = torch.where(mask_mod(first, first, positions[:, None], positions), PARTIAL_SEEN, PARTIAL_UNSEEN)
    pixels = torch.where(listed_pixels(block_mask.kv_num_blocks, block_mask.kv_indices), pairs, HIDDEN)
    pixels[listed_pixels(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)] = FULL
    pixels[::PIXELS_PER_BLOCK] = pixels[:, ::PIXELS_PER_BLOCK] = GAP
    return COLOURS[pixels[1:, 1:]]


def pictures() -> dict[Path, Tensor]:
    drawn = {}
    for code, link in CODE_AND_PICTURE.findall(PAGE.read_text()):
        scope = {"torch": torch, "device": "cpu"}
        exec(code, scope)
        drawn[PAGE.parent / link] = picture(scope[Path(link).stem])
    return drawn


if __name__ == "__main__":
    for path, pixels in pictures().items():
        imsave(path, pixels.numpy(), metadata={"Software": None}, pil_kwargs={"optimize": True})
        print(path)
