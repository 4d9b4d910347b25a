"""Finding the first inner tensor at which a converted model parts from its source."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from tensorkiln.backends.arguments import is_float
from tensorkiln.interpret import Interpreter
from tensorkiln.ir import Array, Module, Value
from tensorkiln.ir.graph import Facts
from tensorkiln.ir.types import F64
from tensorkiln.tools.compare import relative_error

# Above this, trying every order of the axes takes too long.
_HIGHEST_RANK = 6


def observe(
    module: Module, inputs: Mapping[str, Array], see: Callable[[Value, Array], None]
) -> None:
    """Shows each named tensor outside branches and loops, in the order that they are computed."""
    if module.pending and module.reread:
        module = module.reread(Facts({}, inputs))
    outermost = {x for op in module.body.ops for x in op.results if x.name and x.constant is None}

    def show(value: Value, array: Any) -> None:
        if value in outermost and isinstance(array, np.ndarray):
            see(value, array)

    Interpreter(show).call(module.body, [inputs[name] for name in module.input_names])


def inner_tensors(module: Module, inputs: Mapping[str, Array]) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    observe(module, inputs, lambda value, array: tensors.update({str(value.name): array}))
    return tensors


def first_difference(
    source: Module, inputs: Mapping[str, Array], written: Mapping[str, Array], limit: float
) -> str | None:
    """Among the tensors that kept their names. Each may have changed its layout."""
    found: list[str] = []

    def check(value: Value, expected: Array) -> None:
        actual = written.get(str(value.name))
        if found or actual is None or is_float(actual.dtype) != is_float(expected.dtype):
            return
        if expected.dtype.kind in "iu" and expected.itemsize <= 2:
            # Quantized values, whose rounding may fall either way.
            actual, expected = actual.astype(F64), expected.astype(F64)
        errors = [relative_error(view, expected) for view in _views(actual, expected.shape)]
        if errors and min(errors) > limit:
            assert value.op is not None
            amount = f", by {min(errors):.2g}" if min(errors) < math.inf else ""
            found.append(f"{value.name!r}, from {value.op.label}{amount}")

    observe(source, inputs, check)
    return found[0] if found else None


def _views(array: Array, shape: tuple[int, ...]) -> Iterator[Array]:
    """Every way to give the array this shape by moving axes, and adding or dropping ones."""
    array, sizes = array.squeeze(), tuple(size for size in shape if size != 1)
    if array.ndim == len(sizes) <= _HIGHEST_RANK:
        for order in itertools.permutations(range(array.ndim)):
            if (moved := array.transpose(order)).shape == sizes:
                yield moved.reshape(shape)
