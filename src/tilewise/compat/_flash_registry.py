"""Lists tilewise in torch's registry of flash attention implementations. Nothing changes until it is activated."""

import warnings

import torch
from torch.nn.attention import register_flash_attention_impl


def register() -> None:
    register_flash_attention_impl("TILEWISE", register_fn=_Activation)


class _Activation:
    """Holds our kernels behind torch's flash attention operators, until torch calls `remove`."""

    def __init__(self) -> None:
        from tilewise.compat._flash_operators import KERNELS

        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for name, kernel in KERNELS.items():
                if hasattr(torch.ops.aten, name):
                    for device in ("CUDA", "CPU"):
                        self._library.impl(name, kernel, device, allow_override=True)

    def remove(self) -> None:
        self._library._destroy()
