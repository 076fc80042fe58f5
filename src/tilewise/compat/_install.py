"""Answers imports of flash-attn, and questions about its version, with our adapters."""

import importlib
import importlib.abc
import importlib.metadata
import importlib.util
import re
import sys
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewise._api.arguments import flag

# Each top-level module, and the distribution that it comes from upstream.
_DISTRIBUTIONS = {"flash_attn": "flash_attn", "flash_attn_interface": "flash_attn_3"}


def install(*, force: bool = False) -> bool:
    """Makes `flash_attn` and `flash_attn_interface` resolve to tilewise in this process. Nothing is written to disk.

    Call it before importing the code that looks for flash-attn, since most libraries look only once.

    Args:
        force: Hides a real flash-attn. Without it, where there is one, this warns and changes nothing.

    Returns:
        Whether the two names now resolve to tilewise.
    """
    force = flag("force", force)
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return True
    real = [name for name in _DISTRIBUTIONS if name in sys.modules or importlib.util.find_spec(name) is not None]
    if real and not force:
        warnings.warn(
            f"a real {real[0]} is installed, so tilewise leaves it in place; to hide it, call install(force=True)",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    for name in [name for name in sys.modules if _is_served(name)]:
        del sys.modules[name]
    sys.meta_path.insert(0, _Finder())
    return True


def _is_served(name: str) -> bool:
    return name.partition(".")[0] in _DISTRIBUTIONS


def _adapter(name: str) -> str:
    return f"tilewise.compat.{name}"


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        ours = importlib.util.find_spec(_adapter(fullname)) if _is_served(fullname) else None
        if ours is None:
            return None
        return ModuleSpec(fullname, self, origin=ours.origin, is_package=ours.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever sys.modules holds afterwards, so both names get one module, run once.
        sys.modules[module.__name__] = importlib.import_module(_adapter(module.__name__))

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = getattr(context, "name", None)
        for module, name in _DISTRIBUTIONS.items():
            if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == name:
                yield _Distribution(module)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, module: str) -> None:
        self._module = module

    def read_text(self, filename: str) -> str | None:
        if filename == "top_level.txt":
            return self._module
        if filename != "METADATA":
            return None
        version = importlib.import_module(_adapter(self._module)).__version__
        return (
            f"Metadata-Version: 2.1\nName: {_DISTRIBUTIONS[self._module]}\nVersion: {version}\n"
            "Summary: tilewise, standing in for flash-attn\n"
        )

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path
