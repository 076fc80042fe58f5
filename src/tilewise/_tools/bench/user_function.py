"""Loads the function that a user names on the command line."""

import importlib
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tilewise._tools.bench.errors import UserError, one_line


def load_function(target: str) -> Callable[..., Any]:
    """The function behind `module:function` or `file.py:function`. Modules in the working directory are found."""
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise UserError(f"{target!r} names no function; write it as module:function or file.py:function")
    # `python -m tilewise` has the working directory on its path, but the installed script does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        if source.endswith(".py"):
            found = runpy.run_path(source, run_name=Path(source).stem).get(name)
        else:
            found = getattr(importlib.import_module(source), name, None)
    except Exception as error:
        raise UserError(f"cannot import {source}: {one_line(error)}") from error
    if not callable(found):
        raise UserError(f"{source} has no function named {name!r}")
    return found
