"""Writes tokens to a cache by slot. It reads which slots exist on the host, so on an accelerator it waits for them."""

from collections.abc import Sequence

from torch import Tensor

from tilewise._kernels import WriteSlots
from tilewise._kernels.shared.token_scales import divided
from tilewise._problem import Write


def plan_write(writes: Sequence[Write], slots: Tensor) -> WriteSlots:
    pages, _, page_size, _ = writes[0].cache.shape

    def run(writes: Sequence[Write], slots: Tensor) -> None:
        valid = (slots >= 0) & (slots.long() < pages * page_size)
        page, offset = slots[valid].long() // max(page_size, 1), slots[valid].long() % max(page_size, 1)
        for (tokens, scales), (_, cache, scale) in zip([divided(x) for x in writes], writes, strict=True):
            cache[page, :, offset] = tokens[valid].to(cache.dtype)
            if scales is not None and scale is not None:
                scale[page, :, offset] = scales[valid].squeeze(2)

    return run
