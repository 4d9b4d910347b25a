"""What to quantize and how, checked before any long work."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeAlias

from tensorkiln.errors import KilnError
from tensorkiln.ir import Array

Outputs: TypeAlias = Mapping[str, Array]
Metric: TypeAlias = Callable[[Outputs, Outputs], float]

MODES = ("static", "dynamic", "weights", "float16")
_CHOICES: dict[str, tuple[Any, ...]] = {
    "mode": MODES,
    "activations": ("int8", "int16"),
    "weights": ("int8", "int4"),
    "method": ("least_error", "minmax", "percentile"),
    "io": (None, "int8", "uint8", "int16"),
    "refine": (True, False),
}
_STATIC = ("static",)
_MODES_OF = {
    **dict.fromkeys(("activations", "method", "percentile", "io"), _STATIC),
    **dict.fromkeys(("statistics", "save_statistics"), _STATIC),
    **dict.fromkeys(("weights", "block_size"), ("weights",)),
    **dict.fromkeys(("refine", "custom_ops"), ("static", "dynamic", "weights")),
    "min_elements": ("dynamic", "weights", "float16"),
}


@dataclass(frozen=True)
class Options:
    """The keywords of `tensorkiln.quantize`, but for its data and its report."""

    mode: str = "static"
    activations: str = "int8"
    weights: str = "int8"
    block_size: int = 32
    min_elements: int = 1024
    method: str = "least_error"
    percentile: float = 99.999
    refine: bool = True
    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    custom_ops: Mapping[str, Any] | None = None
    io: str | None = None
    max_error: float | None = None
    metric: Metric | None = None
    statistics: Path | None = None
    save_statistics: Path | None = None

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            given = getattr(self, name)
            if not isinstance(given, (str, bool, type(None))) or given not in choices:
                listed = ", ".join(map(repr, choices))
                raise KilnError(f"{name} cannot be {given!r}: choose one of {listed}")
        for name in ("include", "exclude"):
            given = getattr(self, name)
            if not isinstance(given, (list, tuple)) or not all(isinstance(x, str) for x in given):
                raise KilnError(f"{name} must be a list of names, patterns or ops, not {given!r}")
        self._check_number("block_size", numbers.Integral, 2, math.inf)
        self._check_number("min_elements", numbers.Integral, 0, math.inf)
        self._check_number("percentile", numbers.Real, 50, 100)
        if self.max_error is not None:
            self._check_number("max_error", numbers.Real, 0, math.inf)
        if self.metric is not None and not callable(self.metric):
            raise KilnError("metric must be a function of the float and the quantized outputs")
        self._refuse_idle_options()

    def _check_number(self, name: str, kind: type, least: float, most: float) -> None:
        given: Any = getattr(self, name)
        if not (isinstance(given, kind) and not isinstance(given, bool) and least <= given <= most):  # type: ignore[operator]
            what = "a whole number" if kind is numbers.Integral else "a number"
            limits = f"from {least} to {most}" if most < math.inf else f"of at least {least}"
            raise KilnError(f"{name} must be {what} {limits}, not {given!r}")

    def _refuse_idle_options(self) -> None:
        """Ignoring an option would mislead."""
        changed = {f.name for f in fields(self) if getattr(self, f.name) != f.default}
        for name, modes in _MODES_OF.items():
            if name in changed and self.mode not in modes:
                raise KilnError(f"{name} is for the mode {' or '.join(modes)}, not {self.mode}")
        if "percentile" in changed and self.method != "percentile":
            raise KilnError("percentile needs the method 'percentile'")
        if "block_size" in changed and self.weights != "int4":
            raise KilnError("block_size needs the weights 'int4'")
