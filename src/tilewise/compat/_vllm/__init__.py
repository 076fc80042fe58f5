"""The plug-in that vLLM loads through its entry point. Only vLLM imports the modules beside this one."""

import importlib
from enum import Enum
from typing import Any

NAME = "TILEWISE"
_REGISTRIES = {
    "attention": ("vllm.v1.attention.backends.registry", "AttentionBackendEnum", f"{__name__}.BackendOfModel"),
    "latent prefill": (
        "vllm.v1.attention.backends.mla.prefill.registry",
        "MLAPrefillBackendEnum",
        f"{__name__}.latent.LatentPrefill",
    ),
}


def register() -> None:
    """Every vLLM runs this at start-up, so a release that takes no new names is left as it is."""
    try:
        for registry in _REGISTRIES:
            member_of(registry)
    except (ImportError, AttributeError):
        return


def member_of(registry: str) -> Enum:
    module, enum, class_path = _REGISTRIES[registry]
    names = getattr(importlib.import_module(module), enum)
    if NAME not in names.__members__:
        # A spawned engine unpickles its configuration before it loads plug-ins, so unpickling registers the name.
        names.register(NAME, class_path).__reduce_ex__ = lambda protocol: (member_of, (registry,))
    return names[NAME]


def __getattr__(name: str) -> Any:
    """vLLM wants one class for ordinary attention and another for latent attention. One name serves both."""
    if name != "BackendOfModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config is not None and config.model_config is not None and config.model_config.use_mla:
        from tilewise.compat._vllm.latent import LatentBackend

        return LatentBackend
    from tilewise.compat._vllm.backend import Backend

    return Backend
