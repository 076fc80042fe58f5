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


def test_the_modules_that_have_no_adapter_of_their_name():
    assert tilewise.compat.install(force=True)
    import flash_attn.flash_attn_interface
    import flash_attn_2_cuda
    import flash_attn_3.flash_attn_interface
    import flash_attn_interface

    assert flash_attn_2_cuda is flash_attn.flash_attn_interface.flash_attn_gpu
    assert flash_attn_3.flash_attn_interface is flash_attn_interface
    assert flash_attn_3.__version__ == importlib.metadata.version("flash_attn_3")


def offered():
    """The modules that can be found, and then the distributions."""
    modules = ["flash_attn", "flash_attn_2_cuda", "flash_attn_interface", "flash_attn_3"]
    distributions = [
        name for name in ("flash-attn", "flash-attn-3") if any(importlib.metadata.distributions(name=name))
    ]
    return [name for name in modules if importlib.util.find_spec(name)] + distributions


@pytest.mark.parametrize(
    ("version", "names"),
    [
        (2, ["flash_attn", "flash_attn_2_cuda", "flash-attn"]),
        (3, ["flash_attn_interface", "flash_attn_3", "flash-attn-3"]),
    ],
)
def test_one_version_alone_and_then_the_other(version, names):
    if offered():
        pytest.skip("a real flash-attn is installed")
    assert tilewise.compat.install(version=version)
    assert offered() == names
    assert tilewise.compat.install()
    assert len(offered()) == 6


def test_a_real_package_blocks_only_its_own_version(tmp_path, monkeypatch):
    if offered():
        pytest.skip("a real flash-attn is installed")
    (tmp_path / "flash_attn.py").write_text("__version__ = '2.0.0'")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.warns(RuntimeWarning, match="a real flash_attn is"):
        assert not tilewise.compat.install()
    assert offered() == ["flash_attn"]
    assert tilewise.compat.install(version=3)
    assert importlib.import_module("flash_attn").__version__ == "2.0.0"
    assert importlib.import_module("flash_attn_interface").__name__.startswith("tilewise")


def test_an_unknown_version_is_refused():
    finders = list(sys.meta_path)
    with pytest.raises(ValueError, match="version is 4; use 2"):
        tilewise.compat.install(version=4)
    assert sys.meta_path == finders


def test_without_einops_its_functions_import_and_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "einops", None)
    tilewise.compat.install(force=True)
    from flash_attn.bert_padding import rearrange, repeat

    for function in (rearrange, repeat):
        with pytest.raises(ModuleNotFoundError, match=f"{function.__name__} comes from einops; run pip install einops"):
            function([], "a -> a")


def test_what_is_not_provided_stays_missing():
    tilewise.compat.install(force=True)
    assert importlib.util.find_spec("flash_attn_3._C") is None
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
