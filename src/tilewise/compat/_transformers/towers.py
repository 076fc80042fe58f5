"""Vision and audio towers that make one packed call for flash-attn, and a call for each window for anything else."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

# The attribute of a layer's class which says that `cu_seq_lens_q` counts its own windows, and not the text.
OWN_OFFSETS = "_tilewise_own_offsets"

_THEIR_QUESTION, _OUR_QUESTION = "is_flash_attention_requested", "_tilewise_takes_offsets"
_TEXT_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def pack_towers(names: dict[str, Any], implementation: str) -> None:
    """Sends the towers of a model's module, given by its names, down their packed branch for this implementation."""
    for layer in list(names.values()):
        if isinstance(layer, type) and issubclass(layer, nn.Module) and _loops_over_windows(layer):
            _ask_our_question(inspect.unwrap(layer.forward), implementation)
            layer.forward = _without_text_offsets(layer.forward, implementation)  # type: ignore[method-assign]
            setattr(layer, OWN_OFFSETS, True)


def _loops_over_windows(layer: type) -> bool:
    code = getattr(inspect.unwrap(vars(layer).get("forward", object)), "__code__", None)
    if code is None or _THEIR_QUESTION not in code.co_names:
        return False
    return "cu_seqlens" in code.co_varnames[: code.co_argcount]


def _ask_our_question(forward: Any, implementation: str) -> None:
    """Only this function may hear a new answer. Elsewhere in its module, a yes drops a mask or switches to sdpa."""
    is_flash = forward.__globals__[_THEIR_QUESTION]

    def takes_offsets(config: Any) -> bool:
        return bool(config._attn_implementation == implementation or is_flash(config))

    forward.__globals__.setdefault(_OUR_QUESTION, takes_offsets)
    code = forward.__code__
    forward.__code__ = code.replace(co_names=tuple(_OUR_QUESTION if x == _THEIR_QUESTION else x for x in code.co_names))


def _without_text_offsets(forward: Callable[..., Any], implementation: str) -> Callable[..., Any]:
    """A packed text's keywords reach the tower too, where they would clash with the tower's own."""

    @functools.wraps(forward)
    def tower_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        if layer.config._attn_implementation == implementation:
            kwargs = {name: value for name, value in kwargs.items() if name not in _TEXT_OFFSETS}
        return forward(layer, *args, **kwargs)

    return tower_forward
