"""The top rung is the production kernel, in `tilewise._kernels.sm90`.

One warp does nothing but load. The others start a block's first product and the previous block's second, then run
the softmax while the tensor cores work (Shah et al., 2024).
"""

from torch import Tensor

import tilewise


def attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    return tilewise.attention(q, k, v, causal=causal, backend="hopper")
