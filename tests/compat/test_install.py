"""`install`, as seen by code that looks for flash-attn."""

import importlib
import importlib.metadata
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import tilewise.compat


def forget_flash_attn():
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.startswith("flash_attn")}


@pytest.fixture(autouse=True)
def _import_state_restored(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    before = forget_flash_attn()
    yield
    forget_flash_attn()
    sys.modules.update(before)


@pytest.mark.parametrize(
    "name",
    [
        "flash_attn",
        "flash_attn.bert_padding",
        "flash_attn.flash_attn_interface",
        "flash_attn.layers.rotary",
        "flash_attn.ops.triton.rotary",
        "flash_attn_interface",
    ],
)
def test_imports_give_the_adapter_itself(name):
    assert tilewise.compat.install(force=True)
    assert importlib.util.find_spec(name) is not None
    assert importlib.import_module(name) is importlib.import_module(f"tilewise.compat.{name}")
    assert importlib.util.find_spec(name).origin == sys.modules[name].__file__


def test_what_is_not_provided_stays_missing():
    tilewise.compat.install(force=True)
    assert importlib.util.find_spec("flash_attn.cute") is None
    with pytest.raises(ModuleNotFoundError, match=r"flash_attn\.losses"):
        importlib.import_module("flash_attn.losses.cross_entropy")


def test_versions_and_distributions():
    assert tilewise.compat.install(force=True)
    assert tilewise.compat.install()
    version = importlib.import_module("flash_attn").__version__
    assert importlib.metadata.version("flash-attn") == importlib.metadata.version("flash_attn") == version
    assert importlib.metadata.version("flash-attn-3").startswith("3.")
    assert importlib.metadata.packages_distributions()["flash_attn_interface"][0] == "flash_attn_3"


def test_a_real_flash_attn_is_hidden_only_by_force(tmp_path, monkeypatch):
    (tmp_path / "flash_attn.py").write_text("__version__ = '2.0.0'")
    (tmp_path / "flash_attn-2.0.0.dist-info").mkdir()
    (tmp_path / "flash_attn-2.0.0.dist-info/METADATA").write_text("Name: flash_attn\nVersion: 2.0.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(RuntimeWarning, match="force=True"):
        assert not tilewise.compat.install()
    assert importlib.import_module("flash_attn").__version__ == importlib.metadata.version("flash_attn") == "2.0.0"
    assert tilewise.compat.install(force=True)
    assert importlib.import_module("flash_attn").__version__ == importlib.metadata.version("flash_attn") == "2.8.3"


def test_importing_the_package_installs_and_loads_nothing():
    code = (
        "import sys, tilewise.compat; "
        "print([name for name in ('transformers', 'flash_attn', 'torch._dynamo') if name in sys.modules], "
        "[finder for finder in sys.meta_path if 'tilewise' in repr(finder)])"
    )
    path = os.pathsep.join([str(Path(tilewise.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": path}, text=True)
    assert printed.strip() == "[] []"
