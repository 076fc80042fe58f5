"""Each folder imports only from those that docs/architecture.md puts beneath it."""

import ast
from pathlib import Path

import pytest

import tilewise

ROOT = Path(tilewise.__file__).parent
_BASE = {"_problem", "_mods", "_schedules", "_kernels"}
_SHARED = _BASE | {"_kernels.shared"}
_BACKENDS = {"_kernels.gluon", "_kernels.sm80", "_kernels.sm90", "_kernels.portable", "_kernels.pytorch"}
_CORE = _SHARED | _BACKENDS | {"_kernels.*", "_checks", "_choice", "_dispatch"}
ALLOWED = {
    "_problem": set(),
    "_reference": set(),
    "_mods": set(),
    "_schedules": set(),
    "_kernels": {"_problem"},
    "_kernels.shared": _BASE,
    "_kernels.gluon": _SHARED,
    "_kernels.sm80": _SHARED | {"_kernels.gluon"},
    "_kernels.sm90": _SHARED | {"_kernels.gluon"},
    "_kernels.portable": _SHARED,
    "_kernels.pytorch": _SHARED,
    "_kernels.*": _SHARED | _BACKENDS,
    "_checks": {"_problem"},
    "_choice": {"_problem", "_kernels", "_kernels.*"},
    "_dispatch": _CORE - _BACKENDS,
    "_ops": _CORE - _BACKENDS,
    "_api": _CORE - _BACKENDS | {"_ops"},
}


def _part(module):
    """The files that lie straight in `_kernels/`, such as the table, are one part."""
    first, second, *_ = [*module.split("."), ""]
    if first != "_kernels" or not second:
        return first
    return f"{first}.{second}" if (ROOT / first / second).is_dir() else "_kernels.*"


def _imported_parts(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                path = ROOT.parent.joinpath(*node.module.split("."), alias.name)
                is_module = path.is_dir() or path.with_suffix(".py").is_file()
                names.add(f"{node.module}.{alias.name}" if is_module else node.module)
    return {_part(name.removeprefix("tilewise.")) for name in names if name.partition(".")[0] == "tilewise"}


def _files_of(part):
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
    return [path for module, path in modules.items() if _part(module.removesuffix(".__init__")) == part]


@pytest.mark.parametrize("part", ALLOWED)
def test_a_part_imports_only_what_lies_beneath_it(part):
    assert _files_of(part)
    strays = {path.name: _imported_parts(path.read_text()) - ALLOWED[part] - {part} for path in _files_of(part)}
    assert {name: parts for name, parts in strays.items() if parts} == {}


@pytest.mark.parametrize("part", ["compat", "distributed"])
def test_the_adapters_import_no_tool_and_no_backend(part):
    assert not set().union(*(_imported_parts(path.read_text()) for path in _files_of(part))) & (_BACKENDS | {"_tools"})


def test_the_rule_sees_each_way_to_import():
    source = "import tilewise._ops\ndef f():\n    from tilewise._kernels import portable, table, Forward"
    assert _imported_parts(source) == {"_ops", "_kernels.portable", "_kernels.*", "_kernels"}
