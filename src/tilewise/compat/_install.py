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
from typing import Any, Literal, NamedTuple

from tilewise._api.arguments import flag, optional_int


class _Release(NamedTuple):
    """A distribution, and the module of tilewise.compat that answers to each name in it."""

    name: str
    adapters: dict[str, str]

    @property
    def top_level(self) -> list[str]:
        return [module for module in self.adapters if "." not in module]

    def holds(self, module: str) -> bool:
        return module.partition(".")[0] in self.adapters

    def adapter(self, module: str) -> str:
        top, dot, rest = module.partition(".")
        return f"tilewise.compat.{self.adapters.get(module, self.adapters[top] + dot + rest)}"


# A package that finds a distribution's version may import any of its modules unguarded, so they come together.
_RELEASES = {
    2: _Release("flash_attn", {"flash_attn": "flash_attn", "flash_attn_2_cuda": "flash_attn._extension"}),
    3: _Release(
        "flash_attn_3",
        {
            "flash_attn_interface": "flash_attn_interface",
            "flash_attn_3": "_flash_attn_3",
            "flash_attn_3.flash_attn_interface": "flash_attn_interface",
        },
    ),
}


def install(*, force: bool = False, version: Literal[2, 3] | None = None) -> bool:
    """Makes flash-attn's modules resolve to tilewise in this process. Nothing is written to disk.

    Call it before importing the code that looks for flash-attn, since most libraries look only once.

    Args:
        force: Hides a real flash-attn. Without it, where there is one, this warns and changes nothing.
        version: 2 offers only flash-attn 2, and 3 only FlashAttention-3. The default is both. A later call may add
            the other, but takes nothing back.

    Returns:
        Whether the modules now resolve to tilewise.
    """
    force, number = flag("force", force), optional_int("version", version)
    if number is not None and number not in _RELEASES:
        raise ValueError(f"version is {number}; use 2 for flash-attn 2, 3 for FlashAttention-3, or None for both")
    offered = [finder.release for finder in sys.meta_path if isinstance(finder, _Finder)]
    new = [release for key, release in _RELEASES.items() if number in (key, None) and release not in offered]
    real = [name for release in new for name in release.top_level if _exists(name)]
    if real and not force:
        warnings.warn(
            f"a real {real[0]} is installed, so tilewise leaves it in place; to hide it, call install(force=True)",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    for release in new:
        for name in list(filter(release.holds, sys.modules)):
            del sys.modules[name]
        sys.meta_path.insert(0, _Finder(release))
    return True


def _exists(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, release: _Release) -> None:
        self.release = release

    def find_spec(self, fullname: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        ours = importlib.util.find_spec(self.release.adapter(fullname)) if self.release.holds(fullname) else None
        if ours is None:
            return None
        return ModuleSpec(fullname, self, origin=ours.origin, is_package=ours.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever sys.modules holds afterwards, so both names get one module, run once.
        sys.modules[module.__name__] = importlib.import_module(self.release.adapter(module.__name__))

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        wanted = getattr(context, "name", None)
        if wanted is None or re.sub(r"[-_.]+", "_", wanted).lower() == self.release.name:
            yield _Distribution(self.release)


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, release: _Release) -> None:
        self._release = release

    def read_text(self, filename: str) -> str | None:
        if filename == "top_level.txt":
            return "\n".join(self._release.top_level)
        if filename != "METADATA":
            return None
        version = importlib.import_module(self._release.adapter(self._release.name)).__version__
        return (
            f"Metadata-Version: 2.1\nName: {self._release.name}\nVersion: {version}\n"
            "Summary: tilewise, standing in for flash-attn\n"
        )

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / path
