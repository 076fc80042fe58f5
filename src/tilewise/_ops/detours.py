"""Sends a forward pass that cannot go straight to a kernel to the code that can unwrap its tensors."""

from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.compiler import is_dynamo_compiling

from tilewise._ops import flops, transforms
from tilewise._ops.fields import every_tensor
from tilewise._ops.routing import in_context_parallel, is_dtensor
from tilewise._ops.transforms import Backward, Forward
from tilewise._problem import Options, Tensors


def attend(
    forward: Forward, backward: Backward, operator: Forward, tensors: Tensors, options: Options
) -> tuple[Tensor, Tensor | None]:
    """`forward` and `backward` get the call again, with one layer of wrapping less."""
    if tensors.q_offsets is None and tensors.cache_lengths is None and in_context_parallel():
        raise NotImplementedError(
            "inside torch's context_parallel, a dense tilewise call would see only this rank's keys; "
            "call torch's scaled_dot_product_attention after activate_flash_attention_impl('TILEWISE')"
        )
    if _are_functorch_transforms_active():
        if is_dynamo_compiling():
            # It imports the whole compiler.
            from tilewise._ops import compiled_transforms

            return compiled_transforms.attend(tensors, options)
        return transforms.attend(forward, backward, tensors, options)
    if any([is_dtensor(x) for x in every_tensor(tensors)]):  # noqa: C419
        # It imports torch.distributed.tensor.
        from tilewise._ops import sharded

        return sharded.attend(forward, tensors, options)
    flops.register()
    return operator(tensors, options)
