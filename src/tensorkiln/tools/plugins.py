"""Loading a user's file of custom ops and passes."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import itertools
import sys
import traceback
from pathlib import Path

from tensorkiln.errors import KilnError

_numbers = itertools.count()


def load_plugin(path: Path) -> None:
    """Runs the file as a module. Like a script, it can import the modules beside it."""
    if not path.is_file():
        raise KilnError(f"cannot read the plugin {path}: no such file")
    name = f"kiln_plugin_{next(_numbers)}"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.absolute().parent))
    try:
        loader.exec_module(module)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        where = f"{path}{lines[-1] if lines else ''}"
        raise KilnError(f"the plugin {where}: {type(error).__name__}: {error}") from error
