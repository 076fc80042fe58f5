"""FP8 quantisation."""

import torch
from torch import Tensor

from tilewise._kernels import Quantize
from tilewise._kernels.shared.buffers import quantized_buffers
from tilewise._kernels.shared.rotation import rotation_matrix, rotation_width
from tilewise._problem import SCALE_BLOCK, scale_grid


def plan_quantize(x: Tensor, dtype: torch.dtype, by_block: bool, rotate: bool) -> Quantize:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        quantized, scales = quantized_buffers(x, dtype, by_block)
        if x.numel() == 0:
            return quantized, scales.fill_(1)
        values, limit = x.float(), torch.finfo(dtype).max
        if rotate:
            width = rotation_width(x.shape[3])
            with torch.autocast(x.device.type, enabled=False):
                values = (values.unflatten(3, (-1, width)) @ rotation_matrix(width, x.device)).flatten(3) * width**-0.5
        largest = torch.nn.functional.pad(values.abs().amax(3), (0, -x.shape[2] % SCALE_BLOCK))
        largest = largest.unflatten(2, (-1, SCALE_BLOCK)).amax(3) if by_block else largest.amax(2)
        scales.copy_((largest / limit).clamp(min=torch.finfo(torch.float32).tiny))
        return quantized.copy_((values / scale_by_token(scales, x)).clamp(-limit, limit)), scales

    return run


def scale_by_token(scale: Tensor, x: Tensor) -> Tensor:
    """A scale of any accepted shape as (batch, heads, seq, 1)."""
    return scale_grid(scale, *x.shape[:3]).repeat_interleave(SCALE_BLOCK, 2)[:, :, : x.shape[2], None]
