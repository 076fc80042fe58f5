"""Activates tilewise in torch's flash attention registry for a while."""

import contextlib

from torch.nn import attention
from torch.nn.attention import _registry

import tilewise  # noqa: F401


@contextlib.contextmanager
def tilewise_activated():
    attention.activate_flash_attention_impl("TILEWISE")
    try:
        yield
    finally:
        if hasattr(attention, "restore_flash_attention_impl"):
            attention.restore_flash_attention_impl()
        else:
            # torch 2.10 has no public way back.
            _registry._FLASH_ATTENTION_HANDLES.pop("TILEWISE").remove()
            _registry._FLASH_ATTENTION_ACTIVE = None
