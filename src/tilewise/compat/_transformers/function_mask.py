"""Stands in for the full mask of any mask function, as a BlockMask that the layers share."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from tilewise import create_block_mask
from tilewise._api.flex import traced
from tilewise._checks.functions import check_captured
from tilewise.compat._transformers.patterns import MaskFunction
from tilewise.compat._transformers.visibility import UNPADDED_CAUSAL, Visibility, last_queries


def by_slot(
    function: MaskFunction, q_offset: Tensor | int, kv_offset: int, padding: Tensor | None, device: torch.device
) -> MaskFunction:
    """A function of positions in the sequence, as one of a layer's own queries and keys."""
    # A Python number would be compiled into the kernel, and a static cache moves its own tensor on before a layer runs.
    moved = isinstance(q_offset, Tensor) or q_offset != 0 or kv_offset != 0
    firsts = [torch.zeros((), dtype=torch.int64, device=device) + x for x in ((q_offset, kv_offset) if moved else ())]

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        positions = (query + firsts[0], key + firsts[1]) if firsts else (query, key)
        # transformers asks about head 0 alone.
        seen = function(row, head.new_zeros(()), *positions)
        return seen if padding is None else seen & padding[row, key]

    return sees


def compiles(function: MaskFunction, device: torch.device) -> bool:
    try:
        check_captured("mask_mod", traced("mask_mod", function, device)[1], device)
    # A function that wants real tensors can fail in any way. A fault of its own shows again in the full mask.
    except Exception:
        return False
    return True


def may_remember() -> bool:
    """A compiled checkpoint forbids side effects. Where there are gradients, the compiler merges repeated work."""
    return not (torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled())


def _on_tensor(operation: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others: operation(self.as_tensor(), *others)


class FunctionMask:
    """No model says whether it will read its mask, so this turns into the full mask for one that does.

    Attributes:
        outline: The shape and the dropped queries. It is `causal` if restarts in position_ids are to be looked for.
        read: The tensor that the model was given, and may have edited.
    """

    ndim, dtype, requires_grad = 4, torch.bool, False

    def __init__(self, function: MaskFunction, outline: Visibility, device: torch.device, use_vmap: bool) -> None:
        self.function, self.outline, self.device, self.use_vmap = function, outline, device, use_vmap
        self.shape = batch, _, queries, keys = outline.shape
        self.block_mask = create_block_mask(function, batch, None, queries, keys, device)
        self.read: Tensor | None = None
        self._full: Tensor | None = None

    def fits(self, q: Tensor, k: Tensor) -> bool:
        return self.read is None and q.device == self.device and self.shape == (q.shape[0], 1, q.shape[2], k.shape[2])

    def full(self) -> Tensor:
        if self._full is not None:
            return self._full
        batch, _, queries, keys = self.shape
        options = {"allow_is_causal_skip": False, "use_vmap": self.use_vmap, "device": self.device}
        full = self._outlined(masking_utils.sdpa_mask(batch, queries, keys, mask_function=self.function, **options))
        if may_remember():
            self._full = full
        return full

    def _outlined(self, full: Tensor) -> Tensor:
        if self.outline.causal and not self.outline.dropped and not is_tracing(full):
            setattr(full, UNPADDED_CAUSAL, self.outline)
        return full

    def as_tensor(self) -> Tensor:
        if self.read is None:
            # The full mask may repeat one row by a stride of 0, and could then not be edited.
            self.read = self._outlined(self.full().contiguous())
        return self.read

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "FunctionMask":
        return self

    def to(self, *targets: Any, **options: Any) -> "FunctionMask | Tensor":
        """accelerate sends every argument of a layer to its device, where it may already be."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*targets, **options)
        return self if (target.dtype, target.device) == (self.dtype, self.device) else self.full().to(target)

    def __getitem__(self, index: Any) -> "FunctionMask | Tensor":
        kept = last_queries(index, self.shape[2])
        if kept is None or self.read is not None:
            return self.as_tensor()[index]
        if kept == self.shape[2]:
            return self
        function = by_slot(self.function, self.shape[2] - kept, 0, None, self.device)
        return FunctionMask(function, self.outline[index], self.device, self.use_vmap)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Dynamo takes a checkpoint for an operation on its arguments, so the mask goes past it in a closure.
        if function is tag_activation_checkpoint and any(isinstance(x, cls) for x in args):

            def layer(*passed: Any, **named: Any) -> Any:
                return args[0](
                    *[x if isinstance(x, cls) else y for x, y in zip(args[1:], passed, strict=True)], **named
                )

            return checkpoint(layer, *[None if isinstance(x, cls) else x for x in args[1:]], **(kwargs or {}))
        tensors, options = tree_map_only(cls, cls.as_tensor, (args, kwargs or {}))
        return function(*tensors, **options)

    __invert__, __setitem__ = _on_tensor(operator.invert), _on_tensor(operator.setitem)
    __and__ = __rand__ = _on_tensor(operator.and_)
    __or__ = __ror__ = _on_tensor(operator.or_)
    __add__ = __radd__ = _on_tensor(operator.add)
    __mul__ = __rmul__ = _on_tensor(operator.mul)
    __eq__, __ne__ = _on_tensor(operator.eq), _on_tensor(operator.ne)
    __lt__, __gt__ = _on_tensor(operator.lt), _on_tensor(operator.gt)
    __hash__ = object.__hash__
