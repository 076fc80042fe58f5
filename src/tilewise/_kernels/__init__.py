"""The kernels. Each is planned once for a call, into a function that runs every call with the same signature.

A plan may keep shapes and strides, but no tensor of the call that it was made for.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from tilewise._problem import Gradients, NewTokens, Saved, Tensors, Write

# From the tensors, the output and the statistics. A second argument offers memory for the output, which it may use.
Forward = Callable[..., tuple[Tensor, Tensor | None]]
Backward = Callable[[Tensors, Saved], Gradients]
Append = Callable[[Tensors, NewTokens], Tensor]
WriteSlots = Callable[[Sequence[Write], Tensor], None]
Quantize = Callable[[Tensor], tuple[Tensor, Tensor]]
# From the tensors that a mask function reads, the kind of each block: (batch, heads, query blocks, key blocks), uint8.
Survey = Callable[[Sequence[Tensor]], Tensor]


class BuildError(RuntimeError):
    """A kernel did not compile, or does not fit the GPU."""
