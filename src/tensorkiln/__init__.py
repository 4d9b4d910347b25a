"""A compiler for trained neural networks."""

import importlib
from typing import TYPE_CHECKING

from tensorkiln.errors import KilnError

__version__ = "0.1.0"

__all__ = [
    "Graph",
    "KilnError",
    "Program",
    "compile",
    "custom_op",
    "load",
    "optimize",
    "register_pass",
    "save",
]

if TYPE_CHECKING:
    from tensorkiln.array._custom import custom_op
    from tensorkiln.backends.program import Program
    from tensorkiln.passes.registry import register_pass
    from tensorkiln.pipeline import Graph, compile, load, optimize, save
else:
    # Each name is imported on first use, so that nobody pays for what they do not call.
    _HOMES = {
        "Program": "backends.program",
        "custom_op": "array._custom",
        "register_pass": "passes.registry",
    }

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        home = importlib.import_module(f"{__name__}.{_HOMES.get(name, 'pipeline')}")
        globals()[name] = getattr(home, name)
        return globals()[name]

    def __dir__():
        return [*__all__, "__version__"]
